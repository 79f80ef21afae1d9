"""What this host serves and, for all that it does not, why."""

from typing import Any

from dpagent.agent.snapshot import Snapshot
from dpagent.model.resources import Network, Segment


def report(snapshot: Snapshot) -> dict[str, Any]:
    source = snapshot.source
    return {
        "host": snapshot.locality.host,
        "converged": snapshot.is_converged,
        "flow_mods_sent": snapshot.flow_mods_sent,
        "source": {
            "kind": source.kind,
            "connected": source.is_connected,
            "error": source.error,
            "age_seconds": source.age_seconds,
            "lag_seconds": source.lag_seconds,
            "digest": source.digest,
        },
        # A DHCP server's port is shown as part of its segment, and a derived one as part of its router.
        "ports": [_port(snapshot, port_id) for port_id in sorted(snapshot.ports.keys() - snapshot.own_ports)],
        "segments": [
            _segment(snapshot, network, segment)
            for _, network in sorted(snapshot.networks.items())
            for segment in network.segments
        ],
        "routers": [
            {"id": name, "state": state, "reason": reason, **snapshot.placements[name]}
            | ({"ha_state": snapshot.ha[name].state} if name in snapshot.ha else {})
            | ({"lease": snapshot.gateway_leases[name]} if name in snapshot.gateway_leases else {})
            for name, (state, reason) in snapshot.routers.items()
        ],
        "extensions": snapshot.extensions,
        "health": [row._asdict() for row in snapshot.health],
        "warnings": snapshot.warnings,
    }


def _port(snapshot: Snapshot, port_id: str) -> dict[str, Any]:
    (state, reason), plug = snapshot.ports[port_id], snapshot.plugs.get(port_id)
    return {
        "id": port_id,
        "name": snapshot.port_names.get(port_id),
        "state": state,
        "reason": reason,
        "interface": plug and plug.name,
    }


def _segment(snapshot: Snapshot, network: Network, segment: Segment) -> dict[str, Any]:
    unserved = snapshot.locality.uplink(segment).problem
    local, dhcp = snapshot.segments.get(segment.id), snapshot.dhcp.get(segment.id)
    remark = dhcp and (dhcp.trouble or "; ".join(dhcp.problems))
    return {
        "id": segment.id,
        "network": network.id,
        "network_type": segment.network_type,
        "served": unserved is None,
        "dhcp": bool(dhcp and not dhcp.trouble),
        "reason": unserved or (f"DHCP: {remark}" if remark else None),
        "local_vlan": local and local.local_vlan,
        "dhcp_reloads": dhcp.reloads if dhcp else 0,
        "pools": dhcp.pools if dhcp else [],
        "leases": dhcp.leases if dhcp else [],
    }
