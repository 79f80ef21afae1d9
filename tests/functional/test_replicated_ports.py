"""Peers follow a router's MAC between its hosts. Guests play the router's copies, and send what it would."""

import pytest
from scapy.layers.inet6 import ICMPv6MLReport2, ICMPv6ND_NA, IPv6
from scapy.layers.l2 import Ether

from tests.functional.base import Scenario, address
from tests.functional.frames import Tap, udp
from tests.functional.test_forwarding import arp_request
from tests.unit.models import read

GATEWAY = address(1)


class TestFailover(Scenario):
    @pytest.mark.parametrize(
        "segment", [("vxlan", 7), pytest.param(("vlan", 7, "p1"), marks=pytest.mark.long)], ids=lambda s: s[0]
    )
    def test_frames_follow_the_master_with_every_agent_stopped(self, segment):
        hosts = [self.create_host(name, tunnels=True, physnets=["p1"]) for name in ("h1", "h2", "h3")]
        for host in hosts:
            host.agent.options["DEFAULT"]["services"] = "l2"
        self.create_network("n1", *segment, gateway_ip=GATEWAY)
        self.client.create_network("ha", "vxlan", 8)
        self.client.model["routers"]["r"] = {
            "hosts": ["h1", "h2"],
            "ha_network": "ha",
            "interfaces": ["n1-0"],
        }
        self.client.create_port("near", "n1", "h1", address(11))
        self.client.create_port("far", "n1", "h3", address(12))
        mac = read(self.client.text()).ports["router:r:n1"].mac_address
        self.apply()
        for name, host in zip(("one", "two"), hosts, strict=False):
            self.guests[name] = host.add_guest(name, mac)
            self.guests[name].address = GATEWAY
            host.plug(self.guests[name].tap, "router:r:n1")
        near, far = self.boot("near", "far")
        one, two = self.guests["one"], self.guests["two"]
        for host in hosts:
            host.agent.stop()

        def masters():
            """Whom a guest beside a copy reaches, and whom one on a third host does."""
            for host in hosts:
                host.switch.drop_cached_flows()
            return [self.receivers(guest, udp(guest, one)) for guest in (near, far)]

        def to_all_nodes(message):
            return Ether(src=mac, dst="33:33:00:00:00:01") / IPv6(src="fe80::1", dst="ff02::1") / message

        # A physical switch learns from every frame, and has seen some already.
        if segment[0] == "vxlan":
            assert masters() == [["one", "two"]] * 2
            assert {"one", "two"} <= set(self.receivers(far, arp_request(far, GATEWAY)))
            self.copies(one, udp(one, far))
            self.copies(two, to_all_nodes(ICMPv6MLReport2()))
            assert masters()[1] == ["one"]

        garp, advert = arp_request(one, GATEWAY, GATEWAY), to_all_nodes(ICMPv6ND_NA(tgt="fe80::1"))
        for old, new, announcement in ((one, two, garp), (two, one, garp), (one, two, advert)):
            # The switches count the old master's last frames, and learn from them, after the announcement.
            with Tap(old) as tap:
                for guest in (near, far) * 10:
                    tap.send(udp(old, guest))
                    self.drain()
            self.copies(new, announcement)
            if segment[0] == "vlan":
                # The physnet bridges learn late too, and need the announcement that keepalived repeats.
                masters()
                self.copies(new, announcement)
            assert masters() == [[new.name]] * 2
