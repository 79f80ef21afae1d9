"""Showing the pipeline's decisions to the agent, while somebody watches.

A tap is a flow just above one that decides. It lets the watchers' tables see the frame, and then looks the
frame up in its own table again, with a bit set that no tap of its kind matches. So the flow that decides is
the same with and without a tap. The watchers' tables only make copies, which their meters limit.
"""

import struct
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from dpagent.model import protocols
from dpagent.model.decisions import Check, Topic
from dpagent.model.resources import Direction
from dpagent.model.share import Attachment, Filtering
from dpagent.ovs.actions import clone, goto, load, move, whole
from dpagent.ovs.flow import Clone, Flow, Meter, Table, ToAgent
from dpagent.ovs.match import Bits, Register, canonical, match, tagged, value_in
from dpagent.ovs.pipeline import classify, firewall, spoofing
from dpagent.ovs.pipeline.headers import IP, OPENING, VALID, VLAN_TAGS
from dpagent.ovs.pipeline.layout import (
    ADVERTS,
    ALLOWED,
    CHECK,
    CLASSIFY,
    FILTERING,
    FROM_PORT,
    IS_INGRESS,
    MONITOR,
    OUTCOME,
    PORT,
    SENDER_MAC,
    SOURCE_ADDRESS,
    TAPS_ENTERED,
    TO_PORT,
    TO_WATCHERS,
    FirewallStage,
    Priority,
)

_UNDECIDED, _DROPPED, _OPENED = map(OUTCOME.holds, range(3))
_IN_DROP, *_BITS = (Register(TAPS_ENTERED.field, TAPS_ENTERED.offset + bit, 1) for bit in range(5))
_IN_OPENING, _IN_REOPENING = (dict(zip(Direction, pair, strict=True)) for pair in (_BITS[:2], _BITS[2:]))
_SHOW = goto(MONITOR) + goto(TO_WATCHERS) + load(_UNDECIDED)
_CHECKS = {
    CLASSIFY: Check.ADMISSION,
    SOURCE_ADDRESS: Check.SOURCE_ADDRESS,
    ADVERTS: Check.ADVERTS,
    SENDER_MAC: Check.SENDER_MAC,
    **{stage.gate: Check.GATE for stage in (FROM_PORT, TO_PORT)},
    **{stage.state: Check.STATE for stage in (FROM_PORT, TO_PORT)},
    **{stage.verdict: Check.RULES for stage in (FROM_PORT, TO_PORT)},
}
# Half way to the next band of priorities.
_JUST_ABOVE = Priority.CLASS // 2
# SYN without ACK. OpenFlow 1.4 has TCP's flags only as an experimenter's field, which `match` can't write.
_SYN = struct.pack("!HBBIHH", 0xFFFF, 42 << 1 | 1, 8, 0x4F4E4600, 0x02, 0x12)


class Rate(NamedTuple):
    pps: int
    burst: int


class Place(NamedTuple):
    """How the switch knows a port. One that is plugged and not wired has its ofport for a number."""

    number: int
    attachment: Attachment


def taps(has_firewall: bool) -> Iterator[Flow]:
    """The same for all watchers, so the switch holds them once."""
    fixed = [*classify.base(), *spoofing.base(has_firewall), *firewall.base(())]
    for table, priority, fields, actions in fixed:
        if not actions and (check := _CHECKS.get(table)):
            is_reply = check is Check.RULES and priority > Priority.MISS
            direction = Direction.INGRESS if table in TO_PORT else Direction.EGRESS
            show = _marks(_DROPPED, Check.CONNECTION if is_reply else check, direction) + _SHOW
            if table is CLASSIFY:
                show = clone([move(whole("in_port_nxm"), PORT), show])
            yield _tap(table, priority, fields, _IN_DROP, show)
    # Each port that can send a second tag has a flow that drops it.
    for tag in VLAN_TAGS:
        show = _marks(_DROPPED, Check.SECOND_TAG, Direction.EGRESS) + _SHOW
        yield _tap(SOURCE_ADDRESS, Priority.RESOURCE, match(**tag), _IN_DROP, show)
    for stage in (FROM_PORT, TO_PORT):
        yield from _openings(stage)
        yield _reopening(stage)


