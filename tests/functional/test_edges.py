"""Traffic flows with each of the switch's settings at its smallest, and at its largest."""

import pytest

from tests.functional.base import Scenario, address
from tests.functional.client import egress, ingress
from tests.functional.frames import udp

SMALLEST = {
    "vxlan_udp_port": 1,
    "dscp": 0,
    "extension_deadline": 0.01,
    "connections": 1,
    "vni": 1,
    "vlan": 1,
    "mtu": 68,
    "port": 1,
}
LARGEST = {
    "vxlan_udp_port": 65535,
    "dscp": 63,
    "extension_deadline": 60,
    "connections": 2**31 - 1,
    "vni": 2**24 - 1,
    "vlan": 4094,
    "mtu": 65535,
    "port": 65535,
}


class TestEdges(Scenario):
    @pytest.mark.parametrize("edge", [SMALLEST, LARGEST], ids=["smallest", "largest"])
    def test_a_datagram_crosses_an_overlay_and_a_vlan(self, edge):
        for name in ("h1", "h2"):
            options = self.create_host(name, tunnels=True, physnets=["p1"]).agent.options
            options["agent"] |= {key: edge[key] for key in ("vxlan_udp_port", "dscp", "extension_deadline")}
            options["agent"]["extensions"] = "qos"
            options["securitygroup"] = {"max_connections_per_port": edge["connections"]}
        self.create_network("overlay", "vxlan", edge["vni"])["mtu"] = edge["mtu"]
        self.create_network("vlan", "vlan", edge["vlan"], "p1")["mtu"] = edge["mtu"]
        self.client.create_security_group("g", egress(), ingress("udp", edge["port"]))
        names = [f"{network}{number}" for network in ("overlay", "vlan") for number in (1, 2)]
        for name in names:
            self.client.create_port(name, name[:-1], f"h{name[-1]}", address(name[-1]), security_groups=["g"])
        guests = self.boot(*names)
        for sender, receiver in (guests[:2], guests[2:]):
            assert self.receivers(sender, udp(sender, receiver, edge["port"])) == [receiver.name]
            assert self.receivers(sender, udp(sender, receiver, 2)) == []
