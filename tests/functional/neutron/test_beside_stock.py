import pytest

from dpagent.lab.stock import StockAgents
from tests.functional.neutron.base import CloudScenario
from tests.functional.test_security_groups import FirewallScenario, assert_talks

PING_SECONDS = 0.01


class TestBesideStockAgents(CloudScenario):
    @pytest.mark.parametrize("l2_population", [True, pytest.param(False, marks=pytest.mark.long)])
    def test_guests_lease_from_each_others_dhcp_and_ping(self, l2_population):
        ours = self.add_host(tunnels=True, physnets=["p1"])
        theirs = self.add_stock_host(tunnels=True, physnets=["p1"], l2_population=l2_population)
        for number, (vlan, server) in enumerate([(None, ours), (None, theirs), (101, ours), (102, theirs)]):
            network = self.add_network(vlan and "p1", vlan, dhcp_on=server)
            mine = self.add_server(f"mine{number}", network, ours)
            other = self.add_server(f"other{number}", network, theirs)
            for guest in (mine, other):
                assert guest.try_lease(tries=40)["ip"] == self.ports[guest.name].fixed_ips[0]["ip_address"]
            assert mine.reaches(other, seconds=30)
            assert other.reaches(mine)

    def test_neutrons_own_router_and_dhcp_agents_work_on_a_dpagent_host(self):
        host = self.add_host(tunnels=True, dhcp=False)
        self.stock.append(StockAgents(host, self.cloud.venv))
        self.stock[0].start("dhcp", "l3")
        self.cloud.await_agents(host.name, 3)
        router = self.neutron.create_router()
        subnets, guests = [], []
        for name, cidr in (("a", "198.51.100.0/24"), ("b", "203.0.113.0/24")):
            network = self.add_network(dhcp_on=host, cidr=cidr)
            subnets += self.neutron.subnets(network_id=network.id)
            self.neutron.add_interface_to_router(router, subnet=subnets[-1].id)
            guests.append(self.add_server(name, network, host))
        try:
            assert all(guest.try_lease(tries=40) for guest in guests)
            assert guests[0].reaches(guests[1], seconds=60)
        finally:
            for subnet in subnets:
                self.neutron.remove_interface_from_router(router, subnet=subnet.id)
            self.neutron.delete_router(router)


class TestTakeover(CloudScenario):
    session = FirewallScenario.session

    @pytest.mark.parametrize("use_veth", [False, pytest.param(True, marks=pytest.mark.long)])
    def test_live_host_is_adopted_under_a_ping_and_an_open_connection(self, use_veth):
        peer = self.add_host(tunnels=True, physnets=["p1"], dhcp=False)
        host = self.add_stock_host(tunnels=True, physnets=["p1"], use_veth=use_veth)
        overlay, vlan = self.add_network(dhcp_on=host), self.add_network("p1", 101)
        a, r = (self.add_server(name, overlay, on) for name, on in (("a", host), ("r", peer)))
        c, s = (self.add_server(name, vlan, on) for name, on in (("c", host), ("s", peer)))
        server = a.try_lease(tries=40)["serverid"]
        assert a.reaches(r, seconds=30)
        assert c.reaches(s, seconds=30)
        arguments = ("--takeover", "--config-file", self.stock[0].config_file)
        assert host.agent.start(*arguments).wait(60) == 1
        assert "stop neutron-openvswitch-agent" in host.agent.log()
        assert "dpagent" not in host.switch.vsctl("list", "Interface").replace("dpagent-lab", "")

        with self.session(r, a, 22) as ends, a.pinging(r) as over_vxlan, c.pinging(s) as over_vlan:
            assert_talks(*ends)
            self.stock[0].stop()
            host.agent.start(*arguments)
            self.await_connection(host)
            self.eventually(
                "the stock namespace to go", lambda: f"qdhcp-{overlay.id}" not in host.namespaces()
            )
            assert host.agent.converge()["warnings"] == []
            assert_talks(*ends)
        print(f"pings lost: {over_vxlan.lost} over VXLAN, {over_vlan.lost} over the VLAN")
        assert max(over_vxlan.lost, over_vlan.lost) < 1 / PING_SECONDS

        assert a.lease()["serverid"] == server
        assert len(host.namespaces()) == 1
        assert str(overlay.id) not in host.run("ps", "-eo", "args", "-ww")
        assert sorted(host.switch.vsctl("list-ports", "br-tun").split()) == ["patch-int", "tunnel-vxlan"]
        assert len(host.switch.flows("br-p1")) == 1
        assert host.agent.kill_and_restart()["flow_mods_sent"] == 0

        # The way back.
        host.agent.stop()
        assert host.agent.command("cleanup").returncode == 0
        self.stock[0].start("openvswitch", "dhcp")
        assert a.reaches(r, seconds=120)
        assert c.reaches(s, seconds=60)
        assert a.try_lease(tries=60)["serverid"] == server

    def test_host_with_hybrid_plugged_ports_is_refused(self):
        host = self.add_host(start=False, dhcp=False)
        host.switch.add_bridge("br-int")
        host.switch.vsctl(
            "add-port", "br-int", "qvo1234", "--", "set", "Interface", "qvo1234", "type=internal"
        )
        assert host.agent.start("--takeover").wait(60) == 1
        assert "'qvo1234' is a hybrid-plugged port" in host.agent.log()
        assert host.switch.vsctl("get", "Bridge", "br-int", "fail_mode") == "[]"
