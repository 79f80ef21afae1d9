"""Learning where a MAC is from the frames that it sends."""

from collections.abc import Iterable

from dpagent.ovs.actions import learn
from dpagent.ovs.flow import Owner, Table, cookie
from dpagent.ovs.match import Bits, Register
from dpagent.ovs.pipeline.headers import ETH_DST, ETH_SRC
from dpagent.ovs.pipeline.layout import SEGMENT

SECONDS_REMEMBERED = 300
MACS_PER_PORT = 1024
MACS_PER_UPLINK = 8192
_SECONDS_ANNOUNCED = 5
_SENT, _ANNOUNCED = 0x8000, 0x8001

# What a learnt flow loads: values, and fields of the frame that taught it.
Place = Iterable[Bits | tuple[Register, Register]]


def cookie_of(scope: object) -> int:
    return cookie(Owner.LEARNT, repr(scope).encode())


def learn_sender(table: Table, place: Place, scope: object) -> bytes:
    """Make `table` load `place` for frames to the sender. It is forgotten when `scope` changes."""
    return _learn(table, place, scope, SECONDS_REMEMBERED, MACS_PER_PORT, _SENT)


def learn_from_uplink(table: Table, place: Place, local_vlan: int) -> bytes:
    return _learn(table, place, local_vlan, SECONDS_REMEMBERED, MACS_PER_UPLINK, _SENT)


def uplink_cookie(local_vlan: int) -> int:
    return cookie_of(local_vlan)


def learn_announcer(table: Table, place: Place, scope: object) -> bytes:
    """For a moment, this outranks what `learn_sender` has learnt.

    OVS learns from cached flows only when it collects their counters. Before 3.3, the last frames from
    a MAC's old place can therefore overwrite what the first from its new one have taught.
    """
    return _learn(table, place, scope, _SECONDS_ANNOUNCED, MACS_PER_PORT, _ANNOUNCED)


def _learn(table: Table, place: Place, scope: object, seconds: int, limit: int, priority: int) -> bytes:
    return learn(
        table,
        [(SEGMENT, SEGMENT), (ETH_SRC, ETH_DST)],
        [(each.value, each.register) if isinstance(each, Bits) else each for each in place],
        cookie=cookie_of(scope),
        seconds=seconds,
        limit=limit,
        priority=priority,
    )
