"""Segments in use: switching within each, and its way off the host."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from itertools import chain

from dpagent.common.layered import differing
from dpagent.features.base import Feature
from dpagent.model.resources import ANY_HOST, Address
from dpagent.model.share import Attachment, Audience, Key, Kind, LocalSegment
from dpagent.model.view import Changed
from dpagent.ovs.flow import Flow
from dpagent.ovs.pipeline import classify, flooding, forwarding, layout, multicast, tunnels


class Segments(Feature[LocalSegment]):
    """A segment is in use while a port, or a key of any other feature, requires it."""

    kind = Kind.SEGMENT
    tables = (*layout.SWITCHING_TABLES, layout.MULTICAST, layout.MULTICAST_ROUTERS, layout.REPORTS)
    noun = "segment"
    # The other hosts' addresses as numbers, which are far quicker to sort, and the way back.
    _peer_numbers: Mapping[str, int] = {}
    _peers: Mapping[int, Address] = {}

    def stale(self, changed: Changed) -> Iterable[str]:
        with_other_users, self.view.vlans.changed = self.view.vlans.changed, set()
        return chain(changed.segments, with_other_users, self._follow_peers() if changed.hosts else ())

    def _follow_peers(self) -> list[str]:
        """Returns the segments that have a port on a host whose address has changed."""
        view, earlier = self.view, self._peer_numbers
        reachable = {name: peer for name in view.store.hosts if (peer := view.peer_address(name))}
        self._peer_numbers = {name: int(peer) for name, peer in reachable.items()}
        self._peers = {int(peer): peer for peer in reachable.values()}
        moved = {ANY_HOST, *differing(earlier, self._peer_numbers)}
        return [
            name
            for name, local in self.values.items()
            if local.network_id in view.store.networks
            if not moved.isdisjoint(view.neighbours_on(local.network_id).hosts_on(name))
        ]

    def value(self, name: str) -> LocalSegment | None:
        view, users = self.view, self.view.vlans.users(name)
        if not users or not (found := view.store.find_segment(name)):
            return None
        network, segment = found
        ports: defaultdict[Audience, dict[int, Attachment]] = defaultdict(dict)
        roaming: defaultdict[str, list[int]] = defaultdict(list)
        listeners: defaultdict[Address, set[int]] = defaultdict(set)
        local_ports = (view.local_ports[user.id] for user in users if user.kind is Kind.PORT)
        for port in sorted(local_ports, key=lambda port: port.number):
            ports[port.audience][port.number] = port.attachment
            for group in view.memberships.get(port.port.id, ()):
                listeners[group].add(port.number)
            for mac in port.roaming_macs:
                roaming[mac].append(port.number)
        neighbours = view.neighbours_on(network.id)
        hosts = neighbours.hosts_on(name) if segment.is_overlay else ()
        if ANY_HOST in hosts:
            hosts = set(view.store.hosts)
        peers = tuple(
            map(self._peers.__getitem__, sorted(set(filter(None, map(self._peer_numbers.get, hosts)))))
        )
        if len(peers) > flooding.MOST_PEERS:
            view.over_limit[Key(self.kind, name)] = (
                f"it has ports on {len(peers):,} other hosts, "
                f"and a broadcast reaches only {flooding.MOST_PEERS:,}"
            )
        cidrs = [subnet.cidr for subnet in network.subnets_on(name)]
        return LocalSegment(
            segment,
            network.id,
            view.vlans.allocations[name],
            view.locality.uplink(segment),
            dict(ports),
            {mac: tuple(numbers) for mac, numbers in roaming.items()},
            tuple(cidr.broadcast_address for cidr in cidrs if cidr.version == 4 and cidr.prefixlen < 31),
            peers[: flooding.MOST_PEERS],
            # Behind a guest's own tag, an address may be anyone's.
            () if network.vlan_transparent else neighbours.trusting_macs,
            is_transparent=network.vlan_transparent,
            listeners={group: frozenset(numbers) for group, numbers in listeners.items()},
        )

    def base_flows(self) -> Iterable[Flow]:
        snooping = multicast.base(self.settings.snooping) if self.settings.snooping else ()
        return chain(forwarding.base(), forwarding.physnet_bridge(), snooping)

    def flows(self, value: LocalSegment) -> Iterable[Flow]:
        on_the_tunnel_bridge = tunnels.segment(value, self.settings.underlay_version)
        return chain(
            classify.admit_uplink(value),
            forwarding.segment(value),
            multicast.segment(value),
            on_the_tunnel_bridge,
        )
