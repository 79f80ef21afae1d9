"""Starting and stopping the process. The dataplane runs on without it."""

import asyncio
import gc
import logging
import os
import resource
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NoReturn

from dpagent.agent import log, state
from dpagent.agent.config.files import Configuration
from dpagent.agent.config.settings import Settings, read_settings
from dpagent.agent.findings import refuse
from dpagent.agent.takeover import other_agents
from dpagent.common.errors import Failure, explain
from dpagent.privileged import context

LOG = logging.getLogger(__name__)

_SECONDS_TO_REMOVE_ROUTERS = 60
_WORKER_THREADS = 32


def run(config: Configuration, *, takeover: bool, is_patched: bool) -> NoReturn:
    settings = read_settings(config, takeover=takeover)
    log.set_up(debug=config.raw("DEFAULT", "debug"))
    notify_socket = os.environ.pop("NOTIFY_SOCKET", None)
    lock = _claim_host(settings)
    # These often go to the whole process group. The helper must end only when we do.
    for number in (signal.SIGHUP, signal.SIGINT):
        signal.signal(number, signal.SIG_IGN)
    context.start_helper(
        config.raw("agent", "root_helper"), config.arguments, may_fork=not is_patched, takeover=takeover
    )
    if settings.log_file:
        # After the fork: the helper must not open a path that the agent's user controls.
        log.copy_to(settings.log_file)
    # Each DHCP server costs a descriptor.
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    # A thread that parses a large model must not keep the loop waiting.
    sys.setswitchinterval(0.001)
    status = asyncio.new_event_loop().run_until_complete(_serve(config, settings, lock, notify_socket))
    logging.shutdown()
    # Threads may be waiting for a switch that is gone, and none holds anything that a start can't redo.
    os._exit(status)


def _claim_host(settings: Settings) -> other_agents.SwitchLock:
    refuse(other_agents.stock_processes(settings))
    lock = other_agents.SwitchLock(settings.switch.rundir)
    lock.take()
    state.lock(settings.state_path)
    return lock


async def _serve(
    config: Configuration, settings: Settings, lock: other_agents.SwitchLock, notify_socket: str | None
) -> int:
    # Imported after the fork. The helper would keep its own copy of each page of this that the agent touches.
    from dpagent.agent import control_server
    from dpagent.agent.agent import Agent
    from dpagent.agent.systemd import Notifier
    from dpagent.agent.takeover import obstacles
    from dpagent.agent.takeover.guard import Guard

    guard = Guard(settings, lock, list(obstacles.in_the_files(config, settings)) if settings.takeover else [])
    extensions = []
    if settings.extensions:
        from dpagent.agent.config.extensions import load_extensions

        extensions = load_extensions(config, settings)
    # No collection need go through the modules again, and a large model has many objects too.
    gc.freeze()
    gc.set_threshold(5000, 10, 10)
    gc.enable()
    loop = asyncio.get_running_loop()
    loop.set_default_executor(ThreadPoolExecutor(_WORKER_THREADS))
    stopping, helper_died = asyncio.Event(), asyncio.Event()
    context.when_helper_dies(lambda: loop.call_soon_threadsafe(helper_died.set))
    try:
        agent = Agent(settings, extensions, guard)
        control = await control_server.serve(agent, settings.state_path)
    except OSError as error:
        raise Failure(f"can't start: {explain(error)}") from None
    if settings.metrics:
        from dpagent.agent.metrics import Metrics

        await Metrics(agent).serve(*settings.metrics)
    notifier = Notifier(notify_socket, agent.loop, agent.snapshot) if notify_socket else None

    def reload() -> None:
        agent.source.reload()
        if notifier:
            notifier.reloading()

    loop.add_signal_handler(signal.SIGHUP, reload)
    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, stopping.set)
    LOG.info("host %s: started", settings.host)

    work = asyncio.gather(agent.loop.run(), *([notifier.run()] if notifier else []))
    jobs: list[asyncio.Future[Any]] = [
        work,
        *(loop.create_task(each.wait()) for each in (stopping, helper_died)),
    ]
    ended, _ = await asyncio.wait(jobs, return_when=asyncio.FIRST_COMPLETED)
    control.close()
    if stopping.is_set():
        if settings.removes_routers_at_stop:
            agent.namespaces.drop_routers()
            await agent.catch_up(_SECONDS_TO_REMOVE_ROUTERS)
        await agent.loop.stop()
        LOG.info("host %s: stopped; the dataplane keeps running", settings.host)
        return 0
    cause = ended.pop().exception()
    if isinstance(cause, Failure):
        LOG.critical("%s", cause)
        return cause.exit_status
    LOG.critical("the agent has failed" if cause else "the privileged helper has ended", exc_info=cause)
    return 1
