"""All that the agent knows of one port."""

from typing import Any

from dpagent.agent.agent import Agent
from dpagent.agent.explain.naming import find_port
from dpagent.agent.snapshot import Snapshot
from dpagent.model.share import PortState, Verdict

_REMEDIES = {
    PortState.WAITING: "plug it: dpagent plug {id} with --netns NAME, --interface DEVICE or --libvirt",
    PortState.DOWN: "set admin_state_up to true",
    PortState.UNSERVED: (
        "mend [ovs] bridge_mappings or [agent] tunnel_types, or move the port to a host that reaches it"
    ),
    PortState.UNKNOWN: "add it to the model, or mend the interface's iface-id",
    PortState.ELSEWHERE: "ask on its own host, or bind it to {host}",
}


def answer(agent: Agent, snapshot: Snapshot, text: str) -> dict[str, Any]:
    view, settings = agent.view, agent.settings
    port_id = find_port(view, text)
    port, plug, local = (
        view.store.ports.get(port_id),
        snapshot.plugs.get(port_id),
        snapshot.wired.get(port_id),
    )
    verdict = snapshot.verdict(port_id)
    if port and port_id not in view.verdicts:
        verdict = Verdict(PortState.ELSEWHERE, f"it is bound to host {port.host or 'none'}")
    remedy = None if plug and verdict.state is PortState.WAITING else _REMEDIES.get(verdict.state)
    facts = {
        "id": port_id,
        "name": (port and port.name) or None,
        "state": verdict.state,
        "reason": verdict.reason,
        "remedy": remedy and remedy.format(id=port_id, host=settings.host),
        "interface": plug and plug.name,
        "ofport": plug and plug.ofport,
    }
    if port is None:
        return facts
    place = view.store.parents.get(port_id)
    subnets = filter(None, map(view.store.networks[port.network].subnet_of, port.fixed_ips))
    return facts | {
        "host": port.host,
        "instance": (not port.device_owner and port.device_id) or None,
        "network": port.network,
        **({"parent": place.port_id, "segmentation_id": place.segmentation_id} if place else {}),
        **({"sub_ports": [f"{name} (VLAN {tag})" for name, tag in port.sub_ports]} if port.sub_ports else {}),
        "segment": local.segment_id if local else port.segment,
        "local_vlan": local and local.local_vlan,
        "mac_address": port.mac_address,
        "fixed_ips": list(map(str, port.fixed_ips)),
        "floating_ips": [
            str(each.address)
            for router in view.store.routers.values()
            for each in router.floating_ips
            if each.port_id == port_id
        ],
        "port_security_enabled": port.port_security_enabled,
        "security_groups": port.security_groups,
        "allowed_address_pairs": [
            f"{pair.ip_address} {pair.mac_address}" for pair in port.allowed_address_pairs
        ],
        "dhcp_servers": [
            f"{address} on {host}" for subnet in subnets for host, address in subnet.dhcp_servers
        ],
    }
