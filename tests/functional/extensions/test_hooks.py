"""What a flow can do at each hook."""

from scapy.layers.l2 import Ether

from dpagent.lab.waiting import wait_for
from tests.functional.base import address
from tests.functional.extensions.base import ExtensionScenario
from tests.functional.frames import Tap, udp

# At hook number n, it drops UDP from port 100 + n.
AT_EVERY_HOOK = """
class It(L2Extension):
    def consume_api(self, api):
        assert api.request_physical_br("absent") is None and api.request_physical_br("elsewhere") is None
        [physical] = api.request_phy_brs()
        assert physical is api.request_physical_br("p1")
        bridges = [api.request_int_br()] * 4 + [api.request_tun_br()] * 2 + [physical] * 2
        for number, (hook, bridge) in enumerate(zip(Hook, bridges), 100):
            table = bridge.request_table(hook.name, hook)
            bridge.set_flows(hook.name, [Flow(table, 1, {**UDP, "udp_src": number})])
"""

SENDING = """
class It(L2Extension):
    def consume_api(self, api):
        self.bridge = api.request_int_br()
        self.table = self.bridge.request_table("table", Hook.%s)

    def handle_view(self, view):
        if "b" in view.ports:
            b = view.ports["b"].ofport
            self.bridge.set_flows("key", [Flow(self.table, 1, {**UDP, "udp_src": 1}, [%s])])
"""

EVERY_FIELD_AND_ACTION = """
class It(L2Extension):
    def consume_api(self, api):
        bridge = api.request_int_br()
        table = bridge.request_table("table", Hook.FROM_PORT)
        below = bridge.request_subtable("below", table)
        bits, wide, zone = api.request_register("bits", 3), api.request_register("wide", 32), api.request_zone("z")
        tunnel = bridge.request_tunnel_port("t", key=77)
        mac, v4, v6 = "02:00:00:00:00:01", "192.0.2.9", "2001:db8::9"
        ip4, ip6, arp = {"eth_type": 0x0800}, {"eth_type": 0x86DD}, {"eth_type": 0x0806}
        writable = [
            ({}, {"eth_src": mac, "eth_dst": mac, "tunnel_id": 5, "tun_ipv4_dst": v4, bits: 5, wide: 2**32 - 1}),
            ({}, {"tun_ipv6_dst": v6}),
            (ip4, {"ipv4_src": v4, "ipv4_dst": v4, "ip_dscp": 3}),
            (ip6, {"ipv6_src": v6, "ipv6_dst": v6, "ip_dscp": 3}),
            (arp, {"arp_op": 1, "arp_spa": v4, "arp_tpa": v4, "arp_sha": mac, "arp_tha": mac}),
            *(
                (ip | {"ip_proto": number}, {f"{name}_src": 1, f"{name}_dst": 2})
                for ip in (ip4, ip6)
                for name, number in (("tcp", 6), ("udp", 17), ("sctp", 132))
            ),
        ]
        cases = [(needs | values, [SetField(*each) for each in values.items()]) for needs, values in writable]
        cases += [
            (needs, [Move(name, name) for name in values if not str(name).startswith(("sctp", "ip_dscp", "arp_op"))])
            for needs, values in writable
        ]
        cases += [
            (ip4 | {"ip_proto": 1, "icmpv4_type": 8, "icmpv4_code": 0, "ipv4_src": "192.0.2.0/24"}, [REPLY]),
            (ip6 | {"ip_proto": 58, "icmpv6_type": 128, "icmpv6_code": 0, "ipv6_dst": "::/0"}, [DECREMENT_TTL]),
            (UDP | {"udp_dst": range(1000, 2001), "ip_frag": (0, 2)}, [Track(zone, below)]),
            (ip4 | {"ip_frag": (3, 3), "ct_state": (0x21, 0x31)}, [Track(zone, commit=True), Goto(below)]),
            ({"vlan": 7, "eth_dst": (mac, "ff:ff:ff:00:00:00")}, [POP_VLAN, PushVlan(8), Forward(1, local_only=True)]),
            ({"vlan": 0, "port": 1, "local_vlan": 1, "is_copy": True}, [Meter("m", kbps=1)]),
            ({"in_port": tunnel, "tun_ipv4_src": v4}, [Meter("m", pps=1), TO_EXTENSION, Copy([Redirect(1)])]),
            ({"tun_ipv6_src": v6}, [Move("tunnel_id", wide), Group([[Output(tunnel)], []], select=True)]),
        ]
        bridge.set_flows("all", [Flow(table, number, *case) for number, case in enumerate(cases, 1)])
"""


