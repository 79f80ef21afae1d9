"""The agent's end of the control socket."""

import asyncio
import contextlib
import json
import logging
import math
import os
import socket
from pathlib import Path
from typing import Any

from dpagent.agent import bounds
from dpagent.agent.agent import Agent
from dpagent.agent.control import socket_path
from dpagent.agent.status import report
from dpagent.common.errors import BadInput, Failure, explain
from dpagent.common.files import socket_address
from dpagent.model.format.document import MAX_BYTES
from dpagent.model.share import HaState

LOG = logging.getLogger(__name__)

_SECONDS_TO_ASK = 10


async def serve(agent: Agent, state_path: Path) -> asyncio.Server:
    async def converse(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(OSError):
            writer.write(await _reply(agent, reader, writer) + b"\n")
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


async def _reply(agent: Agent, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> bytes:
    try:
        match request := await _request(reader):
            case {"command": "monitor", "port": str() | None as port, "allowed": bool(allowed)}:
                from dpagent.agent.monitor import stream

                await stream.serve(agent, port, allowed, reader, writer)
                return b""
        return json.dumps(await answer(agent, request)).encode()
    except Failure as error:
        failure = error
    except Exception as error:
        LOG.exception("a command has failed")
        failure = Failure(f"the agent runs, but the command failed in it: {explain(error)}; see its log")
    return json.dumps({"refused": str(failure), "exit_status": failure.exit_status}).encode()


async def _request(reader: asyncio.StreamReader) -> object:
    try:
        return json.loads(await asyncio.wait_for(reader.readline(), _SECONDS_TO_ASK))
    except (OSError, ValueError, RecursionError) as error:
        raise BadInput(f"the request is not a line of JSON: {explain(error)}") from None


async def answer(agent: Agent, request: object) -> dict[str, Any]:
    """The commands that explain are imported by need."""
    match request:
        case {"command": "flows" | "trace" | "verify"} if agent.silent_daemon:
            raise Failure(agent.silent_daemon)
        case {"command": "status", **options}:
            return await _status(agent, options.get("wait"), options.get("port"))
        case {"command": "failover", "router": str() | None as router_id}:
            return await _fail_over(agent, router_id)
        case {"command": "plug" | "unplug", "port": str(port), **options}:
            from dpagent.agent.explain import plugging

            if "interface" in options:
                return await plugging.outcome(agent, port, str(options["interface"]))
            return await plugging.describe(agent, port)
        case {"command": "flows", **options}:
            from dpagent.agent.explain import flows

            return await flows.answer(agent, options.get("resource"))
        case {"command": "history", **options} if isinstance(resource := options.get("resource"), str | None):
            from dpagent.agent.history import selection

            agent.history.catch_up()
            return selection.report(await agent.history.writer.entries(), resource, agent.view)
        case {"command": "capture", "port": str(text)}:
            from dpagent.agent.explain import capture

            return capture.answer(agent, text)
        case {"command": "topology"}:
            from dpagent.agent.explain import topology

            return topology.answer(agent)
        case {"command": "verify", "repair": bool(repair)}:
            from dpagent.agent.explain import verify

            return await verify.answer(agent, repair)
        case {"command": "plan", "model": dict(model)}:
            from dpagent.agent.explain import plan

            return await plan.answer(agent, model)
        case {"command": "trace"} if isinstance(request, dict):
            from dpagent.agent.explain.trace import command

            return await command.answer(agent, request)
    raise BadInput("the agent knows no such request; restart it if dpagent has been upgraded")


async def _fail_over(agent: Agent, router_id: str | None) -> dict[str, Any]:
    """With no id, every router whose master this host is."""
    service = agent.namespaces.l3
    masters = [name for name, (state, _) in service.ha_states().items() if state is HaState.ACTIVE]

    async def outcome(name: str) -> dict[str, Any]:
        try:
            await service.fail_over(name)
        except Failure as error:
            return {"id": name, "handed_over": False, "reason": str(error)}
        return {"id": name, "handed_over": True, "reason": None}

    return {
        "routers": await asyncio.gather(*map(outcome, sorted(masters) if router_id is None else [router_id]))
    }


async def _status(agent: Agent, wait: object, port_id: object) -> dict[str, Any]:
    if wait is not None and not (isinstance(wait, int | float) and 0 <= wait < math.inf):
        raise BadInput("wait takes a number of seconds")
    in_time = wait is None or await agent.catch_up(min(wait, 10**8))
    snapshot = agent.inspect()
    status = report(snapshot) | ({} if in_time else {"converged": False})
    if port_id is not None:
        from dpagent.agent.explain import port, traffic

        facts = port.answer(agent, snapshot, str(port_id))
        status["ports"] = [facts | await traffic.counters(agent, facts["id"])]
    status["warnings"] = [*snapshot.warnings, *await bounds.warnings(agent)]
    return status
