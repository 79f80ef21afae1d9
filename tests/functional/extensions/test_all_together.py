"""All six built-in extensions on one host."""

import pytest
from scapy.layers.inet import IP, TCP

from dpagent.lab.waiting import wait_for
from tests.functional.extensions.base import ExtensionScenario
from tests.functional.extensions.chaining import Chaining
from tests.functional.extensions.evpn import PLC_MAC, VNI, Evpn
from tests.functional.routing import GATEWAY, Routing, Session, seen_as

NAMES = "qos", "mirror", "sfc", "bgpvpn", "fwaas", "port_forwarding"
PLC = "198.18.1.50"


class TestAllTogether(Chaining, Evpn, Routing, ExtensionScenario):
    def create_host(self, name, **options):
        return super().create_host(name, **options | {"tunnels": True})

    @pytest.mark.long
    def test_each_works_across_an_agent_restart_and_a_switch_restart(self):
        self.plan_site()
        host = self.host
        self.switch_on(host, *NAMES)
        self.client.create_port("ids", "n2", "h1", port_security_enabled=False)
        self.set_section("qos", {"policies": {"p": {"ports": "a", "dscp_mark": 10, "egress_kbps": 10000}}})
        self.set_section("mirror", {"taps": {"t": {"ports": "a", "to": "ids"}}})
        classifier = {"source_port": "a", "protocol": "tcp", "destination_port": 8080}
        chain = {"classifier": classifier, "hops": [self.plan_wire("wire", "h1", "n1")], "symmetric": True}
        self.set_section("sfc", {"chains": {"c": chain}})
        self.plan_vpn("n1")
        rules = [{"action": "reject", "protocol": "tcp", "destination_port": 25}, {"action": "allow"}]
        self.set_section("fwaas", {"groups": {"g": {"routers": "r", "rules": rules}}})
        forwarding = {"router": "r", "external_ip": GATEWAY, "protocol": "tcp", "external_port": 2222}
        self.set_section(
            "port_forwarding", {"rules": {"ssh": forwarding | {"port": "a", "internal_port": 22}}}
        )
        leaf = self.create_leaf()
        plc = self.guests["plc"] = leaf.add_machine("plc", VNI, PLC_MAC, f"{PLC}/24")
        plc.address = PLC
        a, _, _, world = self.boot_site()
        self.boot_wire("wire")
        self.boot("ids")

        def check_each():
            self.await_ping(a, PLC)
            self.await_ping(plc, a.address)
            # One connection is marked, copied, steered and sent into the fabric, and its replies come back.
            with self.watching("ids", "wire", "plc") as seen, self.watching("wire", device="eth1") as back:
                with Session(a, plc, port=8080) as session:
                    assert session.carries()
                self.drain()
                for name, frames in seen(TCP).items():
                    assert {each[IP].tos >> 2 for each in frames if each[TCP].dport == 8080} == {10}, name
                assert {each[TCP].sport for each in back(TCP)["wire"]} == {8080}
            assert seen_as(a, world, port=8080) == GATEWAY
            assert seen_as(a, world, port=25) is ConnectionRefusedError
            assert seen_as(world, a, GATEWAY, 2222, 22) == world.address
            for name in NAMES:
                assert self.await_extension(host, name, "active")["reason"] is None

        check_each()
        before = self.switch_state(host)
        with a.pinging(plc) as stream:
            host.agent.kill_and_restart()
            self.await_extension(host, "bgpvpn", "active")
        assert (stream.lost, host.agent.status()["flow_mods_sent"]) == (0, 0)
        check_each()
        host.switch.restart("ovs-vswitchd")
        host.add_address("br-underlay", "192.0.2.1/24")
        wait_for("the switch to be as before", lambda: self.switch_state(host) == before)
        self.converge()
        check_each()
