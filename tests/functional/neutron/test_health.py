"""Health under Neutron, beside a host that runs Neutron's own agents."""

import pytest

from tests.functional.checkup import alarms, await_faults, await_health, set_switch_port
from tests.functional.neutron.test_routers import RouterScenario
from tests.functional.routing import WORLD


@pytest.mark.long
class TestHealth(RouterScenario):
    def test_eight_faults_show_and_clear(self):
        host = self.add_router_host(physnets=("p1", "p2"))
        stock = self.add_stock_host(tunnels=True)
        other = self.add_host(tunnels=True, physnets=["p2"])
        world = self.create_outsider(host, "br-p1", "world", WORLD)
        self.add_external_network()
        served = self.add_network(dhcp_on=host)
        provider = self.add_network("p2", 105, dhcp_on=other, cidr="198.18.1.0/24")
        remote = self.add_network(dhcp_on=other, cidr="198.18.2.0/24")
        static = self.add_network(cidr="198.18.3.0/24")
        router = self.add_router(host)
        for name, network, place in (("far", served, stock), ("c", provider, host), ("d", remote, host)):
            self.add_server(name, network, place)
        a, b = (self.add_server(name, served, host) for name in "ab")
        assert self.add_server("e", static, host).try_lease(tries=2) is None
        segment = {each["network"]: each["id"] for each in host.agent.status()["segments"]}
        expected = {
            ("peer", stock.name): "does not answer",
            ("mtu", other.name): "MTU",
            ("physnet", "p2"): "no carrier",
            ("gateway", router.id): WORLD,
            ("dhcp", segment[provider.id]): provider.id,
            ("dhcp", segment[remote.id]): remote.id,
            ("dnsmasq", segment[served.id]): "dnsmasq does not answer",
            ("tap", self.ports["a"].id): "no carrier",
            ("mac", self.ports["b"].id): b.mac,
        }
        well = [key for key in expected if key[0] not in ("tap", "mac")]
        assert ("dhcp", segment[static.id]) not in await_health(host, *well, ("mtu", stock.name))
        host.agent.kill_and_restart()
        await_health(host, *well)
        assert alarms(host) == []

        agent = self.agent_of(other, "DHCP agent")
        # So that the two still share an overlay when the DHCP servers have gone.
        self.add_server("near", served, other)
        for network in (provider, remote):
            self.neutron.remove_dhcp_agent_from_network(agent, network)
        host.run("kill", "-STOP", *host.dnsmasq_pids()[segment[served.id]])
        set_switch_port(self.lab, stock, "nic1", "down")
        set_switch_port(self.lab, other, "nic1", "mtu 1400")
        set_switch_port(self.lab, host, "nic3", "down")
        world.ip("address flush dev eth0")
        a.ip("link set eth0 down")
        b.ip("link set eth0 address 02:00:00:00:0b:ad")
        assert not b.reaches(a, seconds=0)
        for key, row in await_faults(host, *expected).items():
            assert expected[key] in row["reason"]
        print(host.agent.command("status").stdout)
        assert {self.neutron.get_port(self.ports[name]).status for name in "abcde"} == {"ACTIVE"}

        for network in (provider, remote):
            self.neutron.add_dhcp_agent_to_network(agent, network)
        set_switch_port(self.lab, stock, "nic1", "up")
        set_switch_port(self.lab, other, "nic1", "mtu 1600")
        set_switch_port(self.lab, host, "nic3", "up")
        world.configure(f"{WORLD}/24")
        b.ip(f"link set eth0 address {b.mac}")
        a.ip("link set eth0 up")
        await_health(host, *well, ("tap", host.name), ("mac", host.name))

    def test_a_migration_is_no_fault_on_either_host(self):
        source, target = (self.add_host(tunnels=True, dhcp=False) for _ in range(2))
        network = self.add_network()
        leaving = self.add_server("vm", network, source)
        for name, host in (("a", source), ("b", target)):
            self.add_server(name, network, host)
        self.cloud.api("POST", f"/ports/{self.ports['vm'].id}/bindings", {"binding": {"host": target.name}})
        self.neutron.update_port(self.ports["vm"], binding_profile={"migrating_to": target.name})
        arriving = self.plug("vm", target, "arriving")
        for guest in (leaving, arriving):
            guest.ip("link set eth0 down")
        # A tap that goes down later shows when the others would have.
        for name in "ab":
            witness = self.guests[name]
            await_health(witness.host, ("mtu", (source if name == "b" else target).name))
            witness.ip("link set eth0 down")
            await_faults(witness.host, ("tap", self.ports[name].id))
            assert len(alarms(witness.host)) == 1
