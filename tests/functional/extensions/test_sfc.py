"""Service chains, through guests that bridge and route."""

from scapy.layers.inet import IP, TCP

from tests.functional.base import address
from tests.functional.client import egress, ingress
from tests.functional.extensions.base import ExtensionScenario
from tests.functional.extensions.chaining import Chaining
from tests.functional.frames import broadcast, udp
from tests.functional.routing import Session


class TestSfc(Chaining, ExtensionScenario):
    def plan(self, b_host="h1"):
        """a may send to any port but 8082, and b takes any but 8081."""
        self.h1, self.h2 = (self.create_host(name, tunnels=True) for name in ("h1", "h2"))
        for host in (self.h1, self.h2):
            self.switch_on(host, "sfc")
        self.create_network("n", "vxlan", 7)
        self.client.create_security_group("a", egress("tcp", 1, 8081), egress("udp"), egress("icmp"))
        self.client.create_security_group(
            "b", ingress("tcp", 1, 8080), ingress("tcp", 8082), ingress("udp"), ingress("icmp")
        )
        self.client.create_port("a", "n", "h1", address(11), security_groups=["a"])
        self.client.create_port("b", "n", b_host, address(12), security_groups=["b"])

    def chain(self, *hops, protocol="tcp", **fields):
        classifier = {"source_port": "a", "protocol": protocol, "destination_port": "8080:8082"}
        chain = {"classifier": classifier, "hops": list(hops), **fields}
        self.set_section("sfc", {"chains": {"inspect": chain}})
        return chain

    def settle(self):
        self.apply()
        self.resolve_underlay()

    def drain(self):
        # A frame crosses between the hosts several times.
        for _ in range(3):
            super().drain()

    def test_two_hops_on_two_hosts_are_met_in_order_and_nothing_else_is_touched(self):
        self.plan(b_host="h2")
        chain = self.chain(self.plan_wire("wire", "h2"), self.plan_router("router", "h1", 21))
        a, b = self.boot("a", "b")
        self.boot_wire("wire")
        self.boot_router("router")
        self.settle()

        def ttls(seen):
            return {name: {frame[IP].ttl for frame in frames} for name, frames in seen(TCP).items()}

        with self.watching("wire", "router", "b") as seen:
            with Session(a, b, port=80) as session:
                assert session.carries()
                assert ttls(seen) == {"wire": set(), "router": set(), "b": {64}}
            self.drain()
            seen(TCP)
            with Session(a, b, port=8080) as session:
                assert (session.seen_as, session.carries()) == (a.address, True)
                # The router takes one off, so the wire came before it.
                assert ttls(seen) == {"wire": {64}, "router": {64}, "b": {63}}
        # The wire has both ports on the network, and would send a broadcast round for ever.
        assert self.receivers(a, broadcast(a)) == ["b", "router"]
        # Had h2 learnt a's MAC from the wire, b's answers would go there.
        assert a.connects(b, 80)

        with self.watching("wire", "b") as seen:
            assert not a.connects(b, 8082, seconds=0.3)
            assert not any(frame[TCP].dport == 8082 for frame in seen(TCP)["wire"])
            assert not a.connects(b, 8081, seconds=0.3)
            self.drain()
            got = {name: 8081 in {frame[TCP].dport for frame in frames} for name, frames in seen(TCP).items()}
            assert got == {"wire": True, "b": False}

        chain["hops"].reverse()
        chain["symmetric"] = True
        self.settle()
        with self.watching("wire", "a") as seen, Session(a, b, port=8080) as session:
            assert session.carries()
            assert ttls(seen) == {"wire": {63}, "a": {63}}
        assert self.extension_status(self.h1, "sfc")["details"] == ["chain inspect: steers traffic of a"]
        self.check_restarts(self.h2)

    def test_flows_are_spread_over_a_group_and_replies_meet_the_same_instance(self):
        self.plan()
        self.create_network("services")
        group = [self.plan_wire("near", "h1"), self.plan_wire("far", "h2", "services")]
        self.chain({"group": group}, symmetric=True)
        a, b = self.boot("a", "b")
        near, far = self.boot_wire("near"), self.boot_wire("far")
        self.settle()

        def instance(onward, back):
            """The one that a new connection passes, both ways."""
            with Session(a, b, port=8080) as session:
                assert session.carries()
                port = session._client.getsockname()[1]
            [there] = (name for name, got in onward(TCP).items() if port in {each.sport for each in got})
            [again] = (name for name, got in back(TCP).items() if port in {each.dport for each in got})
            assert there == again
            return there

        def spread():
            with self.watching("near", "far") as onward, self.watching("near", "far", device="eth1") as back:
                return {instance(onward, back) for _ in range(24)}

        assert spread() == {"near", "far"}
        self.check_restarts(self.h1)

        self.h2.unplug(far.egress_tap)
        self.settle()
        assert spread() == {"near"}
        assert self.extension_status(self.h2, "sfc")["reason"] == (
            "chain inspect: hop 1: port far-out is not active, so the rest of its group is used"
        )
        self.h1.unplug(near.tap)
        self.settle()
        assert not a.connects(b, 8080, seconds=0.5)

    def test_a_missing_hop_drops_the_traffic_unless_the_chain_bypasses_it(self):
        self.plan()
        chain = self.chain(self.plan_wire("far", "h2"), self.plan_wire("near", "h1"), protocol="udp")
        a, b = self.boot("a", "b")
        self.boot_wire("near")
        self.settle()
        assert self.receivers(a, udp(a, b, 8080)) == []
        assert self.receivers(a, udp(a, b, 9)) == ["b"]
        reason = "chain inspect: hop 1: port far-in is not active, so "
        assert self.extension_status(self.h2, "sfc")["reason"] == reason + "its traffic is dropped"

        chain["bypass"] = True
        self.settle()
        assert self.receivers(a, udp(a, b, 8080)) == ["b", "near"]
        assert self.extension_status(self.h2, "sfc")["reason"] == reason + "the hop is bypassed"

        self.client.port("near-out")["port_security_enabled"] = True
        self.settle()
        assert self.receivers(a, udp(a, b, 8080)) == ["b"]
        assert "port near-out has port security" in self.extension_status(self.h1, "sfc")["reason"]
