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
from dpagent.common.files import socket_address

_SECONDS_TO_ASK = 10


async def serve(agent: Agent, state_path: Path) -> asyncio.Server:
    async def converse(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(OSError):
            try:
                reply = await _answer(
                    agent, json.loads(await asyncio.wait_for(reader.readline(), _SECONDS_TO_ASK))
                )
            except (ValueError, RecursionError) as error:
                reply = {"refused": str(error)}
            writer.write(json.dumps(reply).encode() + b"\n")
            await writer.drain()

    path = socket_path(state_path)
    path.unlink(missing_ok=True)
    listener = socket.socket(socket.AF_UNIX)
    with socket_address(path) as address:
        listener.bind(address)
    # Nobody can connect before `listen`.
    os.chmod(path, 0o600)
    return await asyncio.start_unix_server(converse, sock=listener)


async def _answer(agent: Agent, request: object) -> dict[str, Any]:
    if not isinstance(request, dict) or request.get("command") != "status":
        raise ValueError("the only command is status")
    wait = request.get("wait")
    if wait is None:
        return report(agent)
    if not isinstance(wait, int | float) or not 0 <= wait < math.inf:
        raise ValueError("wait takes a number of seconds")
    in_time = await agent.catch_up(wait)
    return report(agent) | ({} if in_time else {"converged": False})
