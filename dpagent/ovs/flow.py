"""Flows as immutable values, and the cookies that say whose they are."""

import hashlib
import struct
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from enum import Enum, IntEnum, StrEnum
from typing import NamedTuple

_IDENTITY_HEAD = struct.Struct("!BH")
_MARKER = 0xDA


class Role(Enum):
    INTEGRATION = "integration"
    TUNNEL = "tunnel"
    PHYSICAL = "physical"
    EXTENSION = "extension"


class Table(NamedTuple):
    bridge: Role
    number: int
    name: str


class Family(StrEnum):
    """What flows name by an id. `FlowTable` chooses the ids."""

    GROUP = "group"
    METER = "meter"


@dataclass(frozen=True, slots=True)
class Meter:
    """A flow's first action, which drops what exceeds a rate. An owner's equal meters are one."""

    name: str
    _: KW_ONLY
    kbps: int | None = None
    pps: int | None = None
    # In kilobits, or packets. By default, a second's worth.
    burst: int | None = None


@dataclass(frozen=True, slots=True)
class Group:
    """Runs every bucket on a copy of the packet, or one bucket for each connection."""

    buckets: tuple[tuple["Action", ...], ...]
    selects_one: bool = False


@dataclass(frozen=True, slots=True)
class ToAgent:
    """Sends a packet-in, as often as the meter allows, to the table's entry in `Bridge.receivers`."""

    meter: Meter


@dataclass(frozen=True, slots=True)
class Clone:
    """As `actions.clone`, for actions that may need an id."""

    actions: tuple["Action", ...]


Action = bytes | Meter | Group | ToAgent | Clone


class Flow(NamedTuple):
    """`match` comes from `match()`, and encoded actions from `actions`. No action at all drops the packet."""

    table: Table
    priority: int
    match: bytes
    actions: Sequence[Action]


def identity(table: int, priority: int, match: bytes) -> bytes:
    """What the switch tells flows apart by: adding an equal one replaces the first, whoever owns it."""
    return _IDENTITY_HEAD.pack(table, priority) + match


def split_identity(flow_identity: bytes) -> tuple[int, int, bytes]:
    table, priority = _IDENTITY_HEAD.unpack_from(flow_identity)
    return table, priority, flow_identity[_IDENTITY_HEAD.size :]


class Owner(IntEnum):
    CORE = 1
    LEARNT = 0xFF


EXTENSION_OWNERS = range(Owner.CORE + 1, Owner.LEARNT)


def cookie_prefix(owner: int) -> int:
    return _MARKER << 56 | owner << 48


def cookie(owner: int, content: bytes) -> int:
    return cookie_prefix(owner) | int.from_bytes(hashlib.blake2s(content, digest_size=6).digest())


def owner_of(flow_cookie: int) -> int:
    return flow_cookie >> 48 & 0xFF


def ids_of(owner: int) -> range:
    """Groups and meters have no cookie, so their ids begin as one does."""
    first = cookie_prefix(owner) >> 32
    return range(first, first + (1 << 16))


def owner_of_id(number: int) -> int | None:
    return owner_of(number << 32) if is_ours(number << 32) else None


def is_ours(flow_cookie: int) -> bool:
    return flow_cookie >> 56 == _MARKER


def is_learnt(flow_cookie: int) -> bool:
    return flow_cookie >> 48 == _MARKER << 8 | Owner.LEARNT
