"""Who is at a bound that only packets reach. It is looked up for `status`, so an idle agent pays nothing."""

import asyncio
import contextlib
from collections.abc import Awaitable

from dpagent.agent.agent import Agent
from dpagent.common.errors import Failure
from dpagent.host.worker import off_loop
from dpagent.model.share import Audience, Filtering
from dpagent.ovs import conntrack, messages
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
    lookups = [] if agent.silent_daemon else [_full_zones(agent), _full_mac_tables(agent)]
    lookups += [] if helper_problem() else [_in_namespaces(agent)]
    return [text for found in await asyncio.gather(*map(_in_time, lookups)) for text in found]


async def _in_time(lookup: Awaitable[list[str]]) -> list[str]:
    # Whatever made it fail has a warning of its own.
    with contextlib.suppress(Failure, OSError):
        return await asyncio.wait_for(lookup, _SECONDS)
    return []


async def _full_zones(agent: Agent) -> list[str]:
    switch, limit = agent.settings.switch, agent.settings.max_connections_per_port
    bridge = agent.dataplane.bridges.get(switch.integration_bridge)
    ports = {
        each.zone: name
        for name, each in agent.ports.committed.items()
        if each.filtering is Filtering.STATEFUL
    }
    if not (ports and limit and bridge and bridge.channel):
        return []
    full = await asyncio.to_thread(
        conntrack.full_zones, switch.rundir, bridge.channel.switch_pid, switch.datapath_type
    )
    return [
        f"port {ports[zone]} has {limit:,} connections, the limit of max_connections_per_port"
        for zone in full
        if zone in ports
    ]


async def _full_mac_tables(agent: Agent) -> list[str]:
    bridge = agent.dataplane.bridges.get(agent.settings.switch.integration_bridge)
    ports = [each for each in agent.ports.committed.values() if each.audience is Audience.PROMISCUOUS]
    if not (ports and bridge and bridge.channel):
        return []
    requests = (messages.count_flows(classify.learning_cookie(each)) for each in ports)
    counts = messages.flow_counts(await bridge.channel.exchange(b"".join(requests)))
    return [
        f"port {local.port.id} has sent from {count:,} MACs, the limit, so no more are learnt"
        for local, count in zip(ports, counts, strict=False)
        if count >= learning.MACS_PER_PORT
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
