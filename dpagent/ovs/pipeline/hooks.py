"""Leading frames through the extensions' tables.

A hook is a flow at the head of a stage that takes a frame that has not passed it yet. After the hook's last
table, the frame enters that stage again. So a hook that nobody uses needs no flow.
"""

from collections.abc import Iterator, Mapping, Sequence
from enum import StrEnum
from typing import NamedTuple

from dpagent.ovs.actions import FORGET_ARRIVAL, clone, goto, load, whole
from dpagent.ovs.flow import Flow, Role, Table
from dpagent.ovs.match import Register, match
from dpagent.ovs.pipeline.layout import (
    CLASSIFY,
    DELIVER,
    FORWARD,
    FROM_PORT,
    HOOKS_PASSED,
    LEARN,
    NEXT_EXTENSION,
    NOT_FOUND,
    PHYSNET_SWITCHING,
    PORT,
    POSITION,
    SEGMENT,
    STAYS_ON_HOST,
    TO_PORT,
    TO_UPLINK,
    TUN_FORWARD,
    TUN_FROM_TUNNEL,
    Priority,
)

_LOCAL_PORT = 0xFFFF_FFFE


class Hook(StrEnum):
    """Where in the pipeline an extension's table sits."""

    FROM_PORT_BEFORE_FIREWALL = "from-port-before-firewall"
    FROM_PORT = "from-port"
    TO_PORT_BEFORE_FIREWALL = "to-port-before-firewall"
    TO_PORT = "to-port"
    TUNNEL_IN = "tunnel-in"
    TUNNEL_OUT = "tunnel-out"
    PHYSNET_IN = "physnet-in"
    PHYSNET_OUT = "physnet-out"
    OWN_PORT = "own-port"


STAGES = {
    Hook.FROM_PORT_BEFORE_FIREWALL: FROM_PORT.entry,
    Hook.FROM_PORT: LEARN,
    Hook.TO_PORT_BEFORE_FIREWALL: TO_PORT.entry,
    Hook.TO_PORT: DELIVER,
    Hook.TUNNEL_IN: TUN_FROM_TUNNEL,
    Hook.TUNNEL_OUT: TUN_FORWARD,
    Hook.PHYSNET_IN: PHYSNET_SWITCHING,
    Hook.PHYSNET_OUT: PHYSNET_SWITCHING,
}
_TO_PORT_HOOKS = Hook.TO_PORT_BEFORE_FIREWALL, Hook.TO_PORT
_PASSED = {
    hook: Register(HOOKS_PASSED.field, HOOKS_PASSED.offset + bit, 1) for bit, hook in enumerate(STAGES)
}
# A frame is on its way in or out of a physnet bridge, never both.
_PASSED[Hook.PHYSNET_OUT] = _PASSED[Hook.PHYSNET_IN]
_AFRESH_TO_PORT = b"".join(load(_PASSED[hook].holds(0)) for hook in _TO_PORT_HOOKS)

CONTINUE = goto(NEXT_EXTENSION)


def redirect(ofport: int) -> bytes:
    return clone([load(PORT.holds(ofport)), _AFRESH_TO_PORT, goto(TO_PORT.entry)])


_IN_PORT = whole("in_port_nxm")
REPLY = clone([FORGET_ARRIVAL, goto(TO_PORT.entry)])


def forward(local_vlan: int, *, stays_on_host: bool) -> bytes:
    marks = [SEGMENT.holds(local_vlan), NOT_FOUND, STAYS_ON_HOST.holds(stays_on_host)]
    return clone([*map(load, marks), _AFRESH_TO_PORT, goto(FORWARD)])


def resume(after: Table, ofport: int, local_vlan: int) -> bytes:
    """Go on as a frame from this port does that has just passed `after`, a table at FROM_PORT."""
    marks = [
        _IN_PORT.holds(ofport),
        PORT.holds(ofport),
        SEGMENT.holds(local_vlan),
        NOT_FOUND,
        STAYS_ON_HOST.holds(0),
        _PASSED[Hook.FROM_PORT].holds(1),
        POSITION.holds(after.number),
    ]
    return clone([*map(load, marks), _AFRESH_TO_PORT, CONTINUE])


def hairpin(sending: bytes) -> bytes:
    return clone([FORGET_ARRIVAL, sending])


class OwnEntry(NamedTuple):
    """An extension's tables for the frames from its own ports. No ports means the whole bridge."""

    ofports: Sequence[int] | None
    tables: Sequence[Table]


def chains(
    role: Role,
    hooked: Mapping[Hook, Sequence[Table]],
    own: Sequence[OwnEntry],
    every_table: Sequence[Table],
    patch_ofport: int | None,
) -> Iterator[Flow]:
    """`patch_ofport` leads from a physnet bridge to the integration bridge."""
    for table in every_table:
        yield Flow(table, Priority.MISS, match(), [CONTINUE])
    if every_table:
        yield Flow(NEXT_EXTENSION, Priority.MISS, match(), [])
    if every_table and role is Role.INTEGRATION:
        yield Flow(TO_UPLINK, Priority.HOOK, match(STAYS_ON_HOST.holds(1)), [])
    for hook, tables in hooked.items():
        yield from _links(tables, [goto(STAGES[hook])])
    for hook, stage in STAGES.items():
        if stage.bridge is role and (hook in hooked or (hook is Hook.PHYSNET_OUT and hooked)):
            yield from _entrance(hook, hooked.get(hook), patch_ofport)
    for ofports, tables in own:
        yield from _links(tables, [])
        senders = [match()] if ofports is None else [match(in_port=ofport) for ofport in ofports]
        for sender in senders:
            yield Flow(CLASSIFY, Priority.HOOK_OVERRIDE, sender, _enter(tables[0]) if tables else [])


def _enter(table: Table) -> list[bytes]:
    return [load(POSITION.holds(table.number)), goto(table)]


def _links(tables: Sequence[Table], then: list[bytes]) -> Iterator[Flow]:
    for index, table in enumerate(tables, 1):
        onward = _enter(tables[index]) if index < len(tables) else then
        yield Flow(NEXT_EXTENSION, Priority.RESOURCE, match(POSITION.holds(table.number)), onward)


def _entrance(hook: Hook, tables: Sequence[Table] | None, patch_ofport: int | None) -> Iterator[Flow]:
    stage, is_new = STAGES[hook], _PASSED[hook].holds(0)
    passing = load(_PASSED[hook].holds(1))
    actions = [passing, *(_enter(tables[0]) if tables else [goto(stage)])]

    if hook is Hook.PHYSNET_OUT:
        if patch_ofport:
            yield Flow(stage, Priority.HOOK_EXCEPTION, match(is_new, in_port=patch_ofport), actions)
        return
    # One frame may be on its way to several ports, and what is done for one must not reach the next.
    yield Flow(stage, Priority.HOOK, match(is_new), [clone(actions)] if hook in _TO_PORT_HOOKS else actions)
    if hook is Hook.PHYSNET_IN:
        yield Flow(stage, Priority.HOOK_EXCEPTION, match(is_new, in_port=_LOCAL_PORT), [passing, goto(stage)])
