"""What is on this host and how it is joined."""

from collections.abc import Mapping
from typing import Any

from dpagent.agent.agent import Agent
from dpagent.model.resources import Port, is_derived
from dpagent.model.share import LocalSegment
from dpagent.privileged.dhcp import namespace_name


def answer(agent: Agent) -> dict[str, Any]:
    view, switch, snapshot = agent.view, agent.settings.switch, agent.snapshot()
    in_use, states = snapshot.segments, snapshot.routers
    segments: dict[str | None, dict[str, Any]] = {}
    namespaces = [
        {
            "name": namespace_name(name),
            "kind": "DHCP",
            "state": "active" if server.is_serving else "waiting",
            "ports": [server.desired.server.id],
        }
        for name, server in sorted(agent.namespaces.dhcp.servers.items())
        if server.desired
    ]
    namespaces += [
        {
            "name": router.ns_name,
            "kind": "SNAT" if router._is_snat_part else "router",
            "state": states[name].state,
            "ports": [port.id for port in router.ports],
        }
        for name in sorted(agent.namespaces.l3.with_namespace())
        for router in agent.namespaces.l3.local[name].parts
    ]
    holders = {port_id: each for each in namespaces for port_id in each.pop("ports")}
    for port_id in sorted(view.verdicts):
        port = view.store.ports.get(port_id)
        entry = _segment(agent, port, in_use)
        entry = segments.setdefault(entry["id"], entry)
        addresses = [str(address) for address in port.fixed_ips] if port else []
        if port_id in holders:
            entry["namespaces"].append({"name": holders[port_id]["name"], "addresses": addresses})
        elif not is_derived(port_id):
            entry["ports"].append(
                {
                    "id": port_id,
                    "name": snapshot.port_names.get(port_id),
                    "state": snapshot.verdict(port_id).state,
                    "addresses": addresses,
                }
            )
    bridges = [
        {"name": name, "detail": f"physnet {physnet}"}
        for physnet, name in agent.wiring.physnet_bridges().items()
    ]
    if switch.tunnel_types:
        peers = {peer for local in in_use.values() for peer in local.flood_peers}
        bridges.append(
            {
                "name": switch.tunnel_bridge,
                "detail": f"{switch.local_ip}, {len(peers)} peer{'s' * (len(peers) != 1)}",
            }
        )
    bridges += [
        {"name": name, "detail": f"extension {owner}"}
        for name, owner in agent.wiring.additions.bridges.items()
    ]
    return {
        "host": agent.settings.host,
        "integration_bridge": switch.integration_bridge,
        "extensions": list(agent.settings.extensions),
        "segments": [segments[name] for name in sorted(segments, key=lambda name: (name is None, name))],
        "namespaces": namespaces,
        "bridges": bridges,
        "distributed_routers": [
            {"id": name, **each} for name, each in sorted(snapshot.placements.items()) if each
        ],
    }


def _segment(agent: Agent, port: Port | None, in_use: Mapping[str, LocalSegment]) -> dict[str, Any]:
    empty: dict[str, Any] = {"ports": [], "namespaces": [], "bridge": None}
    if port is None:
        return empty | {"id": None, "detail": "not in the model"}
    switch, locality = agent.settings.switch, agent.view.locality
    candidates = agent.view.store.networks[port.network].segments_for(port)
    served = locality.first_served(candidates)
    segment = served or candidates[0]
    words = [
        segment.network_type,
        segment.segmentation_id,
        segment.physical_network and f"on {segment.physical_network}",
    ]
    bridge = (
        switch.tunnel_bridge
        if segment.is_overlay
        else switch.bridge_mappings.get(segment.physical_network or "")
    )
    detail = " ".join(map(str, filter(None, words))) + ("" if served else ", not served")
    return empty | {"id": segment.id, "detail": detail, "bridge": bridge if segment.id in in_use else None}
