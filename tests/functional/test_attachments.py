"""Ports that share an interface, and differ in their VLAN tag."""

import asyncio

from scapy.layers.l2 import Dot1Q, Ether

from dpagent.features.base import FeatureSettings
from dpagent.features.compute import BASE, Features
from dpagent.features.ports import Ports
from dpagent.model.locality import Locality, Plug
from dpagent.model.resources import Model
from dpagent.model.share import Attachment
from dpagent.model.store import difference
from dpagent.model.view import HostView
from dpagent.ovs.bridge import Bridge
from dpagent.ovs.flow import Role
from tests.functional.base import Scenario, address
from tests.functional.client import egress, ingress
from tests.functional.frames import udp
from tests.unit.models import read

TAG, NUMBER = 101, 4242


def tagged(frame, tag=TAG):
    return Ether(src=frame.src, dst=frame.dst) / Dot1Q(vlan=tag) / frame.payload


class TestAttachments(Scenario):
    def test_a_tagged_port_has_its_own_addresses_rules_and_zone(self, monkeypatch):
        host = self.create_host()
        self.create_network("n")
        self.client.create_security_group("g", egress(), ingress("udp", 9))
        self.client.create_port("parent", "n", "h1", address(11))
        self.client.create_port("child", "n", "h1", address(12), security_groups=["g"])
        self.client.create_port("peer", "n", "h1", address(13))
        host.switch.add_bridge("br-int", "fail_mode=secure")
        parent, peer = self.create_guest("parent"), self.create_guest("peer")

        # No source gives a port a tag, so the test wires the host in the agent's place.
        wire = Ports._wire

        def wire_with_a_tag(ports, port, segment, number, attachment):
            if port.id == "child":
                number, attachment = NUMBER, Attachment(attachment.ofport, TAG)
            return wire(ports, port, segment, number, attachment)

        monkeypatch.setattr(Ports, "_wire", wire_with_a_tag)
        self.wire(host, parent=parent, child=parent, peer=peer)

        child = {"mac": self.client.port("child")["mac_address"], "ip": address(12)}

        def to_child(port):
            frame = udp(peer, parent, port, dst=child["ip"])
            frame.dst = child["mac"]
            return frame

        def from_child(**fields):
            frame = udp(parent, peer, **{"src": child["ip"]} | fields)
            frame.src = child["mac"]
            return frame

        assert [Ether(copy).vlan for copy in self.copies(peer, to_child(9))["parent"]] == [TAG]
        assert self.receivers(peer, to_child(10)) == []
        assert [Dot1Q in Ether(copy) for copy in self.copies(parent, tagged(from_child()))["peer"]] == [False]
        assert f"zone={NUMBER}" in host.switch.appctl("dpctl/dump-conntrack")
        for forged in (from_child(), tagged(from_child(), TAG + 1), tagged(from_child(src=parent.address))):
            assert self.receivers(parent, forged) == []
        flooded = self.copies(peer, Ether(src=peer.mac, dst="ff:ff:ff:ff:ff:ff", type=0x88B5))
        assert sorted(Dot1Q in Ether(copy) for copy in flooded["parent"]) == [False, True]

    def wire(self, host, **guests):
        view = HostView(Locality("h1"))
        features = Features(view, FeatureSettings())
        view.apply(difference(Model(), read(self.client.text())))
        for name, guest in guests.items():
            view.set_plug(
                name, Plug(guest.tap, int(host.switch.vsctl("get", "Interface", guest.tap, "ofport")))
            )
        features.compute()
        view.confirm_vlans(view.vlans.allocations)

        async def install():
            bridge = Bridge("br-int", Role.INTEGRATION, host.switch.folder, lambda seconds: None)
            bridge.flows.set(BASE, features.base_flows(bridge.role))
            features.compile(features.compute(), {bridge.role: bridge.flows})
            await bridge.sync()
            bridge.close()

        asyncio.run(install())
