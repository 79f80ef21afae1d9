"""Where a port's frames can be seen."""

from typing import Any

from dpagent.agent.agent import Agent
from dpagent.agent.explain.naming import find_port, label
from dpagent.common.errors import Failure


def answer(agent: Agent, text: str) -> dict[str, Any]:
    view = agent.view
    port_id = find_port(view, text)
    port, plug, who = view.store.ports.get(port_id), view.plug_of(port_id), f"port {label(view, port_id)}"
    if not plug:
        if port and port.host not in ("", view.locality.host):
            raise Failure(f"{who} is on host {port.host}; run the command there")
        raise Failure(f"{who} has no interface on this host; see 'dpagent status {port_id}'")
    place = view.store.parents.get(port_id)
    return {
        "id": port_id,
        "interface": plug.name,
        "vlan": place and place.segmentation_id,
        "is_parent": bool(port and port.sub_ports),
    }
