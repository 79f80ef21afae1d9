"""The agent's end of the control socket."""

import asyncio
import contextlib
import json
import math
import os
import socket
from pathlib import Path
from typing import Any

from dpagent.agent.control import socket_path
from dpagent.agent.loop import Agent
from dpagent.agent.status import report
from dpagent.common.errors import BadInput, Failure, explain
from dpagent.common.files import socket_address
from dpagent.model.format.document import MAX_BYTES

_SECONDS_TO_ASK = 10


async def serve(agent: Agent, state_path: Path) -> asyncio.Server:
    async def converse(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(OSError):
            try:
                reply = await answer(agent, await _request(reader))
            except Failure as error:
                reply = {"refused": str(error), "exit_status": error.exit_status}
            writer.write(json.dumps(reply).encode() + b"\n")
            await writer.drain()

    path = socket_path(state_path)
    path.unlink(missing_ok=True)
    listener = socket.socket(socket.AF_UNIX)
    with socket_address(path) as address:
        listener.bind(address)
    # Nobody can connect before `listen`.
    os.chmod(path, 0o600)
    # `plan` sends a whole model, with its defaults filled in.
    return await asyncio.start_unix_server(converse, sock=listener, limit=2 * MAX_BYTES)


async def _request(reader: asyncio.StreamReader) -> object:
    try:
        return json.loads(await asyncio.wait_for(reader.readline(), _SECONDS_TO_ASK))
    except (ValueError, RecursionError) as error:
        raise BadInput(f"the request is not a line of JSON: {explain(error)}") from None


async def answer(agent: Agent, request: object) -> dict[str, Any]:
    """The commands that explain are imported by need."""
    match request:
        case {"command": "status", **options}:
            return await _status(agent, options.get("wait"), options.get("port"))
        case {"command": "flows"}:
            from dpagent.agent.explain import flows

            return await flows.answer(agent)
        case {"command": "topology"}:
            from dpagent.agent.explain import topology

            return topology.answer(agent)
        case {"command": "verify", "repair": bool(repair)}:
            from dpagent.agent.explain import verify

            return await verify.answer(agent, repair)
        case {"command": "plan", "model": dict(model)}:
            from dpagent.agent.explain import plan

            return await plan.answer(agent, model)
        case {
            "command": "trace",
            "from": str(sender),
            "to": str(to),
            "protocol": "tcp" | "udp" | "icmp" as protocol,
            "port": int(port),
        } if 0 <= port <= 0xFFFF:
            from dpagent.agent.explain import trace

            return await trace.answer(agent, sender, to, protocol, int(port))
    raise BadInput("the agent knows no such request; restart it if dpagent has been upgraded")


async def _status(agent: Agent, wait: object, port_id: object) -> dict[str, Any]:
    if wait is not None and not (isinstance(wait, int | float) and 0 <= wait < math.inf):
        raise BadInput("wait takes a number of seconds")
    in_time = wait is None or await agent.catch_up(min(wait, 10**8))
    status = report(agent) | ({} if in_time else {"converged": False})
    if port_id is not None:
        from dpagent.agent.explain import port

        status["ports"] = [port.answer(agent, str(port_id))]
    return status
