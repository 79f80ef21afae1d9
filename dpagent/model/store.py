"""The current model, indexed, and what changed in it."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Set
from dataclasses import dataclass, fields
from typing import Generic, NamedTuple, TypeVar

from dpagent.common.layered import Layered, differing, edited
from dpagent.model.resources import (
    Addresses,
    AddressGroup,
    ExtensionSection,
    Host,
    Model,
    Network,
    Port,
    RemoteSet,
    Router,
    SecurityGroup,
    Segment,
    SubPort,
)

_Resource = TypeVar("_Resource")


class Change(NamedTuple, Generic[_Resource]):
    id: str
    old: _Resource | None
    new: _Resource | None

    @property
    def sides(self) -> list[_Resource]:
        return [side for side in (self.old, self.new) if side is not None]


@dataclass(frozen=True, slots=True)
class Delta:
    hosts: list[Change[Host]]
    networks: list[Change[Network]]
    ports: list[Change[Port]]
    security_groups: list[Change[SecurityGroup]]
    address_groups: list[Change[AddressGroup]]
    routers: list[Change[Router]]
    extensions: list[Change[ExtensionSection]]


def difference(old: Model, new: Model) -> Delta:
    return Delta(
        _changes(old.hosts, new.hosts),
        _changes(old.networks, new.networks),
        _changes(old.ports, new.ports),
        _changes(old.security_groups, new.security_groups),
        _changes(old.address_groups, new.address_groups),
        _changes(old.routers, new.routers),
        _changes(old.extensions, new.extensions),
    )


def _changes(old: Mapping[str, _Resource], new: Mapping[str, _Resource]) -> list[Change[_Resource]]:
    return [Change(name, old.get(name), new.get(name)) for name in differing(old, new)]


class Store:
    def __init__(self) -> None:
        self.hosts: dict[str, Host] = {}
        self.networks: dict[str, Network] = {}
        self.ports: dict[str, Port] = {}
        self.security_groups: dict[str, SecurityGroup] = {}
        self.address_groups: dict[str, AddressGroup] = {}
        self.routers: dict[str, Router] = {}
        self.extensions: dict[str, ExtensionSection] = {}
        # For each subport: its parent's id, with its own tag.
        self.parents: dict[str, SubPort] = {}
        self._network_of_segment: dict[str, Network] = {}
        self._ports_by_network: defaultdict[str, dict[str, Port]] = defaultdict(dict)
        self._ports_by_group: defaultdict[str, dict[str, Port]] = defaultdict(dict)
        self._ports_by_host: defaultdict[str, dict[str, Port]] = defaultdict(dict)
        # For each security group whose members have been asked for: how many of its ports have each address.
        self._members: dict[str, Layered[Addresses, int]] = {}
        self._frozen_ports: dict[str, Layered[str, Port]] = {}

    def apply(self, delta: Delta) -> None:
        _apply(self.hosts, delta.hosts)
        _apply(self.networks, delta.networks)
        _apply(self.ports, delta.ports)
        _apply(self.security_groups, delta.security_groups)
        _apply(self.address_groups, delta.address_groups)
        _apply(self.routers, delta.routers)
        _apply(self.extensions, delta.extensions)
        # A segment may move from one network to another.
        for segment in (each for _, was, _ in delta.networks if was for each in was.segments):
            del self._network_of_segment[segment.id]
        self._network_of_segment |= {
            each.id: now for *_, now in delta.networks if now for each in now.segments
        }
        for subport in (each for _, old, _ in delta.ports if old for each in old.sub_ports):
            self.parents.pop(subport.port_id, None)
        self.parents |= {
            name: SubPort(parent, tag) for parent, _, new in delta.ports if new for name, tag in new.sub_ports
        }
        for port_id, old, new in delta.ports:
            self._count_member(new, 1)
            self._count_member(old, -1)
            for index, key in self._index_entries(old):
                del index[key][port_id]
                if not index[key]:
                    del index[key]
            if new:
                for index, key in self._index_entries(new):
                    index[key][port_id] = new
        self._follow_frozen_ports(delta.ports)

    def snapshot(self) -> Model:
        return Model(**{each.name: dict(getattr(self, each.name)) for each in fields(Model)})

    def _index_entries(self, port: Port | None) -> Iterator[tuple[dict[str, dict[str, Port]], str]]:
        if port:
            yield self._ports_by_network, port.network
            yield self._ports_by_host, port.host
            for group in port.security_groups or ():
                yield self._ports_by_group, group

    def find_segment(self, segment_id: str) -> tuple[Network, Segment] | None:
        network = self._network_of_segment.get(segment_id)
        return (
            (network, next(each for each in network.segments if each.id == segment_id)) if network else None
        )

    def ports_on(self, network_id: str) -> Mapping[str, Port]:
        return self._ports_by_network.get(network_id, {})

    def frozen_ports_on(self, network_id: str) -> Mapping[str, Port]:
        """Later changes leave it as it is, and two of these are quick to compare."""
        if network_id not in self._frozen_ports and (ports := self.ports_on(network_id)):
            self._frozen_ports[network_id] = Layered(dict(ports))
        return self._frozen_ports.get(network_id, {})

    def _follow_frozen_ports(self, changes: Iterable[Change[Port]]) -> None:
        edits: defaultdict[str, dict[str, Port | None]] = defaultdict(dict)
        for change in changes if self._frozen_ports else ():
            for port in change.sides:
                edits[port.network][port.id] = port if port is change.new else None
        for network_id in edits.keys() & self._frozen_ports.keys():
            if ports := edited(self._frozen_ports.pop(network_id), edits[network_id]):
                self._frozen_ports[network_id] = ports

    def ports_in(self, group_id: str) -> Mapping[str, Port]:
        return self._ports_by_group.get(group_id, {})

    def ports_at(self, host: str) -> Mapping[str, Port]:
        return self._ports_by_host.get(host, {})

    def members(self, remote: RemoteSet) -> Set[Addresses]:
        if remote.is_address_group:
            return self.address_groups[remote.id].addresses
        if remote.id not in self._members and (ports := self.ports_in(remote.id)):
            addresses = itertools.chain(*map(_member_addresses, ports.values()))
            self._members[remote.id] = Layered(dict(Counter(addresses)))
        return self._members[remote.id].keys() if remote.id in self._members else frozenset()

    def _count_member(self, port: Port | None, step: int) -> None:
        for group in self._members.keys() & ((port and port.security_groups) or ()):
            assert port
            counts, own = self._members.pop(group), Counter(_member_addresses(port))
            edits = {address: counts.get(address, 0) + step * times or None for address, times in own.items()}
            if counts := edited(counts, edits):
                self._members[group] = counts


def _member_addresses(port: Port) -> list[Addresses]:
    # A pair of length 0 lets its port send anything. It must not open the group to everyone.
    return [*port.fixed_ips, *(prefix for prefix, _ in port.allowed_address_pairs if prefix.prefixlen)]


def _apply(resources: dict[str, _Resource], changes: Iterable[Change[_Resource]]) -> None:
    for name, _, new in changes:
        if new is None:
            del resources[name]
        else:
            resources[name] = new
