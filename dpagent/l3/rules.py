"""Packet rules as values, which the core and the extensions both use. No text of theirs reaches nftables."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from enum import Enum

from dpagent.model.resources import Address, Addresses

AddressLike = Address | str
PrefixLike = Addresses | str
Ports = int | range


class RuleError(ValueError):
    """What an extension states about a router is malformed, or is not its to state."""


class Stage(Enum):
    """Where a router's packets enter a chain."""

    DNAT = "dnat"
    FORWARD = "forward"
    INPUT = "input"
    SNAT = "snat"
    # Before DNAT and after SNAT, where packets show their outside addresses.
    ARRIVAL = "arrival"
    DEPARTURE = "departure"


class Verdict(Enum):
    ACCEPT = "accept"
    DROP = "drop"
    REJECT = "reject"
    RETURN = "return"


class State(Enum):
    NEW = "new"
    ESTABLISHED = "established"
    RELATED = "related"
    INVALID = "invalid"


@dataclass(frozen=True, slots=True)
class Jump:
    chain: str


@dataclass(frozen=True, slots=True)
class Dnat:
    """A range of ports maps one to one from the rule's `destination_ports`."""

    address: AddressLike
    ports: Ports | None = None


@dataclass(frozen=True, slots=True)
class Snat:
    address: AddressLike
    _: KW_ONLY
    random_ports: bool = False


@dataclass(frozen=True, slots=True)
class Limit:
    """Drops what exceeds the rate. The rest goes on to the next rule."""

    kbps: int
    _: KW_ONLY
    # In kilobits. It is at least a second's worth, and a jumbo frame.
    burst: int = 0


@dataclass(frozen=True, slots=True)
class Helper:
    """Has one of the kernel's conntrack helpers, such as `ftp`, follow the connection."""

    name: str


@dataclass(frozen=True, slots=True)
class Rewrite:
    """For the core: changes one address with no regard to connections, and goes on to the next rule."""

    address: AddressLike
    is_source: bool


@dataclass(frozen=True, slots=True)
class Rule:
    """It applies where all its conditions hold. `in_port` and `out_port` are ids of the router's ports."""

    action: Verdict | Jump | Dnat | Snat | Limit | Helper | Rewrite
    _: KW_ONLY
    ip_version: int | None = None
    protocol: int | str | None = None
    source: PrefixLike | None = None
    destination: PrefixLike | None = None
    source_ports: Ports | None = None
    destination_ports: Ports | None = None
    in_port: str | None = None
    out_port: str | None = None
    state: State | None = None
    is_reply: bool | None = None
    is_dnat: bool | None = None


@dataclass(frozen=True, slots=True)
class Chain:
    """One with no stage is entered only by Jump."""

    name: str
    rules: Sequence[Rule]
    stage: Stage | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Connections:
    """Tracked connections, by their first packet as it arrived, and by what it was translated to."""

    protocol: int | str | None = None
    source: PrefixLike | None = None
    destination: PrefixLike | None = None
    source_ports: Ports | None = None
    destination_ports: Ports | None = None
    translated_source: PrefixLike | None = None
    translated_destination: PrefixLike | None = None
    translated_destination_ports: Ports | None = None
    is_dnat: bool | None = None
