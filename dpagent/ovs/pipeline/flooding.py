"""Floods as chains of flows with plain outputs, which stay far below OVS's limit on resubmits."""

from collections.abc import Iterator, Sequence

from dpagent.ovs.actions import goto, load
from dpagent.ovs.flow import Flow, Table
from dpagent.ovs.match import Bits, match
from dpagent.ovs.pipeline.layout import FLOOD_CHUNK, Priority

_OUTPUTS_PER_FLOW = 256


def start_flood(table: Table) -> bytes:
    return load(FLOOD_CHUNK.holds(0)) + goto(table)


def flood_chain(table: Table, scope: Sequence[Bits], outputs: Sequence[bytes]) -> Iterator[Flow]:
    for chunk, start in enumerate(range(0, len(outputs), _OUTPUTS_PER_FLOW)):
        actions = list(outputs[start : start + _OUTPUTS_PER_FLOW])
        if start + _OUTPUTS_PER_FLOW < len(outputs):
            actions += [load(FLOOD_CHUNK.holds(chunk + 1)), goto(table)]
        yield Flow(table, Priority.RESOURCE, match(*scope, FLOOD_CHUNK.holds(chunk)), actions)
