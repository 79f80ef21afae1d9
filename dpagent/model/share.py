"""This host's share of the model, as values that each compile to flows or files on their own."""

from collections.abc import Mapping, Set
from dataclasses import dataclass, field
from enum import Enum, StrEnum, auto
from ipaddress import IPv4Address
from typing import Any, NamedTuple

from dpagent.model.locality import Uplink
from dpagent.model.resources import (
    Address,
    Addresses,
    Direction,
    FloatingIp,
    Network,
    Port,
    RemoteSet,
    SecurityGroup,
    Segment,
)
from dpagent.model.routers import RouterInfo

# What a multicast router listens to.
EVERY_GROUP = IPv4Address(0)


class Kind(StrEnum):
    """The kinds of key that other modules name. A feature may have one of its own."""

    BASE = "base"
    PORT = "port"
    REMOTE_PORT = "remote port"
    REPLICATED_PORT = "replicated port"
    SEGMENT = "segment"
    PEER = "peer"
    PROFILE = "combination of groups"
    GROUP = "security group"
    GROUP_MEMBERS = "members of security group"
    ADDRESS_GROUP = "address group"
    DHCP = "DHCP server of segment"
    ROUTER = "router"
    DISTRIBUTED_SEGMENT = "distributed interfaces of segment"
    STEERING = "steering of router"
    EXTENSION = "extension"


class Key(NamedTuple):
    kind: str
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


class Attachment(NamedTuple):
    """Where a port's frames enter and leave the switch. Ports that share an interface differ in their tag."""

    ofport: int
    vlan_tag: int | None = None
    is_shared: bool = False


@dataclass(frozen=True, slots=True)
class LocalPort:
    """A port that passes traffic here."""

    port: Port
    segment_id: str
    # Its identity: what names it in registers, and its conntrack zone.
    number: int
    attachment: Attachment
    local_vlan: int
    filtering: Filtering
    audience: Audience
    # One number for each distinct set of security groups; 0 for none.
    profile: int
    # Those of its MACs that another port may use too, so that only traffic tells where they are.
    roaming_macs: frozenset[str]
    # Differs each time that the port is plugged.
    plug_id: object = None
    # Whether its frames may carry tags of its own.
    is_transparent: bool = False
    parent_id: str | None = None

    @property
    def zone(self) -> int:
        return self.number

    @property
    def ofport(self) -> int:
        return self.attachment.ofport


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
    # Its local ports, by their numbers.
    ports: Mapping[Audience, Mapping[int, Attachment]]
    # The numbers of the local ports that may own each roaming MAC.
    roaming_macs: Mapping[str, tuple[int, ...]]
    broadcast_addresses: tuple[Address, ...]
    flood_peers: tuple[Address, ...]
    # The MACs whose ARP requests this host may answer. None means all.
    arp_askers: tuple[str, ...] | None = None
    # The numbers of the ports whose flooded frames pass the extensions' hook.
    watched: frozenset[int] = frozenset()
    is_transparent: bool = False
    # With snooping: the numbers of the ports that have joined each multicast group.
    listeners: Mapping[Address, frozenset[int]] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class ReplicatedPort:
    """A port that several hosts wire at once, on a segment that is in use here."""

    segment: Segment
    local_vlan: int
    uplink: Uplink
    mac_address: str
    # None unless this is one of those hosts.
    number: int | None
    probing_mac: str


OnSegment = LocalSegment | ReplicatedPort


class Profile(NamedTuple):
    """One distinct set of security groups that local ports have, by their numbers."""

    number: int
    groups: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class LocalGroup:
    number: int
    group: SecurityGroup
    # The number of each set that its rules name.
    sets: Mapping[RemoteSet, int]
    # Each of those sets with the direction and IP version of a rule that names it.
    uses: frozenset[tuple[RemoteSet, Direction, int]]


@dataclass(frozen=True, slots=True)
class Members:
    """The addresses of a remote set."""

    number: int
    addresses: Set[Addresses]
    # The directions and IP versions of the rules that name it.
    uses: frozenset[tuple[Direction, int]]


def is_dhcp_client(port: Port, only_segment: str | None) -> bool:
    return not port.device_owner and only_segment in (None, port.segment)


@dataclass(frozen=True, slots=True)
class DhcpSegment:
    segment_id: str
    network: Network
    server: Port
    # Those that the source has on the whole network, by their ids.
    ports: Mapping[str, Port]
    # The addresses of the routers' interfaces on the network.
    routers: frozenset[Address] = frozenset()

    @property
    def only_segment(self) -> str | None:
        """On a routed network, a server answers the ports of its own segment only."""
        return self.segment_id if self.network.is_routed else None


# The new value of each key that changed, or None if it is gone.
Changes = dict[Key, Any]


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


ACTIVE = Verdict(PortState.ACTIVE)
BEING_WIRED = Verdict(PortState.WAITING, "its flows are being installed")


class LocalRouter(NamedTuple):
    """A router that the model puts on this host."""

    # As extensions see it: as much as can be served here. The obstacle says why that is not all of it.
    info: RouterInfo | None
    obstacle: Verdict | None
    # By namespace, the floating IPs that this host answers for, whether or not it can serve them.
    floating_ips: Mapping[str, tuple[FloatingIp, ...]]
    is_ha: bool = False
    # Each runs in a namespace of its own. A plain router has one, and the last one is the HA one.
    parts: tuple[RouterInfo, ...] = ()
    # Where its SNAT part runs. None unless it is distributed.
    snat_hosts: tuple[str, ...] | None = None

    @property
    def placement(self) -> dict[str, list[str]]:
        """For reports: where the parts of a distributed router run."""
        if self.snat_hosts is None:
            return {}
        return {
            "parts": ["snat" if part._is_snat_part else "routing" for part in self.parts],
            "snat_hosts": list(self.snat_hosts),
            "floating_ips": [
                str(each.address) for own in self.floating_ips.values() for each in own if each.fixed_ip
            ],
        }


class HaState(StrEnum):
    ACTIVE = "active"
    STANDBY = "standby"
    FAULT = "fault"


class HaReport(NamedTuple):
    state: HaState
    # For a master: whether any other host answers on the HA network.
    has_contact: bool
