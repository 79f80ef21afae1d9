"""This host's share of the model, as values that each compile to flows or files on their own."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, StrEnum, auto
from typing import NamedTuple

from dpagent.model.locality import Uplink
from dpagent.model.resources import (
    Address,
    Addresses,
    Direction,
    Network,
    Port,
    Prefix,
    RemoteSet,
    Segment,
    Service,
)


class Kind(StrEnum):
    BASE = "base"
    PORT = "port"
    REMOTE_PORT = "remote port"
    SEGMENT = "segment"
    PEER = "peer"
    GROUP = "security group"
    GROUP_MEMBERS = "members of security group"
    ADDRESS_GROUP = "address group"
    DHCP = "DHCP server of segment"
    EXTENSION = "extension"


class Key(NamedTuple):
    kind: Kind
    id: str

    def __str__(self) -> str:
        return f"{self.kind} {self.id}"


class Filtering(Enum):
    NONE = auto()
    STATEFUL = auto()
    STATELESS = auto()
    CLOSED = auto()


class Audience(Enum):
    """Which flooded frames a port gets. Each gets less than the one before."""

    PROMISCUOUS = auto()
    UNFILTERED = auto()
    FILTERED = auto()
    CLOSED = auto()


@dataclass(frozen=True, slots=True)
class LocalPort:
    """A port that passes traffic here. Its ofport is also its conntrack zone."""

    port: Port
    segment_id: str
    ofport: int
    local_vlan: int
    filtering: Filtering
    audience: Audience
    # One number for each distinct set of security groups; 0 for none.
    profile: int
    # Those of its MACs that another port may use too, so that only traffic tells where they are.
    roaming_macs: frozenset[str]

    @property
    def zone(self) -> int:
        return self.ofport


@dataclass(frozen=True, slots=True)
class RemotePort:
    """A port behind a tunnel, on a segment that is in use here."""

    local_vlan: int
    mac_address: str
    tunnel_ip: Address
    arp_addresses: tuple[Address, ...]


@dataclass(frozen=True, slots=True)
class LocalSegment:
    segment: Segment
    network_id: str
    local_vlan: int
    uplink: Uplink
    ofports: Mapping[Audience, tuple[int, ...]]
    # The local ofports that may own each roaming MAC.
    roaming_macs: Mapping[str, tuple[int, ...]]
    broadcast_addresses: tuple[Address, ...]
    flood_peers: tuple[Address, ...]
    # The ofports whose flooded frames pass the extensions' hook.
    watched: frozenset[int] = frozenset()


@dataclass(frozen=True, slots=True)
class Peer:
    tunnel_ip: Address


class Grant(NamedTuple):
    """All the rules of one group that share a direction, a family and a remote. No services means any."""

    id: int
    direction: Direction
    ip_version: int
    remote: Prefix | RemoteSet | None
    services: frozenset[Service]


@dataclass(frozen=True, slots=True)
class LocalGroup:
    stateful: bool
    profiles: frozenset[int]
    grants: frozenset[Grant]


@dataclass(frozen=True, slots=True)
class Members:
    """The addresses of a remote set, and the grants that refer to it."""

    addresses: tuple[Addresses, ...]
    grants: frozenset[Grant]


@dataclass(frozen=True, slots=True)
class DhcpSegment:
    segment_id: str
    network: Network
    server: Port
    clients: tuple[Port, ...]
    # The addresses of the routers' interfaces on the network.
    routers: frozenset[Address] = frozenset()


Value = LocalPort | RemotePort | LocalSegment | Peer | LocalGroup | Members | DhcpSegment
Changes = dict[Key, Value | None]


class PortState(StrEnum):
    ACTIVE = "active"
    WAITING = "waiting"
    DOWN = "down"
    UNSERVED = "unserved"
    UNKNOWN = "unknown"
    ELSEWHERE = "elsewhere"
    ERROR = "error"


class Verdict(NamedTuple):
    state: PortState
    reason: str | None = None
