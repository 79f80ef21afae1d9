"""What an extension sees of the host: values that never change, in a snapshot that is replaced."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from types import MappingProxyType
from typing import TypeVar

from dpagent.model.locality import Location, locate
from dpagent.model.resources import Address, AddressPair
from dpagent.model.routers import RouterInfo
from dpagent.model.share import Changes, Kind, LocalPort, LocalSegment
from dpagent.model.store import Delta
from dpagent.model.view import HostView

_Value = TypeVar("_Value")


@dataclass(frozen=True, slots=True, kw_only=True)
class Port:
    """A port that is plugged and wired on this host."""

    id: str
    # What flows name it by. A subport, which shares its parent's interface, has a number of its own.
    ofport: int
    mac_address: str
    fixed_ips: tuple[Address, ...]
    network_id: str
    segment_id: str
    local_vlan: int
    port_security_enabled: bool = True
    security_groups: tuple[str, ...] | None = None
    allowed_address_pairs: tuple[AddressPair, ...] = ()
    # Empty for a guest's port.
    device_owner: str = ""
    qos_policy_id: str | None = None
    # It is migrating here, and is still bound to another host.
    is_arriving: bool = False
    # Under Neutron.
    project_id: str | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Segment:
    """A segment that has a port on this host."""

    id: str
    network_id: str
    network_type: str
    physical_network: str | None
    segmentation_id: int | None
    local_vlan: int


@dataclass(frozen=True, slots=True, kw_only=True)
class View:
    host: str
    local_ip: Address | None = None
    ports: Mapping[str, Port] = field(default_factory=dict)
    segments: Mapping[str, Segment] = field(default_factory=dict)
    # The tunnel address of each other host.
    peers: Mapping[str, Address] = field(default_factory=dict)
    # The bridge of each physnet that is present here.
    physnets: Mapping[str, str] = field(default_factory=dict)
    # Of the ports that the extensions' sections name.
    locations: Mapping[str, Location] = field(default_factory=dict)
    # Those that have their namespace on this host.
    routers: Mapping[str, RouterInfo] = field(default_factory=dict)


class Viewer:
    def __init__(self, core: HostView) -> None:
        self.view = View(host=core.locality.host, local_ip=core.locality.local_ip)
        self._core = core
        self._ports: dict[str, Port] = {}
        self._segments: dict[str, Segment] = {}
        # The ports that each section names, and those whose locations may have changed.
        self._named: list[frozenset[str]] = []
        self._moved: set[str] = set()
        self._find_peers()

    def note(self, delta: Delta) -> None:
        self._moved.update(change.id for change in delta.ports)
        if delta.hosts:
            self._moved.update(*(self._core.store.ports_at(change.id) for change in delta.hosts))
            self._find_peers()

    def _locations(self, named: list[frozenset[str]]) -> Mapping[str, Location]:
        """The same object, unless one has changed."""
        stale, self._moved = self._moved, set()
        if named != self._named:
            stale |= frozenset().union(*named) ^ frozenset().union(*self._named)
        self._named, old, changes = named, self.view.locations, {}
        for name in stale:
            port = self._core.store.ports.get(name) if any(name in each for each in named) else None
            if (location := port and locate(port, self._peers.get(port.host))) != old.get(name):
                changes[name] = location
        if not changes:
            return old
        return MappingProxyType({name: each for name, each in {**old, **changes}.items() if each})

    def _find_peers(self) -> None:
        locality = self._core.locality
        self._peers: dict[str, Address] = {
            host.id: host.tunnel_ip
            for host in self._core.store.hosts.values()
            if host.tunnel_ip and host.id != locality.host and locality.is_peer(host.tunnel_ip)
        }

    def update(
        self,
        changes: Changes,
        physnets: Mapping[str, str],
        named: list[frozenset[str]],
        routers: Mapping[str, RouterInfo],
    ) -> tuple[Collection[str] | None, Collection[str] | None]:
        """The ids of the changed ports and routers. Each is None if nothing concerns its layer."""
        port_ids, has_segments = [], False
        for (kind, name), value in changes.items():
            if kind is Kind.PORT and _put(self._ports, name, _port(value, self.view.host)):
                port_ids.append(name)
            elif kind is Kind.SEGMENT:
                has_segments |= _put(self._segments, name, _segment(value))
        old, locations = self.view, self._locations(named)
        every_router = sorted({*old.routers, *routers})
        router_ids = [name for name in every_router if old.routers.get(name) is not routers.get(name)]
        concerns_all = locations is not old.locations or (old.peers, old.physnets) != (self._peers, physnets)
        concerns_l2, concerns_l3 = port_ids or has_segments or concerns_all, router_ids or concerns_all
        if not (concerns_l2 or concerns_l3):
            return None, None
        self.view = replace(
            old,
            ports=MappingProxyType(self._ports.copy()),
            segments=MappingProxyType(self._segments.copy()),
            peers=MappingProxyType(self._peers),
            physnets=MappingProxyType(dict(physnets)),
            locations=locations,
            routers=MappingProxyType(dict(routers)),
        )
        return port_ids if concerns_l2 else None, router_ids if concerns_l3 else None


def _put(values: dict[str, _Value], name: str, value: _Value | None) -> bool:
    if values.get(name) == value:
        return False
    if value is None:
        del values[name]
    else:
        values[name] = value
    return True


def _port(local: object, host: str) -> Port | None:
    if not isinstance(local, LocalPort):
        return None
    port = local.port
    return Port(
        id=port.id,
        ofport=local.number,
        mac_address=port.mac_address,
        fixed_ips=port.fixed_ips,
        network_id=port.network,
        segment_id=local.segment_id,
        local_vlan=local.local_vlan,
        port_security_enabled=port.port_security_enabled,
        security_groups=port.security_groups,
        allowed_address_pairs=port.allowed_address_pairs,
        device_owner=port.device_owner,
        qos_policy_id=port.qos_policy_id,
        is_arriving=host != port.host and port.is_arriving_at(host),
        project_id=port.project_id or None,
    )


def _segment(local: object) -> Segment | None:
    if not isinstance(local, LocalSegment):
        return None
    return Segment(
        id=local.segment.id,
        network_id=local.network_id,
        network_type=str(local.segment.network_type),
        physical_network=local.segment.physical_network,
        segmentation_id=local.segment.segmentation_id,
        local_vlan=local.local_vlan,
    )
