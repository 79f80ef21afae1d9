"""The built-in L2 extensions carry traffic at the edges of their settings, and at the sizes that the docs claim."""

import contextlib
import socket
from ipaddress import IPv4Address

import pytest
from scapy.layers.inet import IP, TCP
from scapy.layers.vxlan import VXLAN

from dpagent.extensions.builtin.bgpvpn import wire
from dpagent.extensions.builtin.bgpvpn.talk import Peering, Route
from dpagent.lab.waiting import wait_for
from tests.functional.base import address
from tests.functional.extensions.base import ExtensionScenario
from tests.functional.extensions.chaining import Chaining
from tests.functional.extensions.evpn import FABRIC_AS, SITE_AS, Evpn
from tests.functional.frames import Tap, broadcast, udp
from tests.functional.routing import Session
from tests.lab.fabric import Leaf

MOST_KBITS, MOST_KILOPACKETS = 2**31 - 1, 2**32 // 1000


class TestQos(ExtensionScenario):
    def test_full_frames_pass_at_every_edge_of_a_limit(self):
        a, _, c = self.three_guests("qos")
        edges = [
            ({"kbps": 1}, False),
            ({"kbps": 10_000, "burst_kbps": 1}, True),
            ({"kbps": 10_000_000, "burst_kbps": 600}, True),
            ({"kbps": 1, "burst_kbps": MOST_KBITS}, False),
            ({"kbps": MOST_KBITS}, False),
            ({"kbps": MOST_KBITS, "burst_kbps": MOST_KBITS}, False),
            ({"kpps": 1, "burst_kpps": MOST_KILOPACKETS}, False),
            ({"kpps": MOST_KILOPACKETS, "burst_kpps": 1}, True),
        ]
        for limits, is_raised in edges:
            policy = {f"{way}_{key}": value for key, value in limits.items() for way in ("egress", "ingress")}
            self.set_section("qos", {"policies": {"edge": {"ports": "a", **policy}}})
            self.apply()
            # More than a burst of 600 kilobits, unless the rate would take minutes to refill it.
            count = 20 if limits == {"kbps": 1} else 100
            replies = a.attempt("ping", "-n", "-A", "-s", 1400, "-c", count, "-w", 20, c.address)
            assert replies.returncode == 0, (limits, replies.stdout[-200:])
            status = self.extension_status(self.host, "qos")
            assert (status["state"], "too small" in str(status["details"])) == ("active", is_raised), limits


class TestMirror(ExtensionScenario):
    def test_the_udp_port_of_the_tenants_tunnels_is_refused_and_traffic_goes_on(self):
        host = self.create_host(tunnels=True)
        host.agent.options["mirror"] = {"udp_port": 4789}
        self.create_host("h2", tunnels=True)
        self.client.create_port("ids", "n", "h2", address(99))
        self.set_section("mirror", {"taps": {"audit": {"ports": "a", "to": "ids"}}})
        a, b, _ = self.three_guests("mirror", host=host, network=("vxlan", 7))
        assert "change its key or udp_port" in self.await_extension(host, "mirror", "error")["reason"]
        assert self.receivers(a, udp(a, b)) == ["b"]


@pytest.mark.long
class TestSfc(Chaining, ExtensionScenario):
    def test_sixteen_hops_are_passed_and_one_has_sixteen_instances(self):
        self.switch_on(self.create_host(), "sfc")
        self.create_network("n")
        for name, number in (("a", 11), ("b", 12)):
            self.client.create_port(name, "n", "h1", address(number))
        routers = [f"r{number}" for number in range(31)]
        hops = [self.plan_router(name, "h1", 100 + number) for number, name in enumerate(routers)]
        group = [{end: hop[end] for end in ("ingress", "egress")} for hop in hops[15:]]
        chain = {
            "classifier": {"source_port": "a", "protocol": "tcp"},
            "hops": [*hops[:15], {"group": group, "routed": True}],
        }
        self.set_section("sfc", {"chains": {"long": chain}})
        a, b = self.boot("a", "b")
        for name in routers:
            self.boot_router(name)
        self.converge()
        with self.watching("b") as seen, Session(a, b) as session:
            assert session.carries()
            assert {frame[IP].ttl for frame in seen(TCP)["b"]} == {64 - 16}


class TestBgpvpn(Evpn, ExtensionScenario):
    HOST, LEAF = "198.18.0.1", "198.18.0.254"
    # The largest of each.
    VNI, TARGETS = 0xFF_FFFF, tuple(f"4294967295:{number}" for number in range(256))

    @contextlib.contextmanager
    def advertising(self, leaf, routes):
        """FRR speaks for one VTEP only, so this peer follows a script."""
        peering = Peering(self.HOST, 179, SITE_AS, FABRIC_AS, self.LEAF, self.LEAF)
        with leaf.open_socket(socket.AF_INET, socket.SOCK_STREAM) as listener:
            listener.bind((self.LEAF, 65535))
            listener.listen()
            listener.settimeout(60)
            with listener.accept()[0] as session:
                session.sendall(wire.opening(peering, 1) + wire.KEEPALIVE)
                session.sendall(b"".join(wire.advertisement(route, peering) for route in routes))
                yield

    @pytest.mark.long
    def test_a_flood_reaches_512_vteps_and_the_last_of_20000_routes_is_followed(self):
        host = self.create_host(tunnels=True, underlay="198.18.0.{}/16")
        self.switch_on(host, "bgpvpn")
        self.create_network("n")
        self.client.create_port("a", "n", "h1", address(11))
        section = self.plan_vpn("n", grace_seconds=4095)
        section["peers"]["leaf"] |= {"address": self.LEAF, "port": 65535}
        section["vpns"]["plant"] |= {"vni": self.VNI, "route_targets": list(self.TARGETS)}
        leaf = Leaf(self.lab, "leaf", self.LEAF, FABRIC_AS)
        [a] = self.boot("a")

        vteps = [str(IPv4Address("198.18.4.0") + number) for number in range(513)]
        macs = ["02:00:00:" + number.to_bytes(3).hex(":") for number in range(20_000 - len(vteps))]
        route = Route(f"{self.LEAF}:1", None, None, vteps[0], self.VNI, self.TARGETS[-1:])
        routes = [route._replace(address=vtep, vtep=vtep) for vtep in vteps]
        routes += [route._replace(mac=mac) for mac in macs]
        leaf_mac = leaf.run("cat", "/sys/class/net/uplink/address").strip()

        def reached(frame):
            with Tap(a) as out, Tap(leaf, "uplink") as fabric:
                out.send(frame)
                self.drain()
                return {each[IP].dst for each in fabric.frames() if VXLAN in each}

        with self.advertising(leaf, routes):
            wait_for("the last route", lambda: self.routed_to(host, macs[-1]), 120, pause=1)
            self.await_detail(host, "established, 20000 routes")
            self.converge()
            for vtep in vteps:
                host.switch.appctl("tnl/neigh/set", "br-underlay", vtep, leaf_mac)
            assert reached(udp(a, None, dst=address(50), dst_mac=macs[-1])) == {vteps[0]}
            assert len(reached(broadcast(a))) == 512
            assert "floods reach only 512" in self.extension_status(host, "bgpvpn")["reason"]
