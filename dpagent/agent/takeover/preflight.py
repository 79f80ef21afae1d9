"""`doctor`'s checks of who runs this host now, and of whether dpagent may start on it."""

import concurrent.futures
import contextlib
import threading
from collections.abc import Iterator
from typing import Any

from dpagent.agent import control
from dpagent.agent.config.files import Configuration
from dpagent.agent.config.settings import Settings
from dpagent.agent.findings import FAILED, OK, WARNING, Finding
from dpagent.agent.ovsdb_listener import deaf_server
from dpagent.agent.takeover import obstacles, other_agents
from dpagent.common.errors import Failure
from dpagent.extensions.registry import model_parser
from dpagent.ovs.endpoints import is_listening
from dpagent.ovs.inventory import Inventory
from dpagent.sources.model_files import load_model

_SECONDS = 10
_SECONDS_FOR_THE_SERVER = 20


def examine(config: Configuration, settings: Settings, inventory: Inventory) -> Iterator[Finding]:
    status: dict[str, Any] | None = None
    try:
        status = control.ask(settings.state_path, {"command": "status"}, _SECONDS)
        agent = Finding("agent", OK, "it answers")
    except Failure as error:
        agent = Finding("agent", WARNING, str(error))
    found = [
        *other_agents.stock_processes(settings),
        *other_agents.listening_controllers(settings, inventory),
    ]
    if status is None:
        found += other_agents.other_dpagent(settings.switch.rundir)
    elif settings.takeover:
        found.append(Finding("dpagent", FAILED, "dpagent is already running here; stop it first"))
    found += _at_the_server(settings, inventory) if settings.neutron else []
    # One agent may have been found in several ways.
    binaries = other_agents.replaced_binaries(settings)
    first = {each.check: each for each in reversed(found)}
    yield from (each for each in found if each.check not in binaries or each is first[each.check])

    if settings.takeover:
        yield from _before_a_takeover(config, settings, inventory)
    elif status is None and (obstacles.needs_takeover(settings, inventory) or first.keys() & binaries):
        yield Finding("agent", FAILED, f"this host is Neutron's agents'; {obstacles.TAKE_OVER}")
    elif "dpagent" not in first:
        yield agent
    if status and (endpoint := settings.switch.ovsdb_listener) and not is_listening(endpoint):
        yield Finding("ovsdb-server", WARNING, deaf_server(endpoint))
    yield from (
        Finding("agent", WARNING, text) for text in (status["warnings"] if status else settings.warnings)
    )


def _before_a_takeover(config: Configuration, settings: Settings, inventory: Inventory) -> Iterator[Finding]:
    yield from obstacles.in_the_files(config, settings)
    yield from obstacles.on_the_switch(settings, inventory)
    yield from obstacles.ha_routers(settings, inventory)
    yield from obstacles.newly_filtered(config, settings, inventory)
    if settings.model_file and not settings.neutron:
        # `doctor` has reported a model that can't be read.
        with contextlib.suppress(Failure):
            model = load_model(settings.model_file, model_parser(under_neutron=False)).model
            guests = {
                name for name in inventory.plugged_ids() if inventory.carriers(name) - inventory.made_by_us
            }
            yield from obstacles.in_the_model(settings, inventory, model, guests)


def _at_the_server(settings: Settings, inventory: Inventory) -> list[Finding]:
    """oslo.messaging tries for ever to connect, so it runs on a thread that can be left behind."""
    reached: concurrent.futures.Future[None] = concurrent.futures.Future()
    findings: concurrent.futures.Future[list[Finding]] = concurrent.futures.Future()
    complaints: list[str] = []

    def ask() -> None:
        try:
            from dpagent.sources.neutron.rpc import Rpc

            assert settings.neutron
            rpc = Rpc(settings.neutron, settings.host, None, complaints.append)
            rpc.pull("Agent", host=[settings.host])
            reached.set_result(None)
            found = list(obstacles.agents_at_the_broker(settings, rpc))
            if settings.takeover:
                found += obstacles.in_the_cloud(settings, inventory, rpc, takes_l2=True)
            findings.set_result(found)
        except Exception as error:
            (findings if reached.done() else reached).set_exception(error)

    threading.Thread(target=ask, daemon=True).start()
    try:
        reached.result(_SECONDS_FOR_THE_SERVER)
        return [Finding("broker", OK, "neutron-server answers through it"), *findings.result()]
    except ModuleNotFoundError as error:
        problem = f"transport_url needs {error.name}; run: pip install 'dpagent[neutron]'"
    except TimeoutError:
        problem = (
            f"it can't be reached: {complaints[0]}; check transport_url and [oslo_messaging_rabbit]"
            if complaints
            else f"no answer within {_SECONDS_FOR_THE_SERVER} seconds; check that neutron-rpc-server runs"
        )
    except Failure as error:
        problem = f"{error}; check transport_url, [oslo_messaging_rabbit] and neutron-rpc-server"
    return [Finding("broker", FAILED, problem)]
