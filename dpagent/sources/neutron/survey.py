"""What the server has for a host that other agents still run. It registers and schedules nothing."""

from collections.abc import Collection, Iterator, Set
from typing import NamedTuple

from dpagent.common.errors import Failure
from dpagent.common.names import DHCP_BINARY, L3_BINARY, OVS_BINARY
from dpagent.model.resources import DISTRIBUTED_OWNER, GATEWAY_OWNER, HA_OWNER, ROUTER_OWNER
from dpagent.sources.neutron import records, routers
from dpagent.sources.neutron.fetching import Fetch
from dpagent.sources.neutron.mirror import Mirror
from dpagent.sources.neutron.rpc import DHCP_TOPIC, L2_AGENT, L3_TOPIC, Rpc
from dpagent.sources.neutron.settings import NeutronSettings
from dpagent.sources.neutron.translate import Translation

_TOPICS = {DHCP_BINARY: DHCP_TOPIC, L3_BINARY: L3_TOPIC}
_SECONDS_TO_ANSWER = 2


class Survey(NamedTuple):
    translation: Translation
    # Plugged, bound here, and ACTIVE.
    active_ports: set[str]
    # By the binary of each of Neutron's own agents here.
    stock_extensions: dict[str, list[str]]
    # The host that the plugged ports are bound to, if the server has never heard of ours.
    other_name: str | None


def answering_agents(rpc: Rpc, host: str, binaries: Collection[str]) -> Iterator[str]:
    """The server counts an agent as alive for over a minute after its end, so each is asked itself."""
    for binary in sorted({agent.binary for agent in rpc.agents(host=[host])}):
        if binary in binaries and binary in _TOPICS and rpc.is_answered(_TOPICS[binary], _SECONDS_TO_ANSWER):
            yield binary


def survey(rpc: Rpc, settings: NeutronSettings, host: str, plugged: Set[str]) -> Survey:
    agents = rpc.agents(host=[host])
    bound, _ = rpc.bound_ports(host)
    mirror = Mirror(host)
    mirror.set_plugged(plugged)
    mirror.refetch_ports(port.id for port in bound)
    Fetch(mirror, rpc).complete()
    mirror.raise_refusals()

    def routers_with(*owners: str) -> set[str]:
        return {port.device_id for port in bound if port.device_owner in owners and settings.serves_routers}

    # Only routers whose ports are bound here already are fetched, since fetching one binds them.
    copies = (mirror.ports[name] for name in plugged & mirror.ports.keys() if settings.serves_routers)
    distributed = {port.device_id for port in copies if port.device_owner == DISTRIBUTED_OWNER}
    if hosted := sorted(distributed | routers_with(ROUTER_OWNER, GATEWAY_OWNER, HA_OWNER)):
        fetched, skipped = records.sift("router", routers.fetch_routers(rpc, host, hosted), routers.record_of)
        mirror.routers = {each.id: each for each in fetched}
        mirror.skipped |= skipped
    if mirror.skipped:
        raise Failure(min(mirror.skipped.values()))
    hosts = {
        name: port.active_host
        for name, port in mirror.ports.items()
        if name in plugged and port.status == records.ACTIVE
    }
    is_known = host in hosts.values() or any(agent.agent_type == L2_AGENT for agent in agents)
    configurations = {agent.binary: agent.configurations for agent in agents}
    return Survey(
        Translation(mirror, settings.extensions),
        {name for name, its_host in hosts.items() if its_host == host},
        {
            binary: list(each.get("extensions") or ())
            for binary, each in configurations.items()
            if binary in (OVS_BINARY, L3_BINARY) and "implementation" not in each
        },
        None if is_known else min(filter(None, hosts.values()), default=None),
    )
