"""The values from which an L2 extension builds its flows. None holds a number of the switch's."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from enum import Enum
from types import MappingProxyType
from typing import Any

from dpagent.ovs.flow import Meter
from dpagent.ovs.pipeline.hooks import Hook


class FlowError(ValueError):
    """A flow is malformed, or does what its extension may not."""


@dataclass(frozen=True, slots=True)
class Table:
    """From `Bridge.request_table` or `Bridge.request_subtable`."""

    owner: str
    bridge: str
    hook: Hook
    name: str
    # Its turn among its owner's tables. None for a subtable.
    _turn: int | None


@dataclass(frozen=True, slots=True)
class Register:
    """From `request_register`."""

    owner: str
    name: str
    width: int


@dataclass(frozen=True, slots=True)
class Zone:
    """From `request_zone`."""

    owner: str
    name: str


@dataclass(frozen=True, slots=True)
class OwnPort:
    """From `Bridge.request_tunnel_port` or `Bridge.request_patch_ports`."""

    owner: str
    bridge: str
    name: str
    _type: str
    _options: tuple[tuple[str, str], ...]
    _peer_bridge: str | None = None


class _Plain(Enum):
    CONTINUE = "CONTINUE"
    REPLY = "REPLY"
    TO_EXTENSION = "TO_EXTENSION"
    DECREMENT_TTL = "DECREMENT_TTL"
    POP_VLAN = "POP_VLAN"
    NORMAL = "NORMAL"

    def __repr__(self) -> str:
        return self.name


CONTINUE, REPLY, TO_EXTENSION, DECREMENT_TTL, POP_VLAN, NORMAL = _Plain


@dataclass(frozen=True, slots=True)
class Goto:
    table: Table


@dataclass(frozen=True, slots=True)
class Redirect:
    """To a local port, through its firewall."""

    ofport: int


@dataclass(frozen=True, slots=True)
class Forward:
    """Into a segment, to wherever its destination MAC is."""

    local_vlan: int
    _: KW_ONLY
    local_only: bool = False


@dataclass(frozen=True, slots=True)
class Resume:
    """On down the pipeline, as a frame from this port that has just passed `table`, which is at FROM_PORT."""

    table: Table
    ofport: int
    local_vlan: int


@dataclass(frozen=True, slots=True)
class Output:
    """Only with `hairpin` does a frame leave by the port that it came in by."""

    port: OwnPort | int
    _: KW_ONLY
    hairpin: bool = False


@dataclass(frozen=True, slots=True)
class Pick:
    """Load a number below `ways`, the same for both directions of a connection and on every host."""

    register: Register
    ways: int
    _: KW_ONLY
    seed: int = 0


@dataclass(frozen=True, slots=True)
class SetQueue:
    """The queue that the frame waits in, on a NIC that has one of that number."""

    queue: int


@dataclass(frozen=True, slots=True)
class SetField:
    field: str | Register
    value: Any


@dataclass(frozen=True, slots=True)
class Move:
    source: str | Register
    target: str | Register


@dataclass(frozen=True, slots=True)
class PushVlan:
    vlan: int


@dataclass(frozen=True, slots=True)
class Track:
    """Look the packet up in conntrack, or commit it, and go on in the table `then`."""

    zone: Zone
    then: Table | None = None
    _: KW_ONLY
    commit: bool = False


@dataclass(frozen=True, slots=True)
class Copy:
    """Run the actions on a copy, which later tables can tell by `is_copy`."""

    actions: Sequence["Action"]

    def __post_init__(self) -> None:
        object.__setattr__(self, "actions", tuple(self.actions))


@dataclass(frozen=True, slots=True)
class Group:
    """Run every bucket on a copy of its own or, with `select`, one bucket for each connection."""

    buckets: Sequence[Sequence["Action"]]
    _: KW_ONLY
    select: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "buckets", tuple(map(tuple, self.buckets)))


Action = (
    _Plain
    | Goto
    | Redirect
    | SetQueue
    | Forward
    | Resume
    | Output
    | Pick
    | SetField
    | Move
    | PushVlan
    | Track
    | Meter
    | Copy
    | Group
)


@dataclass(frozen=True, slots=True)
class Flow:
    """No action at all drops the packet."""

    table: Table
    priority: int = 1
    # The keys are fields' names and registers.
    match: Mapping[Any, Any] = field(default_factory=dict)
    actions: Sequence[Action] = ()

    def __post_init__(self) -> None:
        # The core reads it on another thread.
        object.__setattr__(self, "match", MappingProxyType(dict(self.match)))
        object.__setattr__(self, "actions", tuple(self.actions))
