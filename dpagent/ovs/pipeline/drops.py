"""Counting dropped frames by port. An agent that serves metrics counts each cause apart."""

from collections.abc import Iterable, Iterator, Mapping

from dpagent.model.share import LocalPort
from dpagent.ovs.actions import goto, load, move, whole
from dpagent.ovs.flow import Flow, Table, identity
from dpagent.ovs.match import match
from dpagent.ovs.pipeline.layout import (
    ADVERTS,
    CLASSIFY,
    DROP_CAUSE,
    DROPS,
    FROM_PORT,
    PORT,
    SENDER_MAC,
    SOURCE_ADDRESS,
    TO_PORT,
    Priority,
)

CAUSES: dict[str, tuple[Table, ...]] = {
    "port_security": (CLASSIFY, SOURCE_ADDRESS, ADVERTS, SENDER_MAC),
    "egress_rules": (FROM_PORT.gate, FROM_PORT.verdict, FROM_PORT.reopen),
    "ingress_rules": (TO_PORT.gate, TO_PORT.verdict, TO_PORT.reopen),
    "invalid_state": (FROM_PORT.state, TO_PORT.state),
}
_ANY_CAUSE = "any"
_NUMBERS = {table: number for number, tables in enumerate(CAUSES.values()) for table in tables}


def counting(flows: Iterable[Flow]) -> Iterator[Flow]:
    """The same flows, with those that drop leading to the counters."""
    for flow in flows:
        if flow.actions or flow.table not in _NUMBERS:
            yield flow
        else:
            sender = [move(whole("in_port_nxm"), PORT)] if flow.table is CLASSIFY else []
            yield flow._replace(actions=[*sender, load(DROP_CAUSE.holds(_NUMBERS[flow.table])), goto(DROPS)])


def counters(local: LocalPort, *, by_cause: bool) -> Iterator[Flow]:
    for cause in CAUSES if by_cause else [_ANY_CAUSE]:
        yield _counter(local, cause)


def _counter(local: LocalPort, cause: str) -> Flow:
    narrowed = [DROP_CAUSE.holds(list(CAUSES).index(cause))] if cause in CAUSES else []
    return Flow(DROPS, Priority.RESOURCE, match(PORT.holds(local.number), *narrowed), [])


def of_port(local: LocalPort, counts: Mapping[bytes, int]) -> dict[str, int]:
    """From the packets of each flow in the table: a port's drops, by cause."""
    flows = {cause: _counter(local, cause) for cause in (*CAUSES, _ANY_CAUSE)}
    names = {cause: identity(DROPS.number, flow.priority, flow.match) for cause, flow in flows.items()}
    return {cause: counts[name] for cause, name in names.items() if name in counts}