def _marks(outcome: Bits, check: Check, direction: Direction) -> bytes:
    return load(outcome) + load(CHECK.holds(check)) + load(IS_INGRESS.holds(direction is Direction.INGRESS))


def _tap(
    table: Table, priority: int, fields: bytes, bit: Register, before: bytes, after: bytes = b""
) -> Flow:
    # The bit is cleared again, since one frame may be on its way to several ports.
    again = [load(bit.holds(1)), goto(table), load(bit.holds(0))]
    return Flow(
        table, priority + _JUST_ABOVE, canonical(fields + match(bit.holds(0))), [before, *again, after]
    )


def _openings(stage: FirewallStage) -> Iterator[Flow]:
    bit, show = _IN_OPENING[stage.direction], _marks(_OPENED, Check.RULES, stage.direction) + _SHOW
    stateful, stateless = ((ALLOWED, FILTERING[each]) for each in (Filtering.STATEFUL, Filtering.STATELESS))
    for ip in IP.values():
        yield _tap(stage.verdict, Priority.OVERRIDE, match(*stateful, **OPENING, **ip), bit, show)
        yield _tap(stage.reopen, Priority.CLASS, match(ALLOWED, **VALID, **ip), bit, show)
        # Without conntrack, only TCP shows which packet is a connection's first.
        tcp = match(*stateless, **ip, ip_proto=protocols.TCP)
        yield _tap(stage.verdict, Priority.CLASS, match(*stateless, **ip), bit, show)
        yield _tap(stage.verdict, Priority.CLASS + 1, tcp, bit, b"")
        yield _tap(stage.verdict, Priority.CLASS + 2, tcp + _SYN, bit, show)


def _reopening(stage: FirewallStage) -> Flow:
    """A learnt flow drops here too, and can have no tap. So all counts as dropped that does not open."""
    marks = _marks(_DROPPED, Check.CONNECTION, stage.direction)
    return _tap(stage.reopen, Priority.OVERRIDE, match(), _IN_REOPENING[stage.direction], marks, _SHOW)


def to_watchers(tables: Sequence[Table]) -> Iterator[Flow]:
    if tables:
        yield Flow(TO_WATCHERS, Priority.MISS, match(), [goto(table) for table in tables])


def watch(table: Table, topic: Topic, place: Place, rate: Rate) -> list[Flow]:
    """Each topic has a meter of its own, so that no flood can drown out another port."""
    name = f"{table.name}: {'connections' if topic.is_allowed else 'drops'} of {topic.port_id}"
    copy, own = ToAgent(Meter(name, pps=rate.pps, burst=rate.burst)), PORT.holds(place.number)
    flows = [Flow(table, Priority.RESOURCE, match(own, _OPENED if topic.is_allowed else _DROPPED), [copy])]
    ofport, tag, _ = place.attachment
    if tag and not topic.is_allowed:
        # A frame that was not admitted has only the number of its interface, which is the parent's.
        refused = match(_DROPPED, CHECK.holds(Check.ADMISSION), in_port=ofport, vlan_vid=tagged(tag))
        flows.append(Flow(table, Priority.EXCEPTION, refused, [Clone((load(own), copy))]))
    return flows


def read_marks(fields: bytes) -> tuple[bool, Direction, Check]:
    """From a packet-in: whether the packet was allowed, which way it went, and what decided."""
    word = value_in(fields, OUTCOME.field)
    outcome, is_ingress, check = (
        word >> each.offset & (1 << each.width) - 1 for each in (OUTCOME, IS_INGRESS, CHECK)
    )
    return outcome == _OPENED.value, Direction.INGRESS if is_ingress else Direction.EGRESS, Check(check)
