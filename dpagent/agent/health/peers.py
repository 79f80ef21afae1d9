"""The hosts that share an overlay with this one, and the largest packet that each tunnel must carry."""

import functools
from typing import NamedTuple

from dpagent.agent.health.rows import Check, Result, Row
from dpagent.agent.health.schedule import Finding
from dpagent.model.resources import encapsulation_bytes
from dpagent.model.view import HostView


class Peer(NamedTuple):
    host: str
    address: str
    # Of the outer IP packet.
    size: int


class Peers:
    def __init__(self, view: HostView) -> None:
        self._view = view
        self._basis: object = None
        self._peers: list[Peer] = []

    def current(self) -> list[Peer]:
        view = self._view
        version = view.locality.local_ip.version if view.locality.local_ip else 4
        overlays = [
            (network.mtu + encapsulation_bytes(local.segment.network_type, version), local.flood_peers)
            for local in view.local_segments.values()
            if local.flood_peers and (network := view.store.networks.get(local.network_id))
        ]
        # Unchanged values are the same objects, so comparing them costs next to nothing.
        if (basis := (overlays, list(view.store.hosts.values()))) != self._basis:
            sizes = {address: size for size, addresses in sorted(overlays) for address in addresses}
            self._basis = basis
            self._peers = [
                Peer(host.id, str(host.tunnel_ip), sizes[host.tunnel_ip])
                for host in view.store.hosts.values()
                if host.tunnel_ip and host.tunnel_ip in sizes
            ]
        return self._peers


@functools.lru_cache(maxsize=4096)
def rows(peer: Peer, finding: Finding) -> tuple[Row, ...]:
    host, address, size = peer
    if finding is Finding.SILENT:
        return (Row(Check.PEER, host, Result.FAILED, f"host {host} does not answer pings at {address}"),)
    result, reason = Result.OK, f"packets of {size} bytes pass"
    if finding is Finding.ONLY_SMALL:
        result = Result.FAILED
        reason = (
            f"the MTU of the path to host {host} at {address} is too small: "
            f"small packets pass, but not the {size} bytes that the tunnels need"
        )
    return Row(Check.PEER, host, Result.OK, f"it answers at {address}"), Row(Check.MTU, host, result, reason)
