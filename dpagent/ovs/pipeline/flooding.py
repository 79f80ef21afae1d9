"""Floods as chains of flows with plain outputs, which stay far below OVS's limit on resubmits."""

from collections.abc import Iterator, Sequence

from dpagent.ovs.actions import goto, load
from dpagent.ovs.flow import Action, Flow, Group, Table
from dpagent.ovs.match import Bits, match
from dpagent.ovs.pipeline.layout import FLOOD_CHUNK, Priority

_OUTPUTS_PER_FLOW = 256
# The kernel's datapath queues at most ten recirculations for one packet.
MOST_PEERS = 10 * _OUTPUTS_PER_FLOW


def start_flood(table: Table) -> bytes:
    return load(FLOOD_CHUNK.holds(0)) + goto(table)


def flood_chain(table: Table, scope: Sequence[Bits], outputs: Sequence[bytes]) -> Iterator[Flow]:
    for chunk, start in enumerate(range(0, len(outputs), _OUTPUTS_PER_FLOW)):
        actions = list(outputs[start : start + _OUTPUTS_PER_FLOW])
        if start + _OUTPUTS_PER_FLOW < len(outputs):
            actions += [load(FLOOD_CHUNK.holds(chunk + 1)), goto(table)]
        yield Flow(table, Priority.RESOURCE, match(*scope, FLOOD_CHUNK.holds(chunk)), actions)


def flood_apart(table: Table, scope: Bits, restore: bytes, outputs: Sequence[bytes]) -> Iterator[Flow]:
    """For tunnels: one datapath flow holds 64 kB of actions, which is only 780 outer headers.

    So every chunk but the first gets a datapath flow of its own. A group that selects by hash is the one
    way to recirculate any kind of frame. `restore` sets again what a recirculation forgets.
    """
    chunks = [
        b"".join(outputs[start : start + _OUTPUTS_PER_FLOW])
        for start in range(0, len(outputs), _OUTPUTS_PER_FLOW)
    ]
    recirculate = Group(((goto(table),),), selects_one=True)
    # A recirculation ends the actions that follow it, except those outside its bucket.
    buckets = tuple((load(FLOOD_CHUNK.holds(number)), recirculate) for number in range(1, len(chunks)))
    others = [Group(buckets)] if buckets else []
    for number, chunk in enumerate(chunks):
        actions: list[Action] = [restore, chunk] if number else [*others, chunk]
        yield Flow(table, Priority.RESOURCE, match(scope, FLOOD_CHUNK.holds(number)), actions)
