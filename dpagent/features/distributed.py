"""The switch's share in distributed routing. It follows wired interfaces, whichever agent made them."""

from collections.abc import Iterable

from dpagent.features.base import Feature
from dpagent.model.resources import DISTRIBUTED_OWNER, Port, link_local_of, probing_mac
from dpagent.model.share import Kind
from dpagent.model.view import Changed
from dpagent.ovs.flow import Flow
from dpagent.ovs.pipeline import distributed, layout
from dpagent.ovs.pipeline.distributed import DistributedSegment, Interface, Neighbour


class DistributedSegments(Feature[DistributedSegment]):
    kind = Kind.DISTRIBUTED_SEGMENT
    tables = layout.RESTORE, layout.NEIGHBOURS, layout.NEIGHBOUR_ANSWER, layout.STRANGERS

    def stale(self, changed: Changed) -> Iterable[str]:
        ports = (side for change in changed.values[Kind.PORT] for side in change.sides)
        rewired = {each.segment_id for each in ports if each.port.device_owner == DISTRIBUTED_OWNER}
        return rewired.union(self.values if changed.hosts else changed.segments & self.values.keys())

    def value(self, name: str) -> DistributedSegment | None:
        view, host = self.view, self.view.locality.host
        if not (local := view.local_segments.get(name)):
            return None
        neighbours = view.neighbours_on(local.network_id)
        wired = filter(None, map(view.local_ports.get, sorted(neighbours.service_ports)))
        ports = [
            each.port
            for each in wired
            if each.port.device_owner == DISTRIBUTED_OWNER and each.segment_id == name
        ]
        if not ports:
            return None
        given = view.store.hosts[host].routing_mac if host in view.store.hosts else None
        return DistributedSegment(
            local.network_id,
            local.local_vlan,
            given or distributed.derived_routing_mac(host),
            tuple(map(self._interface, ports)),
            neighbours.trusting_macs is None,
        )

    def _interface(self, port: Port) -> Interface:
        subnets = filter(None, map(self.view.store.networks[port.network].subnet_of, port.fixed_ips))
        addresses = [*port.fixed_ips]
        if any(address.version == 6 for address in addresses):
            metadata = self.settings.metadata.address_v6 if self.settings.metadata else None
            addresses += filter(None, [link_local_of(port.mac_address), metadata])
        return Interface(
            port.mac_address,
            probing_mac(port.id, self.view.locality.host),
            tuple(addresses),
            tuple(subnet.cidr for subnet in subnets),
        )

    def flows(self, value: DistributedSegment) -> Iterable[Flow]:
        return distributed.segment(value)


def _place(local: DistributedSegment | None) -> object:
    return local and (local.network_id, local.local_vlan)


class RoutedNeighbours(Feature[Neighbour]):
    """The ports that a distributed router need not ask for, and that have a gateway on their own host."""

    kind = "neighbour of routers"

    def stale(self, changed: Changed) -> Iterable[str]:
        moved = (
            each for each in changed.values[Kind.DISTRIBUTED_SEGMENT] if _place(each.old) != _place(each.new)
        )
        networks = {side.network_id for change in moved for side in change.sides}
        if not (networks or self.view.values[Kind.DISTRIBUTED_SEGMENT]):
            return ()
        return changed.ports.union(*map(self.view.store.ports_on, networks))

    def value(self, name: str) -> Neighbour | None:
        view, port = self.view, self.view.store.ports.get(name)
        if port is None or not port.host:
            return None
        segment = view.locality.first_served(view.store.networks[port.network].segments_for(port))
        if not segment or not (local := view.values[Kind.DISTRIBUTED_SEGMENT].get(segment.id)):
            return None
        neighbours = view.neighbours_on(port.network)
        addresses = tuple(ip for ip in port.fixed_ips if ip.version == 4 and not neighbours.is_in_a_pair(ip))
        return Neighbour(local.local_vlan, port.mac_address, addresses)

    def flows(self, value: Neighbour) -> Iterable[Flow]:
        return distributed.neighbour(value)


class RoutingPeers(Feature[str]):
    """The routing MACs that Neutron has given to other hosts."""

    kind = "routing MAC of host"

    def stale(self, changed: Changed) -> Iterable[str]:
        return {*self.values, *self.view.store.hosts} if changed.hosts else ()

    def value(self, name: str) -> str | None:
        host = self.view.store.hosts.get(name)
        return host.routing_mac if host and name != self.view.locality.host else None

    def flows(self, value: str) -> Iterable[Flow]:
        return distributed.from_peer(value)
