"""Running the extensions that are switched on, so that none can harm the core or another."""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dpagent.common import tally
from dpagent.extensions.agent_api import Context
from dpagent.extensions.base import Extension, L2Extension, L3Extension
from dpagent.extensions.driver import L2Driver, L3Driver
from dpagent.extensions.encoding import Scope
from dpagent.extensions.flows import FlowError
from dpagent.extensions.hosted import EarlierFlows, Hosted
from dpagent.extensions.installer import Installer
from dpagent.extensions.l2_api import (
    BRIDGE,
    DECISIONS,
    FLOWS,
    PACKET,
    QUEUES,
    WATCH,
    DecisionWatch,
    L2AgentApi,
    Packet,
)
from dpagent.extensions.l3_api import L3AgentApi
from dpagent.extensions.neutron import NeutronConnection
from dpagent.extensions.router_parts import RouterParts
from dpagent.extensions.runner import Runner, Statements
from dpagent.extensions.view import Viewer
from dpagent.l3.service import RouterService
from dpagent.model.share import Changes, Key, Kind, Verdict
from dpagent.model.store import Delta
from dpagent.model.view import HostView
from dpagent.ovs import messages
from dpagent.ovs.bridge import Bridge
from dpagent.ovs.conntrack import Zones
from dpagent.ovs.inventory import Inventory
from dpagent.ovs.queues import Queues
from dpagent.ovs.settings import SwitchSettings
from dpagent.ovs.wiring import Wiring

if TYPE_CHECKING:
    from dpagent.extensions.decisions import DecisionFeed

LOG = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Loaded:
    name: str
    kind: type[Extension]
    conf: Any
    may_skip_firewall: bool


@dataclass(frozen=True, slots=True)
class Core:
    """The parts of the agent that extensions are built on."""

    switch: SwitchSettings
    state_path: Path
    deadline: float
    view: HostView
    inventory: Inventory
    wiring: Wiring
    bridges: Mapping[str, Bridge]
    zones: Zones
    routers: RouterService
    connection: NeutronConnection | None
    wake: Callable[[float], None]


