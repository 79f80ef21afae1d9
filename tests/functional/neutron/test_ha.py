"""HA routers under Neutron: among dpagent hosts, and beside Neutron's own L3 agent."""

import json

import pytest

from tests.functional.failover import UNDERLAY, Failover
from tests.functional.neutron.test_routers import RouterScenario
from tests.functional.routing import WORLD, Session
from tests.lab.stock import StockAgents

VRRP = {"ha_vrrp_advert_int": 1, "ha_vrrp_auth_password": "not-secret"}


class HaScenario(Failover, RouterScenario):
    def add_stock_router_host(self):
        host = self.add_host(start=False, tunnels=True, physnets=["p1"])
        host.agent.options["DEFAULT"] |= {"services": "l2,dhcp,l3", **VRRP}
        self.stock.append(StockAgents(host, self.cloud.venv, use_veth=True, more=VRRP))
        self.stock[-1].start("openvswitch", "l3")
        self.cloud.await_agents(host.name, 2)
        return host

    def build_ha_site(self):
        """The router is on the L3 agents that exist. Its guest, and `world`, are on another host."""
        self.far = self.add_host(dhcp=False, tunnels=True, physnets=["p1"])
        self.add_external_network()
        network = self.add_network(cidr="198.18.1.0/24")
        self.router = self.neutron.create_router(
            is_ha=True, external_gateway_info={"network_id": self.external.id}
        )
        self.neutron.add_interface_to_router(self.router, self.neutron.subnets(network_id=network.id)[0].id)
        a, world = (
            self.add_guest("a", network, self.far),
            self.create_outsider(self.far, "br-p1", "world", WORLD),
        )
        self.floating = self.add_floating_ip("a")
        return a, world

    def await_in_neutron(self, master, *standbys):
        def view():
            agents = self.cloud.api("GET", f"/routers/{self.router.id}/l3-agents")["agents"]
            ports = (
                each
                for each in self.neutron.ports(device_id=self.router.id)
                if "ha_interface" not in each.device_owner
            )
            return {each["host"]: each["ha_state"] for each in agents}, {
                (each.binding_host_id, each.status) for each in ports
            }

        states = {master.name: "active"} | {host.name: "standby" for host in standbys}
        self.eventually(
            f"Neutron to name {master.name}", lambda: view() == (states, {(master.name, "ACTIVE")})
        )

    def compute_checksums(self, host):
        """Neutron's agent leaves them to the device, and the userspace datapath would not fill them in."""
        namespace = f"qrouter-{self.router.id}"

        def devices():
            listing = host.attempt("ip", "-netns", namespace, "-json", "link").stdout or "[]"
            return len(names := [each["ifname"] for each in json.loads(listing)][1:]) == 3 and names

        self.eventually("its devices", devices)
        for device in devices():
            host.run("ip", "netns", "exec", namespace, "ethtool", "--offload", device, "tx", "off")


class TestHa(HaScenario):
    def test_connections_bindings_and_states_follow_a_split_a_command_and_a_cut_with_no_broker(self):
        hosts = [self.add_router_host(**VRRP) for _ in range(2)]
        a, world = self.build_ha_site()
        name = self.router.id
        master, standby = self.await_roles(hosts, name)
        self.await_in_neutron(master, standby)
        self.await_floating_ip(self.floating, "ACTIVE")
        assert a.reaches(world, seconds=30)
        with Session(a, world) as session:
            self.await_copies(standby, 1, name)
            assert master.agent.command("failover", name).returncode == 0
            master, standby = standby, master
            self.await_in_neutron(master, standby)
            assert session.carries(20)

            # The standby hears nobody, and tells Neutron that it is the master too.
            with a.pinging(world), self.cut(standby, UNDERLAY):
                self.eventually(
                    "the claim",
                    lambda: any(
                        port.binding_host_id == standby.name
                        for port in self.neutron.ports(device_id=name, device_owner="network:router_gateway")
                    ),
                )
            master, standby = self.await_roles(hosts, name)
            self.await_in_neutron(master, standby)
            assert session.carries(20)

            self.cloud.kill("broker")
            with self.cut(master):
                assert session.carries(30)
        assert self.neutron.get_ip(self.floating).status == "ACTIVE"

    @pytest.mark.long
    @pytest.mark.parametrize("is_taken_over", [False, True])
    def test_it_shares_a_group_with_neutrons_agent(self, is_taken_over):
        theirs = self.add_stock_router_host()
        a, world = self.build_ha_site()
        name = self.router.id
        self.compute_checksums(theirs)
        self.await_in_neutron(theirs)
        assert a.reaches(world, seconds=60)
        ours = self.add_router_host(**VRRP)
        hosts = theirs, ours
        self.eventually("a standby", lambda: self.ha_state(ours, name) == "standby")
        self.await_in_neutron(theirs, ours)
        assert "is the master" not in ours.agent.log()

        if is_taken_over:
            self.stock[0].stop()
            theirs.agent.start("--takeover")
            self.await_connection(theirs)
            assert self.await_roles(hosts, name) == [ours, theirs]
            assert "is the master" not in theirs.agent.log()
            assert "state-change" not in theirs.run("ps", "-eo", "args", "-ww")
            assert ours.agent.command("failover", name).returncode == 0
            self.await_in_neutron(theirs, ours)
            assert a.reaches(world)
            return
        with a.pinging(world):
            with self.cut(theirs):
                self.eventually("the takeover", lambda: self.ha_state(ours, name) == "active")
                assert a.reaches(world, seconds=20)
                # If it won on its return, it would not tell Neutron. So it comes back as after a reboot.
                [device] = (
                    each for each in self.router_state(router=name, host=theirs)[1] if each[:3] == "ha-"
                )
                self.in_router("ip", "link", "set", device, "down", router=name, host=theirs)
                self.await_holder(ours, hosts, name)
            assert (
                theirs.attempt("ping", "-c", 1, "-w", 20, ours.agent.options["ovs"]["local_ip"]).returncode
                == 0
            )
            self.resolve_underlay()
            self.in_router("ip", "link", "set", device, "up", router=name, host=theirs)
        self.await_in_neutron(ours, theirs)
        result = ours.agent.command("failover", "--all")
        assert result.returncode == 0, result.stderr
        self.await_in_neutron(theirs, ours)
        assert a.reaches(world, seconds=20)
