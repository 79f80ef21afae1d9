"""A port's counters, as its guest sees them: what it has sent, and what it has received."""

import asyncio
from typing import Any

from dpagent.agent.agent import Agent
from dpagent.common.errors import Failure
from dpagent.model.share import Filtering, LocalPort
from dpagent.ovs import conntrack, messages
from dpagent.ovs.channel import Channel
from dpagent.ovs.flow import Flow, identity
from dpagent.ovs.pipeline import classify, drops, forwarding, layout

# `status` must answer while the switch is frozen.
_SECONDS = 3
_UNKNOWN = dict.fromkeys(("packets", "bytes", "drops", "connections"))


async def counters(agent: Agent, port_id: str) -> dict[str, Any]:
    local = agent.ports.committed.get(port_id)
    bridge = agent.dataplane.bridges.get(agent.settings.switch.integration_bridge)
    if not (local and bridge and bridge.channel) or agent.silent_daemon:
        return _UNKNOWN
    try:
        async with asyncio.timeout(_SECONDS):
            sent, received = await (_by_flows if local.attachment.is_shared else _by_interface)(
                bridge.channel, local
            )
            return {
                "packets": {"sent": sent.packets, "received": received.packets},
                "bytes": {"sent": sent.octets, "received": received.octets},
                "drops": sum(drops.of_port(local, await read_drops(bridge.channel)).values()),
                "connections": await _connections(agent, bridge.channel, local),
            }
    except (OSError, Failure):
        return _UNKNOWN


async def _by_interface(channel: Channel, local: LocalPort) -> tuple[messages.Count, messages.Count]:
    return messages.port_counts(await channel.exchange(messages.dump_port(local.ofport)))


async def _by_flows(channel: Channel, local: LocalPort) -> tuple[messages.Count, messages.Count]:
    """An interface's own counters would mix up the ports of a trunk."""
    admitting = [flow for flow in classify.admit(local) if flow.table is layout.CLASSIFY]
    outputs = layout.DELIVER, layout.FLOOD_ONE
    delivering = [flow for flow in forwarding.locate(local) if flow.table in outputs and flow.actions]
    return await _total(channel, admitting), await _total(channel, delivering)


async def _total(channel: Channel, flows: list[Flow]) -> messages.Count:
    wanted = {identity(flow.table.number, flow.priority, flow.match) for flow in flows}
    tables = {flow.table.number for flow in flows}
    replies = await channel.exchange(b"".join(map(messages.dump_table, tables)))
    found = [
        each.traffic for reply in replies for each in messages.dumped_flows(reply) if each.identity in wanted
    ]
    return messages.Count(sum(each.packets for each in found), sum(each.octets for each in found))


async def read_drops(channel: Channel) -> dict[bytes, int]:
    replies = await channel.exchange(messages.dump_table(layout.DROPS.number))
    return {flow.identity: flow.traffic.packets for reply in replies for flow in messages.dumped_flows(reply)}


async def _connections(agent: Agent, channel: Channel, local: LocalPort) -> int | None:
    """Only stateful groups keep track."""
    if local.filtering is not Filtering.STATEFUL:
        return None
    switch = agent.settings.switch
    return await asyncio.to_thread(
        conntrack.count, switch.rundir, channel.switch_pid, switch.datapath_type, local.zone
    )
