"""What this host serves and, for all that it does not, why."""

from typing import Any

from dpagent.agent.loop import Agent
from dpagent.model.resources import DHCP_OWNER, Network, Segment, is_derived
from dpagent.model.share import Key, Kind, LocalSegment


def report(agent: Agent) -> dict[str, Any]:
    view = agent.view
    converged = agent.is_converged
    if converged:
        agent.check_underlay()
    # A DHCP server's port is shown as part of its segment, and a derived one as part of its router.
    servers = {
        port.id
        for port in view.store.ports.values()
        if port.device_owner == DHCP_OWNER or is_derived(port.id)
    }
    return {
        "host": agent.settings.host,
        "converged": converged,
        "flow_mods_sent": agent.dataplane.flow_mods_sent,
        "source": {
            "kind": agent.source.kind,
            "connected": agent.source.is_connected,
            "error": agent.source.error,
            "age_seconds": agent.source.age_seconds,
        },
        "ports": [_port(agent, port_id) for port_id in sorted(view.verdicts.keys() - servers)],
        "segments": [
            _segment(agent, network, segment)
            for _, network in sorted(view.store.networks.items())
            for segment in network.segments
        ],
        "routers": [
            {"id": router_id, "state": state, "reason": reason}
            for router_id, (state, reason) in agent.l3.verdicts(agent.verdict).items()
        ],
        "extensions": agent.extension_status(),
        "warnings": list(agent.warnings()),
    }


def _port(agent: Agent, port_id: str) -> dict[str, Any]:
    state, reason = agent.verdict(port_id)
    plug = agent.inventory.plug(port_id)
    return {"id": port_id, "state": state, "reason": reason, "interface": plug and plug.name}


def _segment(agent: Agent, network: Network, segment: Segment) -> dict[str, Any]:
    unserved = agent.view.locality.uplink(segment).problem
    local = agent.view.values.get(Key(Kind.SEGMENT, segment.id))
    server = agent.dhcp.servers.get(segment.id)
    dhcp_trouble = None
    if server and server.wanted:
        dhcp_trouble = server.worker.error or agent.verdict(server.wanted.server.id).reason
        dhcp_trouble = dhcp_trouble or (None if server.is_serving else "dnsmasq is being started")
    remarks = [dhcp_trouble] if dhcp_trouble else server.problems if server else ()
    return {
        "id": segment.id,
        "network": network.id,
        "network_type": segment.network_type,
        "served": unserved is None,
        "dhcp": bool(server and server.wanted and not dhcp_trouble),
        "reason": unserved or (f"DHCP: {'; '.join(remarks)}" if remarks else None),
        "local_vlan": local.local_vlan if isinstance(local, LocalSegment) else None,
        "dhcp_reloads": server.dnsmasq.reloads if server else 0,
    }
