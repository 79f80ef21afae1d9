"""The conversation with one watcher, which lasts until it hangs up."""

import asyncio
import contextlib

from dpagent.agent.agent import Agent
from dpagent.agent.explain.naming import find_port, label
from dpagent.agent.loop import Phase
from dpagent.agent.monitor.component import Monitor
from dpagent.agent.monitor.watcher import Watcher
from dpagent.common.errors import Failure


async def serve(
    agent: Agent,
    port: str | None,
    shows_allowed: bool,
    reader: asyncio.StreamReader,
    writer: asyncio.StreamWriter,
) -> None:
    monitor = _monitor_of(agent)
    watcher = Watcher(None if port is None else _port_here(agent, port), shows_allowed, writer)
    monitor.add(watcher)
    # It sends nothing more, so the read ends when its socket closes, however the process has ended.
    jobs = asyncio.create_task(watcher.keep_informed()), asyncio.create_task(reader.read(1))
    try:
        ended, _ = await asyncio.wait(jobs, return_when=asyncio.FIRST_COMPLETED)
        for job in ended:
            with contextlib.suppress(OSError):
                job.result()
        # Closing would wait for it to read the rest.
        writer.transport.abort()
    finally:
        monitor.remove(watcher)
        for job in jobs:
            job.cancel()


def _monitor_of(agent: Agent) -> Monitor:
    loop = agent.loop
    if obstacle := agent.silent_daemon or agent.dataplane.obstacle:
        raise Failure(obstacle)
    if loop.phase < Phase.COMMITTED:
        raise Failure(f"there is nothing to watch yet: {loop.obstacle}")
    monitor = next((each for each in loop.components if isinstance(each, Monitor)), None)
    if not monitor:
        monitor = Monitor(loop, agent.view, agent.dataplane.bridges[agent.settings.switch.integration_bridge])
        loop.components = [*loop.components, monitor]
    return monitor


def _port_here(agent: Agent, text: str) -> str:
    view = agent.view
    port_id = find_port(view, text)
    if port_id not in view.verdicts:
        host = view.store.ports[port_id].host
        where = f"run this on host {host}" if host and host != view.locality.host else "it is not plugged"
        raise Failure(f"port {label(view, port_id)} is not on this host; {where}")
    return port_id