class TestHooks(ExtensionScenario):
    def test_each_hook_sees_its_own_traffic_and_no_other(self):
        self.install("hooked", AT_EVERY_HOOK)
        h1, _ = (self.create_host(name, tunnels=True, physnets=["p1"]) for name in ("h1", "h2"))
        h1.agent.options["ovs"]["bridge_mappings"] += ",absent:br-absent"
        self.switch_on(h1, "hooked")
        self.create_network("overlay", "vxlan", 5)
        self.create_network("provider", "vlan", 101, "p1")
        for number, name in enumerate(("overlay-h1", "overlay-h2", "provider-h1", "provider-h2"), 11):
            self.client.create_port(name, *name.split("-"), address(number))
        here, there, inside, outside = self.boot("overlay-h1", "overlay-h2", "provider-h1", "provider-h2")

        def dropped(sender, receiver):
            return [n for n in range(8) if not self.receivers(sender, udp(sender, receiver, sport=100 + n))]

        assert dropped(here, there) == [0, 1, 5]
        assert dropped(there, here) == [2, 3, 4]
        assert dropped(inside, outside) == [0, 1, 7]
        assert dropped(outside, inside) == [2, 3, 6]
        self.check_restarts(h1)
        h1.agent.stop()
        h1.agent.command("cleanup")
        assert [flow.rpartition("=")[2] for flow in h1.switch.flows("br-p1")] == ["NORMAL"]

    def test_a_redirected_packet_passes_both_firewalls(self):
        self.install("sending", SENDING % ("FROM_PORT", "Redirect(b)"))
        a, _, c = self.three_guests("sending")
        assert self.receivers(a, udp(a, c, 9, sport=1)) == ["b"]
        assert self.receivers(a, udp(a, c, 10, sport=1)) == []
        assert self.receivers(a, udp(a, c, 10, sport=2)) == ["c"]
        self.client.model["security_groups"]["g"]["rules"].pop(0)
        self.apply()
        assert self.receivers(a, udp(a, c, 9, sport=1)) == []

    def test_skipping_a_firewall_needs_the_grant(self):
        self.install("sending", SENDING % ("FROM_PORT_BEFORE_FIREWALL", "Output(b)"))
        a, _, c = self.three_guests("sending")
        assert "firewall_bypass_extensions" in self.extension_status(self.host, "sending")["reason"]
        assert self.receivers(a, udp(a, c, 7, sport=1)) == []
        self.switch_on(self.host, "sending", firewall_bypass_extensions="sending")
        self.converge()
        assert self.receivers(a, udp(a, c, 7, sport=1)) == ["b"]

    def test_every_field_and_action_survives_a_restart_unwritten(self):
        self.install("everything", EVERY_FIELD_AND_ACTION)
        self.switch_on(host := self.create_host(tunnels=True), "everything")
        assert self.apply()["extensions"] == [
            {"name": "everything", "state": "active", "reason": None, "details": []}
        ]
        self.check_restarts(host)

    def test_frames_go_round_an_own_bridge_and_back_into_their_segment(self):
        self.install(
            "detour",
            """
            class It(L2Extension):
                def consume_api(self, api):
                    self.bridge, own = api.request_int_br(), api.request_own_br("br-detour")
                    self.out, arrival = self.bridge.request_patch_ports("out", own)
                    self.back, departure = self.bridge.request_patch_ports("back", own)
                    turn = [SetField("udp_dst", 9), Output(departure)]
                    table = own.request_table("turn", Hook.OWN_PORT)
                    own.set_flows("key", [Flow(table, 1, {"in_port": arrival, **UDP, "udp_dst": 99}, turn)])
                    self.leave = self.bridge.request_table("leave", Hook.FROM_PORT)
                    self.enter = self.bridge.request_table("enter", Hook.OWN_PORT)

                def handle_view(self, view):
                    for segment in view.segments.values():
                        self.bridge.set_flows(segment.id, [
                            Flow(self.leave, 1, {**UDP, "udp_src": 1}, [Output(self.out)]),
                            Flow(self.enter, 1, {"in_port": self.back}, [Forward(segment.local_vlan)]),
                        ])
            """,
        )
        a, b, _ = self.three_guests("detour")
        assert self.receivers(a, udp(a, b, 99, sport=1)) == ["b"]
        assert self.receivers(a, udp(a, b, 9, sport=1)) == []
        assert self.receivers(a, udp(a, b, 99, sport=2)) == []

    def test_packets_reach_the_extension_at_a_limited_rate_and_it_answers(self):
        self.install(
            "echo",
            """
            class It(L2Extension):
                options = [cfg.IntOpt("udp_port", default=1)]

                def consume_api(self, api):
                    self.api, self.bridge, self.count = api, api.request_int_br(), 0
                    table = self.bridge.request_table("table", Hook.FROM_PORT)
                    self.bridge.set_flows("key", [Flow(table, 1, {**UDP, "udp_dst": api.conf.udp_port}, [TO_EXTENSION])])
                    api.call_later(0.05, lambda: api.set_status("count", str(self.count)), repeat=True)

                def handle_packet(self, packet):
                    self.count += 1
                    self.bridge.send_packet(packet.data[6:12] + packet.data[:6] + packet.data[12:], [Redirect(packet.in_port)])
            """,
        )
        (host := self.create_host()).agent.options["echo"] = {"udp_port": 77}
        _, b, c = self.three_guests("echo", host=host)
        with Tap(c) as tap:
            tap.send(udp(c, b, 77))
            [answer] = wait_for("the answer", lambda: [each for each in tap.frames() if "UDP" in each])
            assert (answer[Ether].dst, answer.dport) == (c.mac, 77)
            frame = bytes(udp(c, b, 77))
            for _ in range(40):
                for _ in range(50):
                    tap.send(frame)
                self.drain()
        stats = host.switch.ofctl("meter-stats", "br-int")
        offered, dropped = (
            int(part.split()[0])
            for part in stats.replace("packet_in_count:", "packet_count:").split("packet_count:")[1:]
        )
        assert dropped > 0
        wait_for(
            "the count", lambda: self.extension_status(host, "echo")["details"] == [str(offered - dropped)]
        )
