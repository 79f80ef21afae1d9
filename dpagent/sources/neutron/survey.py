"""What the server has for a host that other agents still run. It registers and schedules nothing."""

from collections.abc import Collection, Iterator, Set
from typing import NamedTuple

from dpagent.common.names import DHCP_BINARY, L3_BINARY, OVS_BINARY
from dpagent.model.resources import GATEWAY_OWNER, ROUTER_OWNER
from dpagent.sources.neutron import records, routers
from dpagent.sources.neutron.mirror import Mirror
from dpagent.sources.neutron.rpc import DHCP_TOPIC, L2_AGENT, L3_TOPIC, Rpc
from dpagent.sources.neutron.settings import NeutronSettings
from dpagent.sources.neutron.translate import Translation

_TOPICS = {DHCP_BINARY: DHCP_TOPIC, L3_BINARY: L3_TOPIC}
_HA_OWNER = "network:router_ha_interface"
_SECONDS_TO_ANSWER = 2


class Survey(NamedTuple):
    translation: Translation
    # Plugged, bound here, and ACTIVE.
    active_ports: set[str]
    ha_routers: list[str]
    # By the binary of each of Neutron's own agents here.
    stock_extensions: dict[str, list[str]]
    # The host that the plugged ports are bound to, if the server has never heard of ours.
    other_name: str | None


def answering_agents(rpc: Rpc, host: str, binaries: Collection[str]) -> Iterator[str]:
    """The server counts an agent as alive for over a minute after its end, so each is asked itself."""
    for binary in sorted({agent["binary"] for agent in rpc.pull("Agent", host=[host])}):
        if binary in binaries and binary in _TOPICS and rpc.is_answered(_TOPICS[binary], _SECONDS_TO_ANSWER):
            yield binary


def survey(rpc: Rpc, settings: NeutronSettings, host: str, plugged: Set[str]) -> Survey:
    agents = rpc.pull("Agent", host=[host])
    bound = rpc.plugin("get_ports", "1.0", filters={"binding:host_id": [host]})
    mirror = Mirror(host)
    mirror.set_plugged(plugged)
    mirror.suspect_ports(port["id"] for port in bound)
    mirror.complete(rpc)

    def routers_with(*owners: str) -> set[str]:
        return {
            port["device_id"] for port in bound if port["device_owner"] in owners and settings.serves_routers
        }

    # Only routers whose ports are bound here already are fetched, since fetching one binds them.
    ha_routers = routers_with(_HA_OWNER)
    if legacy := sorted(routers_with(ROUTER_OWNER, GATEWAY_OWNER) - ha_routers):
        fetched = routers.fetch_routers(rpc, host, legacy)
        mirror.routers = {name: routers.record_of(fields) for name, fields in fetched.items()}
    hosts = {
        name: records.active_host(port)
        for name, port in mirror.ports.items()
        if name in plugged and port["status"] == records.ACTIVE
    }
    is_known = host in hosts.values() or any(agent["agent_type"] == L2_AGENT for agent in agents)
    configurations = {agent["binary"]: records.embedded_json(agent.get("configurations")) for agent in agents}
    return Survey(
        Translation(mirror, extensions=settings.extensions),
        {name for name, its_host in hosts.items() if its_host == host},
        sorted(ha_routers),
        {
            binary: list(each.get("extensions") or ())
            for binary, each in configurations.items()
            if binary in (OVS_BINARY, L3_BINARY) and "implementation" not in each
        },
        None if is_known else min(filter(None, hosts.values()), default=None),
    )
