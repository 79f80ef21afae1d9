"""Which VPNs are attached on this host, and the routes that it advertises for them."""

import zlib
from collections.abc import Iterator, Mapping
from ipaddress import IPv4Address
from typing import NamedTuple

from dpagent.extensions.api import View
from dpagent.extensions.builtin.bgpvpn.routes import Kind, Subject, Table, best, claim
from dpagent.extensions.builtin.bgpvpn.section import Vpn
from dpagent.extensions.builtin.bgpvpn.talk import Route


class Attachment(NamedTuple):
    vpn: Vpn
    local_vlan: int
    # The hosts that the network's own segment reaches. Their routes would deliver each flood twice.
    siblings: frozenset[str]


def router_id(view: View) -> str:
    assert view.local_ip
    return str(
        view.local_ip if view.local_ip.version == 4 else IPv4Address(zlib.crc32(view.local_ip.packed) or 1)
    )


def attach(vpn: Vpn, view: View) -> Attachment | str | None:
    """None if the network is not on this host, and words if it can't be attached."""
    segments = [each for each in view.segments.values() if each.network_id == vpn.network]
    if not segments:
        return None
    if view.local_ip is None:
        return "it needs [ovs] local_ip"
    if len(segments) > 1:
        return f"network {vpn.network} has several segments here, which is not supported"
    for other in view.segments.values():
        if (other.network_type, other.segmentation_id) == ("vxlan", vpn.vni):
            return f"vni {vpn.vni} is the segmentation id of network {other.network_id}"
    siblings = () if segments[0].network_type == "local" else map(str, view.peers.values())
    return Attachment(vpn, segments[0].local_vlan, frozenset(siblings))


class Exports:
    def __init__(self, sequences: Mapping[Subject, int]) -> None:
        # Of each local MAC.
        self.sequences = dict(sequences)
        self.routes: list[Route] = []
        # The MACs and addresses that are ours, whatever a route says.
        self.held: set[Subject] = set()
        # By VNI: each port whose MAC has moved away, and the VTEP that has it.
        self.moved: dict[int, list[tuple[str, str]]] = {}

    def update(self, attachments: Mapping[int, Attachment], view: View, table: Table) -> None:
        earlier, self.sequences = self.sequences, {}
        self.held, self.moved = set(), {}
        self.routes = [
            route for each in attachments.values() for route in self._routes(each, view, table, earlier)
        ]

    def _routes(
        self, attachment: Attachment, view: View, table: Table, earlier: Mapping[Subject, int]
    ) -> Iterator[Route]:
        vpn, vtep = attachment.vpn, str(view.local_ip)
        flood = Route(f"{router_id(view)}:{attachment.local_vlan}", None, vtep, vtep, vpn.vni, vpn.exports)
        yield flood
        for port in view.ports.values():
            if port.network_id != vpn.network or port.is_arriving:
                continue
            mac = Subject(vpn.vni, Kind.MAC, port.mac_address)
            ours = flood._replace(mac=port.mac_address, address=None, sequence=earlier.get(mac, 0))
            rival = best(table.about(mac))
            self.sequences[mac], has_won = claim(ours, rival, is_new=mac not in earlier)
            if rival and not has_won:
                self.moved.setdefault(vpn.vni, []).append((port.id, rival.vtep))
                continue
            self.held.add(mac)
            for address in (None, *map(str, port.fixed_ips)):
                yield ours._replace(address=address, sequence=self.sequences[mac])
                if address:
                    self.held.add(Subject(vpn.vni, Kind.ADDRESS, address))
