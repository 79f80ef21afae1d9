"""What lies behind the tunnels: other hosts, and their ports on the overlays in use here."""

from collections.abc import Iterable, Mapping

from dpagent.features.base import Feature
from dpagent.model.resources import Address
from dpagent.model.share import Kind, LocalSegment, RemotePort
from dpagent.model.view import Changed
from dpagent.ovs.flow import Flow
from dpagent.ovs.pipeline import layout, tunnels


def _overlays(segments: Iterable[LocalSegment]) -> set[tuple[str, int]]:
    """The network and the local VLAN of each."""
    return {(local.network_id, local.local_vlan) for local in segments if local.segment.is_overlay}


def _networks_with_other_overlays(changed: Changed) -> set[str]:
    before = _overlays(change.old for change in changed.values[Kind.SEGMENT] if change.old)
    after = _overlays(change.new for change in changed.values[Kind.SEGMENT] if change.new)
    return {network_id for network_id, _ in before ^ after}


class RemotePorts(Feature[RemotePort]):
    kind = Kind.REMOTE_PORT

    def stale(self, changed: Changed) -> Iterable[str]:
        store = self.view.store
        return changed.ports.union(*map(store.ports_on, _networks_with_other_overlays(changed)))

    def value(self, name: str) -> RemotePort | None:
        view, port = self.view, self.view.store.ports.get(name)
        if port is None or not port.admin_state_up or not (tunnel_ip := view.peer_address(port.host)):
            return None
        segments = view.store.networks[port.network].segments_for(port)
        # Of several segments, only the port's own host knows which it took.
        local = view.local_segments.get(segments[0].id) if len(segments) == 1 else None
        if not local or not local.segment.is_overlay:
            return None
        neighbours = view.neighbours_on(port.network)
        if port.mac_address in neighbours.roaming_macs:
            return None
        answered = port.fixed_ips if self.settings.answers_arp else ()
        addresses = tuple(ip for ip in answered if ip.version == 4 and not neighbours.is_in_a_pair(ip))
        return RemotePort(local.local_vlan, port.mac_address, tunnel_ip, addresses)

    def flows(self, value: RemotePort) -> Iterable[Flow]:
        return tunnels.remote_port(value)


class Peers(Feature[Address]):
    """Tunnels are open to every known host, but only while an overlay is in use."""

    kind = Kind.PEER
    tables = layout.TUNNEL_TABLES
    _wanted: Mapping[str, Address] = {}

    def stale(self, changed: Changed) -> Iterable[str]:
        if not (changed.hosts or _networks_with_other_overlays(changed)):
            return ()
        hosts = self.view.store.hosts if _overlays(self.view.local_segments.values()) else ()
        self._wanted = {str(address): address for address in map(self.view.peer_address, hosts) if address}
        return self._wanted.keys() ^ self.values.keys()

    def value(self, name: str) -> Address | None:
        return self._wanted.get(name)

    def base_flows(self) -> Iterable[Flow]:
        return tunnels.base()

    def flows(self, value: Address) -> Iterable[Flow]:
        return tunnels.peer(value)
