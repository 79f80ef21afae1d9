"""What the switch has decided about a packet, and where."""

from dataclasses import dataclass
from enum import IntEnum, auto
from typing import NamedTuple

from dpagent.model.resources import Address, Direction


class Check(IntEnum):
    """The part of the pipeline that decided. Flows hold these numbers, so a new one goes last."""

    ADMISSION = auto()
    SOURCE_ADDRESS = auto()
    ADVERTS = auto()
    SENDER_MAC = auto()
    GATE = auto()
    STATE = auto()
    RULES = auto()
    # The rules, for a reply.
    CONNECTION = auto()
    SECOND_TAG = auto()


class Topic(NamedTuple):
    """What can be watched: a port's dropped packets, or its new connections."""

    port_id: str
    is_allowed: bool


class Sighting(NamedTuple):
    """A decision as the switch reports it."""

    time: float
    topic: Topic
    direction: Direction
    check: Check
    frame: bytes


@dataclass(frozen=True, slots=True, kw_only=True)
class Decision:
    """A packet that a port's checks have dropped, or have let open a connection."""

    # Seconds since the epoch.
    time: float
    port_id: str
    is_allowed: bool
    direction: str
    cause: str
    reason: str
    # Each of the port's groups that has a rule that allows it.
    security_groups: tuple[str, ...] = ()
    source_mac: str | None = None
    destination_mac: str | None = None
    protocol: str = ""
    source: Address | None = None
    destination: Address | None = None
    source_port: int | None = None
    destination_port: int | None = None
    icmp_type: int | None = None
    icmp_code: int | None = None
