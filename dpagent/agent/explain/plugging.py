"""What `dpagent plug` needs to know of a port. The agent only answers: the command makes the changes."""

import asyncio
import time
from collections.abc import Callable
from ipaddress import ip_network
from typing import Any

from dpagent.agent.agent import Agent
from dpagent.agent.explain import port as port_facts
from dpagent.agent.explain.naming import UnknownPort, find_port
from dpagent.agent.interface_ids import interface_uuid
from dpagent.common.errors import Failure
from dpagent.model.resources import Network, Port
from dpagent.model.share import PortState

_SECONDS_TO_WAIT = 60
_SECONDS_BETWEEN_LOOKS = 1
_SHORT_PAUSE = 0.02


async def describe(agent: Agent, text: str) -> dict[str, Any]:
    """The port as the model file has it by now. The id is None if no port goes by this text."""
    await _settle(agent, lambda is_converged: is_converged or agent.source.has_model)
    try:
        facts = port_facts.answer(agent, agent.snapshot(), text)
    except UnknownPort as error:
        refusal = agent.source.error and f"the newest model is refused:\n{agent.source.error}"
        return {"id": None, "reason": "\n".join(filter(None, [str(error), refusal]))}
    if port := agent.view.store.ports.get(facts["id"]):
        network = agent.view.store.networks[port.network]
        subnets = {address: network.subnet_of(address) for address in port.fixed_ips}
        facts |= {
            "device_owner": port.device_owner,
            "interface_uuid": interface_uuid(port.id),
            "mtu": network.mtu,
            "addresses": [f"{ip}/{subnet.cidr.prefixlen}" for ip, subnet in subnets.items() if subnet],
            "routes": _routes(port, network),
        }
    return facts


async def outcome(agent: Agent, text: str, interface: str) -> dict[str, Any]:
    """The port's state, once the agent has dealt with its being plugged through this interface."""
    port_id = find_port(agent.view, text)

    def is_settled(is_converged: bool) -> bool:
        plug = agent.view.plugs.get(port_id)
        if not plug or plug.name != interface:
            return False
        return is_converged or agent.snapshot().verdict(port_id).state is PortState.ACTIVE

    await _settle(agent, is_settled)
    return port_facts.answer(agent, agent.snapshot(), port_id)


async def _settle(agent: Agent, is_enough: Callable[[bool], bool]) -> None:
    """A busy host may never converge, and other ports' work must not hold this one up."""
    deadline = time.monotonic() + _SECONDS_TO_WAIT
    while time.monotonic() < deadline:
        if agent.silent_daemon:
            raise Failure(agent.silent_daemon)
        is_converged = await agent.catch_up(_SECONDS_BETWEEN_LOOKS)
        if agent.source.is_idle and is_enough(is_converged):
            return
        await asyncio.sleep(_SHORT_PAUSE)


def _routes(port: Port, network: Network) -> dict[str, str]:
    """Next hops by destination. The first address's subnet wins, and a host route wins over its gateway."""
    routes = {}
    for subnet in filter(None, map(network.subnet_of, reversed(port.fixed_ips))):
        if subnet.gateway_ip:
            routes[str(ip_network((subnet.gateway_ip, 0), strict=False))] = str(subnet.gateway_ip)
        routes |= {str(destination): str(nexthop) for destination, nexthop in subnet.host_routes}
    return routes
