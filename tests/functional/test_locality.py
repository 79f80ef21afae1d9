from scapy.layers.l2 import Dot1Q, Ether

from dpagent.lab.waiting import wait_for
from tests.functional.base import Scenario, address
from tests.functional.frames import BROADCAST, broadcast


class TestLocality(Scenario):
    def test_segments_that_are_absent_or_unused_cost_nothing(self):
        host = self.create_host(physnets=["p1"])
        self.apply()
        baseline = host.switch.all_flows()
        self.create_network("far", "vlan", 101, "p2", dhcp_servers={"h1": address(2)})
        self.create_network("overlay", "vxlan", 7, dhcp_servers={"h1": address(2)})
        self.create_network("unused", "vlan", 101, "p1", dhcp_servers={"h2": address(2)})
        self.client.create_port("a", "far", "h1", address(11))
        self.client.create_port("b", "unused", "h2", address(11))
        self.boot("a")

        status = host.agent.status()
        assert [(port["id"], port["state"]) for port in status["ports"]] == [("a", "unserved")]
        assert [
            (each["id"], each["served"], each["dhcp"], each["reason"]) for each in status["segments"]
        ] == [
            ("far", False, False, "physnet p2 is not mapped on this host"),
            ("overlay", False, False, "tunnel type vxlan is not enabled on this host"),
            ("unused", True, False, None),
        ]
        assert host.switch.all_flows() == baseline
        assert host.switch.bridges() == ["br-int", "br-p1"]
        assert "dpagent-vlan" not in host.switch.vsctl("get", "Bridge", "br-int", "external_ids")
        assert (host.namespaces(), host.dnsmasq_pids()) == ([], {})

    def test_physnet_bridge_that_appears_or_vanishes_takes_effect(self):
        host = self.create_host()
        host.agent.options["ovs"]["bridge_mappings"] = "p1:br-p1"
        self.create_network("n1", "vlan", 101, "p1", dhcp_servers={"h1": address(2)})
        self.client.create_port("a", "n1", "h1", address(11))
        [a] = self.boot("a", configure=False)
        baseline = host.switch.all_flows()
        assert "br-p1, which does not exist" in self.port_status(host, "a")["reason"]

        host.switch.add_bridge("br-p1")
        self.converge()
        a.lease()
        assert a.reaches(self.create_outsider(host, "br-p1", "peer", address(200), vlan=101))

        host.switch.vsctl("del-br", "br-p1")
        self.converge()
        assert self.port_status(host, "a")["state"] == "unserved"
        assert host.switch.all_flows() == baseline
        assert host.switch.vsctl("list-ports", "br-int") == a.tap
        assert (host.namespaces(), host.dnsmasq_pids()) == ([], {})

    def test_port_on_a_network_that_is_not_routed_takes_the_first_served_segment(self):
        host = self.create_host(physnets=["p2", "p3"])
        self.client.create_network("n1")
        for number in (1, 3, 2):
            self.client.create_segment("n1", f"s{number}", "vlan", 100 + number, f"p{number}")
        self.client.create_subnet("n1", "198.51.100.0/24", dhcp_servers={"h1": address(2)})
        self.client.create_port("a", "n1", "h1", address(11))
        [a] = self.boot("a", configure=False)
        a.lease()
        for name in ("p2", "p3"):
            self.create_outsider(host, f"br-{name}", name)
        assert self.receivers(a, broadcast(a)) == ["p3"]
        assert host.namespaces() == ["qdhcp-s3"]


class TestPhysnetBridges(Scenario):
    def two_physnets(self):
        host = self.create_host(physnets=["p1", "p2"])
        for number in (1, 2):
            self.create_network(f"n{number}", "vlan", 101, f"p{number}")
            self.client.create_port(f"a{number}", f"n{number}", "h1", address(11))
        return host, [
            self.create_outsider(host, f"br-p{number}", f"wire{number}", address(200)) for number in (1, 2)
        ]

    def leaks(self, wire):
        tagged = Ether(src=wire.mac, dst=BROADCAST) / Dot1Q(vlan=101) / broadcast(wire).payload
        return "wire2" in self.receivers(wire, broadcast(wire)) + self.receivers(wire, tagged)

    def test_nothing_passes_between_physnets_at_any_step_of_a_cold_boot(self):
        host, (wire, _) = self.two_physnets()
        self.boot("a1", "a2")
        host.agent.stop()
        host.switch.restart("ovs-vswitchd")
        self.lab.model_file.unlink()
        (host.state_path / "last-good-model").unlink()
        assert not self.leaks(wire)

        host.agent.start()
        wait_for("the agent", lambda: self.leaks(wire) or host.agent.command("status").returncode == 0)
        self.lab.write_model(self.client.text())
        verdicts = []
        wait_for("convergence", lambda: verdicts.append(self.leaks(wire)) or host.agent.status()["converged"])
        assert not any(verdicts)
        assert not self.leaks(wire)

    def test_bridges_with_one_datapath_id_each_carry_only_their_own_segment(self):
        host, _ = self.two_physnets()
        for bridge in ("br-p1", "br-p2"):
            host.switch.vsctl(
                "set", "Bridge", bridge, "fail_mode=secure", "other_config:datapath-id=0000020000000001"
            )
        a1, a2 = self.boot("a1", "a2")
        assert self.receivers(a1, broadcast(a1)) == ["wire1"]
        assert self.receivers(a2, broadcast(a2)) == ["wire2"]

    def test_hosts_own_traffic_passes_a_secure_bridge_before_there_is_a_model(self):
        host, (wire, _) = self.two_physnets()
        host.add_address("br-p1", f"{address(1)}/24")
        host.switch.vsctl("set", "Bridge", "br-p1", "fail_mode=secure", "protocols=OpenFlow10")
        assert not wire.reaches(address(1), seconds=1)

        host.agent.start()
        assert wire.reaches(address(1), seconds=20)
        assert "No such file" in host.agent.status()["source"]["error"]
        assert not self.leaks(wire)
        assert (
            host.switch.vsctl(
                "get", "Bridge", "br-p1", "fail_mode", "--", "get", "Bridge", "br-p2", "fail_mode"
            )
            == "secure\n[]"
        )

    def test_operators_own_flows_are_left_alone(self):
        host, _ = self.two_physnets()
        host.switch.ofctl("add-flow", "br-p1", "priority=5,udp,udp_dst=7,actions=drop")
        before = host.switch.flows("br-p1")
        self.apply()
        assert host.switch.flows("br-p1") == before

        host.switch.ofctl("add-flow", "br-int", "cookie=0x1,table=200,actions=drop")
        [warning] = host.agent.kill_and_restart()["warnings"]
        assert "br-int has 1 foreign flows" in warning
        assert any("table=200" in flow for flow in host.switch.flows("br-int"))
