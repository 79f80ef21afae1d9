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


def cookie_of(scope: object) -> int:
    return cookie(Owner.LEARNT, repr(scope).encode())


def learn_sender(
    table: Table, place: Iterable[Bits | tuple[Register, Register]], scope: object, limit: int
) -> bytes:
    """Make `table` load `place` for frames to the sender. It is forgotten when `scope` changes."""
    loads = [(each.value, each.register) if isinstance(each, Bits) else each for each in place]
    return learn(
        table,
        [(SEGMENT, SEGMENT), (ETH_SRC, ETH_DST)],
        loads,
        cookie=cookie_of(scope),
        seconds=SECONDS_REMEMBERED,
        limit=limit,
    )
