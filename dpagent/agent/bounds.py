"""Who is at a bound that only packets reach. It is looked up for `status`, so an idle agent pays nothing."""

import asyncio
import contextlib
from collections.abc import Awaitable, Mapping

from dpagent.agent.agent import Agent
from dpagent.common.errors import Failure
from dpagent.host.worker import off_loop
from dpagent.model.share import Audience, Filtering
from dpagent.ovs import conntrack, messages
from dpagent.ovs.channel import Channel
from dpagent.ovs.pipeline import classify, learning
from dpagent.privileged import guards, inspection
from dpagent.privileged.context import helper_problem

# `status` must answer while the switch or the helper is frozen.
_SECONDS = 2
_WORDS = {
    guards.TOO_FAST: (
        f"{{who}} asks more often than the limit of {guards.DHCP_PER_SECOND} DHCP or "
        f"{guards.DNS_PER_SECOND:,} DNS requests a second, and the rest are dropped"
    ),
    guards.FORGING: "{who} sends DHCP messages in another client's name, which are dropped",
    guards.CROWDED: (
        "it has used up its share of the host's neighbour table, and reaches no new neighbour; "
        "if that is honest traffic, raise max_neighbours_per_namespace and the sysctls gc_thresh3"
    ),
    inspection.CONNECTIONS: "it has {who} connections, the limit of the sysctl nf_conntrack_max",
}


async def warnings(agent: Agent) -> list[str]:
    switch, lookups = agent.settings.switch, []
    if not agent.silent_daemon:
        lookups += [_full_zones(agent), _ports_with_all_macs(agent)]
        lookups += [
            _segments_with_all_macs(agent, each) for each in (switch.integration_bridge, switch.tunnel_bridge)
        ]
    lookups += [] if helper_problem() else [_in_namespaces(agent)]
    return [text for found in await asyncio.gather(*map(_in_time, lookups)) for text in found]


async def _in_time(lookup: Awaitable[list[str]]) -> list[str]:
    # Whatever made it fail has a warning of its own.
    with contextlib.suppress(Failure, OSError):
        return await asyncio.wait_for(lookup, _SECONDS)
    return []


def _channel(agent: Agent, bridge_name: str) -> Channel | None:
    bridge = agent.dataplane.bridges.get(bridge_name)
    return bridge.channel if bridge else None


async def _full_zones(agent: Agent) -> list[str]:
    switch, limit = agent.settings.switch, agent.settings.max_connections_per_port
    ports = {
        each.zone: name
        for name, each in agent.ports.committed.items()
        if each.filtering is Filtering.STATEFUL
    }
    if not (ports and limit and (channel := _channel(agent, switch.integration_bridge))):
        return []
    limits = await asyncio.to_thread(
        conntrack.read_limits, switch.rundir, channel.switch_pid, switch.datapath_type
    )
    return [
        f"port {ports[zone]} has {limit:,} connections, the limit of max_connections_per_port"
        for zone, each in limits.items()
        if each.is_reached and zone in ports
    ]


async def _at_limit(channel: Channel | None, cookies: Mapping[str, int], limit: int) -> list[str]:
    """The names whose cookies are on that many flows."""
    if not (channel and cookies):
        return []
    replies = await channel.exchange(b"".join(map(messages.count_flows, cookies.values())))
    return [
        name for name, count in zip(cookies, messages.flow_counts(replies), strict=False) if count >= limit
    ]


async def _ports_with_all_macs(agent: Agent) -> list[str]:
    ports = agent.ports.committed.items()
    cookies = {
        name: classify.learning_cookie(each) for name, each in ports if each.audience is Audience.PROMISCUOUS
    }
    channel, limit = _channel(agent, agent.settings.switch.integration_bridge), learning.MACS_PER_PORT
    return [
        f"port {name} has sent from {limit:,} MACs, the limit, so no more are learnt"
        for name in await _at_limit(channel, cookies, limit)
    ]


async def _segments_with_all_macs(agent: Agent, bridge_name: str) -> list[str]:
    cookies = {
        name: learning.uplink_cookie(each.local_vlan) for name, each in agent.view.local_segments.items()
    }
    limit = learning.MACS_PER_UPLINK
    return [
        f"segment {name}: {bridge_name} has learnt {limit:,} MACs from beyond this host, the limit, "
        "and floods frames for others"
        for name in await _at_limit(_channel(agent, bridge_name), cookies, limit)
    ]


async def _in_namespaces(agent: Agent) -> list[str]:
    hosted = [each for each in agent.namespaces.hosted() if each.namespace.spec]
    found = await off_loop(inspection.offenders, [each.namespace.name for each in hosted]) if hosted else []
    ports = agent.view.store.ports.values() if any(found) else ()
    names = {mac: f"port {port.id}" for port in ports for mac in port.macs}
    return [
        f"{resource.name}: {_WORDS[bound].format(who=names.get(detail, detail))}"
        for resource, offences in zip(hosted, found, strict=True)
        for bound, detail in offences
    ]
