"""Subports, and networks that carry guests' own tags."""

from scapy.layers.l2 import Dot1Q, Ether

from tests.functional.base import Scenario, address
from tests.functional.client import egress, ingress
from tests.functional.extensions.base import WithExtensions
from tests.functional.frames import BROADCAST, broadcast, tagged, udp
from tests.functional.routing import Session
from tests.functional.vlans import WithVlans


class TestTrunks(WithVlans, WithExtensions, Scenario):
    def test_subports_are_ports_of_their_own_on_one_interface(self):
        host = self.create_host()
        self.switch_on(host, "qos")
        self.create_network("n", dhcp_servers={"h1": address(2)})
        self.client.create_security_group("g", egress(), ingress("tcp", 5000), ingress("udp", 9))
        self.client.create_port("peer", "n", "h1", address(10))
        subports = self.client.create_port("parent", "n", "h1", address(11), sub_ports=[])["sub_ports"]
        self.client.model["extensions"] = {"qos": {"policies": {"gold": {"ports": ["one"], "dscp_mark": 46}}}}
        parent = self.add_trunk_guest(host, "parent", self.client.port("parent")["mac_address"])
        for name, tag in (("one", 101), ("two", 102), ("three", 103)):
            port = self.client.create_port(name, "n", "h1", address(tag), security_groups=["g"])
            self.add_vlan(parent, name, port["mac_address"], tag)
            subports.append({"port": name, "segmentation_id": tag})
        one, two, three, late = *map(self.guests.get, ("one", "two", "three")), subports.pop()
        [peer] = self.boot("peer")
        assert "iface-id=parent, its parent's" in self.port_status(host, "one")["reason"]
        host.plug(parent.tap, "parent")
        self.converge()
        assert [each.lease()["ip"] for each in (parent, one, two)] == [
            address(11),
            address(101),
            address(102),
        ]
        assert (peer.connects(one, 5000), peer.connects(one, 22, seconds=0.5)) == (True, False)
        assert (one.connects(two, 5000), one.connects(two, 22, seconds=0.5)) == (True, False)
        assert two.connects(parent, 22)
        assert self.receivers(one, broadcast(one)) == ["parent", "peer", "two"]
        assert [self.copies(each, udp(each, peer))["peer"][0][15] >> 2 for each in (one, two)] == [46, 0]
        three.address = address(103)
        for sender, forged in (
            (three, udp(three, peer)),
            (one, udp(two, peer)),
            (one, udp(one, peer, src=two.address)),
        ):
            assert self.receivers(sender, forged) == []

        with Session(peer, one) as session, two.pinging(peer) as stream:
            subports.append(late)
            self.apply()
            assert three.lease()["ip"] == address(103)
            assert host.agent.kill_and_restart()["flow_mods_sent"] == 0
            assert session.carries(back_first=True)
            subports.remove(late)
            self.apply()
        assert stream.lost == 0
        assert self.receivers(three, udp(three, peer)) == []
        subports.clear()
        self.apply()
        assert "subport" not in host.switch.vsctl("get", "Interface", parent.tap, "external_ids")
        assert parent.reaches(peer)


class TestTransparency(Scenario):
    def test_tags_cross_the_overlay_and_get_round_nothing(self):
        for name in ("h1", "h2"):
            self.create_host(name, tunnels=True)
        self.create_network("clear", "vxlan", 1)["vlan_transparent"] = True
        self.client.create_security_group("g", egress(), ingress("udp", 9))
        self.client.create_port("a", "clear", "h1", address(11))
        self.client.create_port("open", "clear", "h1", address(12), port_security_enabled=False)
        self.client.create_port("far", "clear", "h2", address(13), security_groups=["g"])
        self.client.create_port("bare", "clear", "h2", address(14), port_security_enabled=False)
        a, unsecured, far, bare = self.boot("a", "open", "far", "bare")
        # Until a remote MAC has been heard, its frames go to ports without port security too.
        assert all(each.reaches(a) for each in (far, bare))
        for receiver in (far, unsecured):
            [copy] = self.copies(a, tagged(udp(a, receiver), 7))[receiver.name]
            assert Ether(copy)[Dot1Q].vlan == 7
        assert self.receivers(a, tagged(broadcast(a), 7)) == ["bare", "far", "open"]
        assert self.receivers(unsecured, tagged(udp(unsecured, bare), 7, 8)) == ["bare"]
        for sender, frame in (
            (a, tagged(udp(a, far, 10), 7)),
            (a, tagged(udp(a, bare, src=address(99)), 7)),
            (a, tagged(udp(a, bare, src=address(99)), 0, 0)),
            (unsecured, tagged(udp(unsecured, far, 10), 0, 0)),
        ):
            assert self.receivers(sender, frame) == []
        assert "far" not in self.receivers(
            unsecured, tagged(udp(unsecured, far, 10, dst_mac=BROADCAST), 0, 0)
        )
