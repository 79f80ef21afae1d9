"""Ports that are wired on several hosts at once, as an HA router's are. Only frames tell which is in use."""

from collections.abc import Iterable

from dpagent.features.base import Feature
from dpagent.model.resources import probing_mac
from dpagent.model.share import Kind, LocalSegment, ReplicatedPort
from dpagent.model.view import Changed
from dpagent.ovs.flow import Flow
from dpagent.ovs.pipeline import replicated


def _way_out(local: LocalSegment | None) -> object:
    return local and (local.network_id, local.segment, local.local_vlan, local.uplink)


class ReplicatedPorts(Feature[ReplicatedPort]):
    kind = Kind.REPLICATED_PORT

    def stale(self, changed: Changed) -> Iterable[str]:
        ports = changed.ports.union(change.id for change in changed.values[Kind.PORT])
        for change in changed.values[Kind.SEGMENT]:
            if _way_out(change.old) != _way_out(change.new):
                ports.update(*(self.view.store.ports_on(side.network_id) for side in change.sides))
        return ports

    def value(self, name: str) -> ReplicatedPort | None:
        view, port = self.view, self.view.store.ports.get(name)
        if port is None or not port.is_replicated:
            return None
        here = view.local_ports.get(name)
        segment = view.locality.first_served(view.store.networks[port.network].segments_for(port))
        local = view.local_segments.get(segment.id) if segment else None
        if not local or not (here or local.uplink.tunnel):
            return None
        number = here.number if here else None
        return ReplicatedPort(
            local.segment,
            local.local_vlan,
            local.uplink,
            port.mac_address,
            number,
            probing_mac(name, view.locality.host),
        )

    def flows(self, value: ReplicatedPort) -> Iterable[Flow]:
        return replicated.follow(value, self.settings.underlay_version)
