"""All that features compute from, and all that they have computed."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Set
from typing import Any

from dpagent.model.ids import IdPool, SharedIds
from dpagent.model.locality import Locality, Plug
from dpagent.model.neighbours import Neighbours
from dpagent.model.resources import Address, Network, NetworkType, Port
from dpagent.model.share import Key, Kind, LocalPort, LocalSegment, Verdict
from dpagent.model.store import Change, Delta, Store
from dpagent.model.vlans import LocalVlans

# Between the ofports that are reserved for arriving guests, and those of extensions.
SUBPORT_NUMBERS = range(40_000, 60_000)


class Changed:
    """The ids of what has changed since the last computation."""

    def __init__(self) -> None:
        # A port counts as changed with its host, with an address that another port may take over, and with
        # its network. Of that, only the segments count for a guest on another host.
        self.ports: set[str] = set()
        # A segment counts as changed with its network, and with any port of that network.
        self.segments: set[str] = set()
        self.security_groups: set[str] = set()
        self.groups_of_ports: set[str] = set()
        self.address_groups: set[str] = set()
        self.routers: set[str] = set()
        self.hosts = False
        # By kind: keys that are stale whatever the model does, as after a plug.
        self.keys: defaultdict[str, set[str]] = defaultdict(set)
        # By kind: the values that earlier features have changed in this computation.
        self.values: defaultdict[str, list[Change[Any]]] = defaultdict(list)


def _affected_subports(change: Change[Port]) -> set[str]:
    old, new = (set(side.sub_ports if side else ()) for side in (change.old, change.new))
    is_moved = len({(side.host, side.other_hosts) for side in change.sides}) > 1
    return {each.port_id for each in (old | new if is_moved else old ^ new)}


def _sharing(port: Port | None) -> object:
    """All that decides which MACs and addresses of others a port may use too. None if it uses none."""
    if not (port and (port.allowed_address_pairs or port.other_hosts)):
        return None
    return (
        port.network,
        port.mac_address,
        port.allowed_address_pairs,
        bool(port.other_hosts),
        port.device_owner,
    )


def _switching(network: Network | None) -> object:
    """All of a network that its guests on other hosts depend on."""
    return network and network.segments


class HostView:
    """Inputs only note what has changed. `compute` does the rest."""

    def __init__(self, locality: Locality) -> None:
        self.store = Store()
        self.locality = locality
        self.plugs: dict[str, Plug] = {}
        # The keys whose flows the switch has refused, with its reason.
        self.blocked: dict[Key, str] = {}
        # The keys that work only in part, because they pass a limit, with the reason.
        self.over_limit: dict[Key, str] = {}
        self.changed = Changed()
        self.vlans = LocalVlans()
        # Local ports hold profiles, profiles hold groups, and groups hold the sets that their rules name.
        self.profiles, self.groups, self.remote_sets = SharedIds(), SharedIds(), SharedIds()
        # By kind and id.
        self.values: defaultdict[str, dict[str, Any]] = defaultdict(dict)
        self.local_ports: Mapping[str, LocalPort] = self.values[Kind.PORT]
        self.local_segments: Mapping[str, LocalSegment] = self.values[Kind.SEGMENT]
        # For each port that is bound or plugged here.
        self.verdicts: dict[str, Verdict] = {}
        # The ports whose verdicts have changed since the history last looked.
        self.judged_anew: set[str] = set()
        # The distributed routers whose extensions' rules must see both directions of a connection.
        self.stateful_routers: Set[str] = frozenset()
        # With snooping: the multicast groups that each port has joined.
        self.memberships: dict[str, frozenset[Address]] = {}
        # A subport has no ofport to be numbered after.
        self.subport_numbers = IdPool(SUBPORT_NUMBERS)
        self._neighbours: dict[str, Neighbours] = {}

    def awaits_uplink(self, port: LocalPort) -> bool:
        """Whether the switch has yet to make the ports that take this one's segment off the host."""
        local = self.local_segments.get(port.segment_id)
        if not local or local.segment.network_type is NetworkType.LOCAL:
            return False
        return local.uplink.ofport is None

    def neighbours_on(self, network_id: str) -> Neighbours:
        if network_id not in self._neighbours:
            self._neighbours[network_id] = Neighbours(self.store.ports_on(network_id).values())
        return self._neighbours[network_id]

    def plug_of(self, port_id: str) -> Plug | None:
        """A subport has its parent's."""
        place = self.store.parents.get(port_id)
        return self.plugs.get(place.port_id if place else port_id)

    def peer_address(self, host_id: str) -> Address | None:
        """The tunnel address of another host, if ours can reach it."""
        host = self.store.hosts.get(host_id)
        address = host.tunnel_ip if host and host_id != self.locality.host else None
        return address if address and self.locality.is_peer(address) else None

    def apply(self, delta: Delta) -> None:
        store, changed = self.store, self.changed
        store.apply(delta)
        networks = set()
        for change in delta.ports:
            changed.ports.add(change.id)
            changed.ports.update(_affected_subports(change))
            if change.old and change.old.network in self._neighbours:
                self._neighbours[change.old.network].remove(change.old)
            if change.new and change.new.network in self._neighbours:
                self._neighbours[change.new.network].add(change.new)
            for port in change.sides:
                networks.add(port.network)
                changed.groups_of_ports.update(port.security_groups or ())
        for change in delta.ports:
            for port in change.sides if _sharing(change.old) != _sharing(change.new) else ():
                if _sharing(port):
                    ports = store.ports_on(port.network)
                    changed.ports.update(self.neighbours_on(port.network).sharing_with(port, ports))
        for network_id in networks:
            if not store.ports_on(network_id):
                self._neighbours.pop(network_id, None)
            if network := store.networks.get(network_id):
                changed.segments.update(segment.id for segment in network.segments)
        for edit in delta.networks:
            if _switching(edit.old) != _switching(edit.new):
                self._mark_networks(edit.sides)
            else:
                self._mark_users(edit.sides[0])
        for group in delta.security_groups:
            changed.security_groups.add(group.id)
            if len({side.stateful for side in group.sides}) > 1:
                changed.ports.update(store.ports_in(group.id))
        changed.address_groups.update(change.id for change in delta.address_groups)
        changed.routers.update(change.id for change in delta.routers)
        changed.hosts |= bool(delta.hosts)
        changed.ports.update(*(store.ports_at(change.id) for change in delta.hosts))

    def set_verdict(self, port_id: str, verdict: Verdict | None) -> None:
        if verdict != self.verdicts.get(port_id):
            self.judged_anew.add(port_id)
        if verdict:
            self.verdicts[port_id] = verdict
        else:
            self.verdicts.pop(port_id, None)

    def set_locality(self, locality: Locality) -> None:
        if locality != self.locality:
            self.locality = locality
            self._mark_everything()

    def set_plug(self, port_id: str, plug: Plug | None) -> None:
        if plug == self.plugs.get(port_id):
            return
        subports = self.store.ports[port_id].sub_ports if port_id in self.store.ports else ()
        self._mark(Key(Kind.PORT, name) for name in (port_id, *(each.port_id for each in subports)))
        if plug:
            self.plugs[port_id] = plug
        else:
            del self.plugs[port_id]

    def set_memberships(self, port_id: str, groups: frozenset[Address]) -> None:
        self.memberships.pop(port_id, None)
        if groups:
            self.memberships[port_id] = groups
        if local := self.local_ports.get(port_id):
            self._mark([Key(Kind.SEGMENT, local.segment_id)])

    def set_stateful_routers(self, router_ids: Set[str]) -> bool:
        """Says whether that is news."""
        changed, self.stateful_routers = router_ids ^ self.stateful_routers, router_ids
        self._mark(Key(Kind.STEERING, name) for name in changed)
        return bool(changed)

    def confirm_vlans(self, stored: Mapping[str, int]) -> bool:
        """Says whether any has become usable."""
        if has_news := self.vlans.confirm(stored):
            self._mark(self.vlans.waiting)
        return has_news

    def release_vlans(self) -> bool:
        """Call when every bridge holds the flows last computed. Says whether any VLAN came free."""
        if freed := self.vlans.release_unused():
            self._mark(self.vlans.refused)
        return freed

    def block(self, key: Key, reason: str) -> None:
        """Do without this key's flows, and hold down every port that needs them."""
        self.blocked[key] = reason
        self._mark_dependants(key)

    def unblock_all(self) -> None:
        for key in self.blocked:
            self._mark_dependants(key)
        self.blocked.clear()

    def _mark_dependants(self, key: Key) -> None:
        self._mark([key])
        if key.kind in (Kind.SEGMENT, Kind.GROUP):
            self._mark_everything()

    def _mark(self, keys: Iterable[Key]) -> None:
        for kind, name in keys:
            self.changed.keys[kind].add(name)

    def _mark_everything(self) -> None:
        self.changed.hosts = True
        self.changed.routers.update(self.store.routers)
        self._mark_networks(self.store.networks.values())

    def _mark_networks(self, networks: Iterable[Network]) -> None:
        for network in networks:
            self.changed.ports.update(self.store.ports_on(network.id))
            self.changed.segments.update(segment.id for segment in network.segments)

    def _mark_users(self, network: Network) -> None:
        """Its ports here, and those of its routers and DHCP servers anywhere."""
        if ports := self.store.ports_on(network.id):
            self.changed.ports.update(ports.keys() & self.verdicts.keys())
            self.changed.ports.update(self.neighbours_on(network.id).service_ports)
        self.changed.segments.update(segment.id for segment in network.segments)
