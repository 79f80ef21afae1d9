"""BGP EVPN, against FRR with Linux bridges and VXLAN devices."""

import os
import signal

import psutil
from scapy.layers.inet import IP, UDP
from scapy.layers.l2 import ARP, Ether

from dpagent.lab.waiting import wait_for
from tests.functional.base import address, borrowing
from tests.functional.client import egress, ingress
from tests.functional.extensions.base import ExtensionScenario
from tests.functional.extensions.evpn import FABRIC_AS, LEAF, PLC_MAC, TARGET, VNI, Evpn
from tests.functional.frames import BROADCAST, Tap, broadcast

PLC = address(50)


class TestBgpvpn(Evpn, ExtensionScenario):
    def plan(self, *network, **settings):
        self.h1 = self.create_host("h1", tunnels=True)
        self.switch_on(self.h1, "bgpvpn")
        self.create_network("n", *network)
        self.client.create_security_group("g", egress(), ingress("icmp"))
        self.client.create_port("a", "n", "h1", address(11), security_groups=["g"])
        return self.plan_vpn("n", **settings)

    def join(self, leaf):
        self.leaf = leaf
        self.plc = self.guests["plc"] = leaf.add_machine("plc", VNI, PLC_MAC, f"{PLC}/24")
        self.plc.mac, self.plc.address = PLC_MAC, PLC
        self.await_ping(self.guests["a"], PLC)
        return self.plc

    def speakers(self):
        net = os.readlink(self.h1.netns)
        return [
            each
            for each in psutil.process_iter(["cmdline"])
            if "dpagent.extensions.builtin.bgpvpn.speaker" in (each.info["cmdline"] or ())
            and os.path.realpath(f"/proc/{each.pid}/ns/net").endswith(net)
        ]

    def test_pings_go_both_ways_and_another_route_target_hears_nothing(self):
        section = self.plan("vxlan", 7)
        h2 = self.create_host("h2", tunnels=True)
        self.switch_on(h2, "bgpvpn")
        self.client.create_port("b", "n", "h2", address(12))
        self.create_network("other")
        self.client.create_port("stranger", "other", "h1", address(13))
        # The fabric has its VNI too, so only the target keeps them apart.
        section["vpns"]["other"] = {"network": "other", "vni": 6000, "route_targets": "64496:1"}
        section["local_as"] = FABRIC_AS
        leaf = self.create_leaf(local_as=FABRIC_AS, vnis={VNI: TARGET, 6000: "64496:6000"})
        reflection = [f"neighbor 192.0.2.{each} route-reflector-client" for each in (1, 2)]
        leaf.vtysh("configure", f"router bgp {FABRIC_AS}", "address-family l2vpn evpn", *reflection)
        camera = self.guests["camera"] = leaf.add_machine(
            "camera", 6000, "02:00:00:00:01:02", f"{address(51)}/24"
        )
        camera.mac, camera.address = "02:00:00:00:01:02", address(51)
        a, b, stranger = self.boot("a", "b", "stranger")
        plc = self.join(leaf)
        for each in (a, b):
            self.await_ping(plc, each.address)
        assert b.reaches(PLC)
        assert {mac: vtep for mac, vtep in leaf.remote_macs(VNI).items() if mac.startswith("fa")} == {
            a.mac: "192.0.2.1",
            b.mac: "192.0.2.2",
        }
        assert leaf.show(f"evpn arp-cache vni {VNI} ip {a.address}")["mac"] == a.mac
        self.await_detail(self.h1, "established, 5 routes")
        assert self.receivers(a, broadcast(a)) == ["b", "plc"]
        assert self.receivers(plc, broadcast(plc)) == ["a", "b"]
        assert not b.connects(a, 80, seconds=0.3)
        to_a = Ether(src=PLC_MAC, dst=a.mac) / IP(src=PLC, dst=a.address) / UDP(dport=9)
        assert self.receivers(plc, to_a) == []

        assert self.receivers(stranger, broadcast(stranger)) == []
        assert leaf.remote_macs(6000) == {}
        leaf.run("bridge", "fdb", "append", "00:00:00:00:00:00", "dev", "vx6000", "dst", "192.0.2.1")
        assert self.receivers(camera, broadcast(camera)) == []
        section["vpns"]["other"]["route_targets"] = "64496:6000"
        self.apply()
        self.await_ping(stranger, camera.address)

        self.h1.unplug(a.tap)
        wait_for("the fabric to forget a", lambda: a.mac not in leaf.remote_macs(VNI))

    def test_it_follows_addresses_moves_and_withdrawals(self):
        section = self.plan()
        section["peers"]["second"] = {"address": "192.0.2.253", "remote_as": FABRIC_AS}
        leaf, second = self.create_leaf(), self.create_leaf("second", "192.0.2.253")
        [a] = self.boot("a")
        plc = self.join(leaf)
        assert self.routed_to(self.h1, PLC_MAC) == LEAF

        def asked(sender=a.address):
            """Who hears a's request for an address that only a route knows, and the answers."""
            request = Ether(src=a.mac, dst=BROADCAST) / ARP(hwsrc=a.mac, psrc=sender, pdst=address(60))
            with Tap(a) as tap:
                hearers = [name for name in self.receivers(a, request) if name != "a"]
                answers = [
                    each[ARP] for each in tap.frames() if ARP in each and each[ARP].psrc == address(60)
                ]
            return hearers, [(each.op, each.hwsrc, each.hwdst, each.pdst) for each in answers]

        leaf.ip(f"neighbour add {address(60)} lladdr {PLC_MAC} dev br{VNI}")
        wait_for("an answer", lambda: asked() == ([], [(2, PLC_MAC, a.mac, a.address)]))
        assert asked("0.0.0.0") == (["plc"], [])
        leaf.ip(f"neighbour delete {address(60)} dev br{VNI}")
        wait_for("no answer", lambda: asked() == (["plc"], []))

        # The leaves have no session with each other, so this is a tie, which the lower address wins.
        moved = second.add_machine("plc", VNI, PLC_MAC, f"{PLC}/24")
        plc.ip("address flush dev eth0")
        self.await_ping(moved, a.address)
        assert self.routed_to(self.h1, PLC_MAC) == second.address
        second.ip("link delete plc")
        wait_for("the first route again", lambda: self.routed_to(self.h1, PLC_MAC) == LEAF)
        leaf.ip("link delete plc")
        wait_for(
            "the flow to go", lambda: not any(PLC_MAC in each for each in self.h1.switch.flows("br-int"))
        )

        # A guest's MAC moves to the fabric, which raises the sequence number, and then comes back.
        twin = leaf.add_machine("twin", VNI, a.mac, f"{address(70)}/24")
        self.pings(twin, address(71))
        self.await_detail(self.h1, f"the MAC of port a has moved to {LEAF}")
        wait_for("the flow to follow", lambda: self.routed_to(self.h1, a.mac) == LEAF)
        wait_for("our withdrawal", lambda: a.mac not in second.remote_macs(VNI))
        twin.ip("address flush dev eth0")
        self.h1.unplug(a.tap)
        self.client.create_port("b", "n", "h1", address(12))
        self.boot("b")
        self.await_detail(self.h1, "peer leaf: established, 2 routes")
        self.h1.plug(a.tap, "a")
        wait_for("the MAC to return", lambda: leaf.remote_macs(VNI).get(a.mac) == "192.0.2.1")
        assert leaf.show(f"evpn mac vni {VNI} mac {a.mac}")[a.mac]["remoteSequence"] == 2
        wait_for("its flow to go", lambda: not self.routed_to(self.h1, a.mac))

    def test_forwarding_outlasts_a_restart_and_a_dropped_session_for_the_grace_time(self):
        section = self.plan()
        leaf = self.create_leaf()
        [a] = self.boot("a")
        plc = self.join(leaf)
        [speaker] = self.speakers()
        assert speaker.username() == "nobody"
        with a.pinging(plc) as stream:
            self.h1.agent.kill_and_restart()
            self.await_extension(self.h1, "bgpvpn", "active")
        assert (stream.lost, self.h1.agent.status()["flow_mods_sent"]) == (0, 0)
        assert leaf.show("bgp neighbors")["192.0.2.1"]["connectionsDropped"] == 0

        def leaves_the_host():
            return self.receivers(a, Ether(src=a.mac, dst=PLC_MAC) / IP(src=a.address, dst=PLC) / UDP()) == [
                "plc"
            ]

        leaf.kill_daemon("bgpd")
        self.await_detail(self.h1, "its routes are kept for up to 120 s")
        assert leaves_the_host()
        # With the speaker gone too, as after a crash of both, the flows are all that is left.
        self.h1.agent.stop(signal.SIGKILL)
        speaker.kill()
        self.h1.agent.start()
        self.converge()
        self.await_detail(self.h1, "peer leaf: down: connection refused")
        assert leaves_the_host()
        leaf.start_daemon("bgpd")
        self.await_extension(self.h1, "bgpvpn", "active")
        self.await_ping(plc, a.address)

        self.speakers()[0].kill()
        wait_for(
            "a new session", lambda: leaf.show("bgp neighbors")["192.0.2.1"]["connectionsEstablished"] > 1
        )
        self.await_ping(plc, a.address)

        section["grace_seconds"] = 1
        self.apply()
        self.await_detail(self.h1, "established, 2 routes")
        leaf.kill_daemon("bgpd")
        wait_for("the grace time to end", lambda: not self.routed_to(self.h1, PLC_MAC))
        self.h1.agent.stop()
        wait_for("the speaker to end", lambda: not self.speakers())

    def test_routes_over_the_limit_are_ignored_and_a_wrong_peer_is_named(self):
        section = self.plan(route_limit=10)
        section["peers"]["leaf"]["remote_as"] = 64497
        leaf = self.create_leaf()
        self.boot("a")
        self.await_detail(self.h1, f"peer leaf: down: it is in AS {FABRIC_AS}, and remote_as is 64497")
        section["peers"]["leaf"]["remote_as"] = FABRIC_AS
        self.apply()
        self.join(leaf)

        def installed():
            return sum("dl_dst=02:00:00:00:02:" in each for each in self.h1.switch.flows("br-int"))

        leaf.add_macs("plc", (f"02:00:00:00:02:{number:02x}" for number in range(30)))
        self.await_detail(self.h1, "10 routes imported; others are ignored, since route_limit is 10")
        wait_for("the routes that fit", lambda: installed() == 8)
        assert self.guests["a"].reaches(PLC)
        section["route_limit"] = 100
        self.apply()
        wait_for("all routes", lambda: installed() == 30)
        assert self.extension_status(self.h1, "bgpvpn")["reason"] is None

        del self.client.model["extensions"]
        self.apply()
        wait_for("all to be gone", lambda: not (installed() or self.speakers() or leaf.remote_macs(VNI)))
        wait_for("its port to go", lambda: "bgpvpn" not in self.h1.switch.vsctl("list-ports", "br-int"))


class TestOnEventlet(
    borrowing(TestBgpvpn, "test_forwarding_outlasts_a_restart_and_a_dropped_session_for_the_grace_time")
):
    run_arguments = ("--eventlet",)
