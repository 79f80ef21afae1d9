"""The agent's end of `dpagent trace`."""

from collections.abc import Mapping
from typing import Any

from dpagent.agent.agent import Agent
from dpagent.agent.explain import trace
from dpagent.common.errors import BadInput


async def answer(agent: Agent, request: Mapping[str, object]) -> dict[str, Any]:
    match request:
        case {
            "from": str(sender),
            "to": str(to),
            "protocol": "tcp" | "udp" | "icmp" as protocol,
            "port": int(port),
        } if 0 <= port <= 0xFFFF:
            return await trace.answer(agent, sender, to, protocol, int(port))
    raise BadInput("the agent knows no such request; restart it if dpagent has been upgraded")