class Manager:
    """Made once the switch is known, since it holds the numbers that were handed out before."""

    def __init__(self, extensions: Sequence[Loaded], core: Core) -> None:
        self._core = core
        self._loop = asyncio.get_running_loop()
        self._answered = asyncio.Event()
        self._viewer = Viewer(core.view)
        self._viewer.update({}, core.wiring.physnet_bridges(), [], {})
        self._installer = Installer(
            [each.name for each in extensions if issubclass(each.kind, L2Extension)],
            core.switch,
            core.zones,
            core.inventory.stored_ids,
            self._take_packet,
            self._take_decision,
            core.view.locality.enforces_groups,
        )
        core.wiring.additions = self._installer.additions
        self._changed_sections: set[str] = set()
        self._watches: dict[tuple[str, str], frozenset[str]] = {}
        self._queues: dict[tuple[str, str], Queues] = {}
        self._packets: list[tuple[str, bytes]] = []
        self._feeds: dict[str, DecisionFeed] = {}
        self._hosted = {each.name: self._host(each) for each in extensions}
        self._l2 = [each for each in self._hosted.values() if isinstance(each.driver, L2Driver)]
        self._l3 = [each for each in self._hosted.values() if isinstance(each.driver, L3Driver)]
        self._router_parts = RouterParts(core.routers)
        self._has_every_router = False
        for each in self._hosted.values():
            self._watch_for_hang(each)

    def _host(self, loaded: Loaded) -> Hosted:
        core, kind = self._core, loaded.kind
        runner = Runner(lambda: self._loop.call_soon_threadsafe(self._heard))
        context = Context(
            loaded.name, runner, loaded.conf, core.state_path, core.connection, self._viewer.view
        )
        if issubclass(kind, L3Extension):
            return Hosted(L3Driver(kind, context, L3AgentApi(context)), core.deadline, frozenset())
        assert issubclass(kind, L2Extension)
        owner = self._installer.owner_numbers[loaded.name]
        api = L2AgentApi(context, core.switch, owner, loaded.may_skip_firewall)
        return Hosted(L2Driver(kind, context, api), core.deadline, core.inventory.installed_ids())

    def _heard(self) -> None:
        self._answered.set()
        self._core.wake(0)

    def _watch_for_hang(self, hosted: Hosted) -> None:
        """A timer or a message may hang with no step waiting for it."""
        if (seconds := hosted.seconds_until_hung) <= 0:
            self._core.wake(0)
        self._loop.call_later(seconds if seconds > 0 else hosted.hang_limit, self._watch_for_hang, hosted)

    @property
    def is_idle(self) -> bool:
        return not any(each.has_work for each in self._hosted.values())

    def note(self, delta: Delta) -> None:
        self._changed_sections.update(change.id for change in delta.extensions)
        self._viewer.note(delta)

    def resync(self) -> None:
        for each in self._hosted.values():
            each.submit([each.driver.resync()])
            each.driver.context.runner.retry_now()

    def feed(self, changes: Changes, has_sections: bool) -> None:
        """Tell the extensions of a refresh of the host's view."""
        sections = self._core.view.store.extensions
        named = [sections[name].named_ports for name in self._hosted if name in sections]
        physnets, routers = self._core.wiring.physnet_bridges(), self._core.routers.with_namespace()
        self._has_every_router = not self._core.routers.awaits_namespaces
        port_ids, router_ids = self._viewer.update(changes, physnets, named, routers)
        for name, each in self._hosted.items():
            each.driver.context.latest_view = self._viewer.view
            calls, resource_ids = [], port_ids if each in self._l2 else router_ids
            if has_sections and (name in self._changed_sections or not each.has_section):
                each.has_section = True
                calls.append(each.driver.section(sections[name].value if name in sections else None))
            if calls or resource_ids is not None:
                each.submit([*calls, *each.driver.changes(resource_ids or ())])
        self._changed_sections.clear()
        for name, feed in self._feeds.items():
            try:
                feed.ports_changed(key.id for key in changes if key.kind is Kind.PORT)
            except FlowError as error:
                self._refuse(self._hosted[name], (DECISIONS, feed.scope, DECISIONS), str(error))

    async def settle(self) -> None:
        """Take in what the extensions state, waiting for them no longer than the deadline."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._core.deadline):
                while self._collect():
                    self._answered.clear()
                    await self._answered.wait()
        self._collect()
        for each in (each for each in self._hosted.values() if each.has_work):
            each.is_late = True
            if (seconds := each.seconds_until_late) > 0:
                self._core.wake(seconds)
        for each in self._l2:
            if each.becomes_ready():
                self._installer.release(each.name)
        # One that has not met every router would lose what it has in the others.
        for each in self._l3 if self._has_every_router else ():
            each.becomes_ready()
        self._router_parts.hand_over(self._l3, self._viewer.view.routers)
        self._installer.follow(self._core.bridges, self._core.wiring.physnet_patch_ofports())
        await self._look_for_earlier_flows()

    async def _look_for_earlier_flows(self) -> None:
        """A port's mark outlives a restart of the switch, and the flows that guarded the port do not."""
        bridge = self._core.bridges.get(self._core.switch.integration_bridge)
        for each in self._l2 if self._viewer.view.ports else ():
            if bridge and each.fail_closed and self._installer.had_tables(each.name, bridge.name):
                try:
                    await bridge.audit_if_due()
                except (ConnectionError, *messages.MALFORMED):
                    bridge.close()
                is_found = self._installer.owner_numbers[each.name] in bridge.found_owners
                each.earlier_flows = EarlierFlows.KEPT if is_found else EarlierFlows.LOST

    def _collect(self) -> bool:
        """Says whether more is to come from the L2 extensions. Only routers wait for the others."""
        for each in self._hosted.values():
            for stated in each.collect():
                self._record(each, stated)
        return any(each.has_work and not each.is_late for each in self._l2)

    def _record(self, hosted: Hosted, stated: Statements) -> None:
        for key, value in stated.items():
            # Each packet has a key of its own, so the next packet clears a refusal.
            key = (*key[:2], PACKET) if key[0] == PACKET else key
            hosted.refusals.pop(key, None)
            try:
                match key:
                    case (kind, Scope() as scope, name) if kind == FLOWS:
                        self._installer.set_flows(scope, name, value)
                    case (kind, Scope() as scope, _) if kind == PACKET:
                        actions = self._installer.packet_actions(scope, value[1])
                        self._packets.append((scope.bridge, messages.packet_out(value[0], actions)))
                    case (kind, Scope() as scope, _) if kind == DECISIONS:
                        self._watch_decisions(scope, value)
                    case (kind, name) if kind == BRIDGE:
                        self._installer.add_bridge(hosted.name, name)
                    case (kind, name) if kind == QUEUES:
                        self._queues[hosted.name, name] = value
                    case (kind, name) if kind == WATCH and value:
                        self._watches[hosted.name, name] = value
                    case (kind, name) if kind == WATCH:
                        self._watches.pop((hosted.name, name), None)
                    case _:
                        self._router_parts.record(hosted.name, key, value)
            except FlowError as error:
                self._refuse(hosted, key, str(error))

    def _watch_decisions(self, scope: Scope, wanted: DecisionWatch) -> None:
        if wanted.topics and scope.owner not in self._feeds:
            from dpagent.extensions.decisions import DecisionFeed

            runner, bridge = self._hosted[scope.owner].driver.context.runner, self._core.bridges[scope.bridge]
            self._feeds[scope.owner] = DecisionFeed(scope, runner, self._installer, self._core.view, bridge)
        if feed := self._feeds.get(scope.owner):
            feed.want(wanted)

    def _take_decision(self, extension: str, packet: messages.PacketIn) -> None:
        if feed := self._feeds.get(extension):
            feed.witness.take(packet)

    def _refuse(self, hosted: Hosted, key: tuple[Any, ...], why: str) -> None:
        reason = f"what it stated under {key[-1]!r} is refused: {why}"
        LOG.error("extension %s: %s", hosted.name, reason)
        tally.extension_errors[hosted.name] += 1
        hosted.refusals[key] = key[-1], reason

    def refused_by_switch(self, key: Key, why: str) -> None:
        if taken_back := self._installer.take_back(key):
            kind, scope, _ = taken_back
            self._refuse(self._hosted[scope.owner], taken_back, why)
            if kind == DECISIONS:
                self._feeds[scope.owner].is_incomplete = True

    async def after_commit(self) -> None:
        if all(not bridge.flows.dirty for bridge in self._core.bridges.values()):
            self._installer.after_commit()
        for feed in self._feeds.values():
            await feed.witness.inherit_meters()
        packets, self._packets = self._packets, []
        for name in {name for name, _ in packets}:
            if (bridge := self._core.bridges.get(name)) and bridge.channel:
                with contextlib.suppress(ConnectionError):
                    await bridge.channel.exchange(b"".join(message for to, message in packets if to == name))

    def _take_packet(self, extension: str, bridge: str, packet: messages.PacketIn) -> None:
        driver = self._hosted[extension].driver
        assert isinstance(driver, L2Driver)
        ports = self._viewer.view.ports.values() if bridge == self._core.switch.integration_bridge else ()
        sender = next((port.id for port in ports if port.ofport == packet.in_port), "")
        driver.take_packet(Packet(bridge, packet.in_port, packet.data), sender)

    def queues(self) -> dict[str, Queues] | None:
        """By physnet. None while an extension has yet to say, so that a restart keeps what is there."""
        if not all(each.is_ready for each in self._l2):
            return None
        return {physnet: each for (_, physnet), each in sorted(self._queues.items()) if each.minimums}

    def held_ports(self) -> dict[str, Verdict]:
        ports = self._viewer.view.ports.keys()
        return {name: verdict for each in self._l2 for name, verdict in each.held_ports(ports).items()}

    def watched_ports(self) -> Set[str]:
        return frozenset().union(*self._watches.values())

    def status(self) -> list[dict[str, Any]]:
        return [
            each.status(self._core.wiring.problem_of(name) or self._router_parts.problem_of(name))
            for name, each in self._hosted.items()
        ]
