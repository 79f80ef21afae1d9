"""Writing the history, by comparing what holds now with what was last recorded."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from msgspec.structs import replace

from dpagent.agent.history import facts, journal
from dpagent.agent.history.facts import Facts, Known
from dpagent.agent.history.journal import Event, Subject
from dpagent.agent.history.writer import Writer
from dpagent.agent.loop import Component, Loop, Phase, Step
from dpagent.common import tally
from dpagent.common.layered import differing
from dpagent.model.resources import RemoteSet
from dpagent.model.share import BEING_WIRED, Kind, Verdict
from dpagent.model.store import Delta
from dpagent.model.view import HostView

_LONGEST_DETAIL = 4000
_LONGEST_NAME = 255
_SECONDS_TO_STOP = 2
_ENDS = {Event.OUTAGE: Event.RECOVERED, Event.WARNING: Event.CLEARED}
_HOSTED = {Kind.ROUTER: Subject.ROUTER, Kind.DHCP: Subject.SEGMENT}
_SETS = {Kind.GROUP_MEMBERS: False, Kind.ADDRESS_GROUP: True}


class Topic(NamedTuple):
    """An outage or a warning, which begins and ends, or something that always has one value."""

    kind: Subject
    id: str
    event: Event


class Observations(NamedTuple):
    # Without those whose flows are on their way.
    ports: Mapping[str, Verdict]
    states: Mapping[Topic, str]
    troubles: set[tuple[Topic, str]]
    # Whether a router that the model lacks is known not to be here.
    knows_routers: bool


class Recorder(Component):
    def __init__(self, loop: Loop, view: HostView, state_path: Path, observe: Callable[[], Observations]):
        self.writer = Writer(state_path, loop.publish)
        self._loop = loop
        self._view = view
        self._state_path = state_path
        self._observe = observe
        self._known: dict[tuple[Subject, str], Known] = {}
        self._states: dict[Topic, str] = {}
        self._troubles: set[tuple[Topic, str]] = set()
        self._verdicts: Mapping[str, Verdict] = {}
        # Resources whose facts may have changed.
        self._stale: set[tuple[Subject, str]] = set()
        self._members: dict[RemoteSet, Facts] = {}
        self._has_recalled = False
        self.note(Subject.HOST, view.locality.host, Event.STARTED, "the agent has started")
        tally.on_repair = lambda kind, name, text: self.note(Subject(kind), name, Event.REPAIR, text)

    def warnings(self) -> Iterable[str | None]:
        return [self.writer.problem]

    def note(self, kind: Subject, resource: str, event: Event, detail: str, **more: Any) -> None:
        if kind is Subject.PORT and (port := self._view.store.ports.get(resource)):
            more |= {"name": port.name[:_LONGEST_NAME], "groups": port.security_groups or ()}
        text = detail[:_LONGEST_DETAIL].encode(errors="replace").decode()
        self.writer.add(replace(journal.entry(time.time(), kind, resource, event, text), **more))

    async def stop(self) -> None:
        self.catch_up()
        self.note(Subject.HOST, self._view.locality.host, Event.STOPPED, "the dataplane runs on")
        with contextlib.suppress(OSError):
            await asyncio.wait_for(self.writer.flush(), _SECONDS_TO_STOP)

    def model_changed(self, delta: Delta) -> None:
        for kind, changes in (
            (Subject.PORT, delta.ports),
            (Subject.GROUP, delta.security_groups),
            (Subject.ROUTER, delta.routers),
        ):
            self._stale.update((kind, name) for name, *_ in changes if (kind, name) in self._known)
        for name, old, _ in delta.ports:
            if old and (Subject.PORT, name) in self._known:
                self._stale.update((Subject.GROUP, group) for group in old.security_groups or ())

    async def prepare(self, step: Step) -> None:
        for (kind, name), value in step.changes.items():
            if kind in _SETS:
                self._compare_members(RemoteSet(_SETS[Kind(kind)], name), value and value.addresses)
            elif kind in _HOSTED:
                self._stale.add((_HOSTED[Kind(kind)], name))

    async def run(self) -> None:
        # Comparing is put off until the ports are wired, so that a start is no slower for it.
        while self._loop.phase < Phase.WIRED:
            await self._loop.next_news().wait()
            self.catch_up()
        await self._recall()
        while True:
            self.catch_up()
            await self._loop.next_news().wait()

    async def _recall(self) -> None:
        """What the last agent recorded is not recorded again."""
        with contextlib.suppress(OSError):
            known, self._states = await asyncio.to_thread(_last_recorded, self._state_path)
            self._known |= known
            self._stale.update(known)
        self._verdicts = {each.id: BEING_WIRED for each in self._states if each.kind is Subject.PORT}
        self._has_recalled = True

    def catch_up(self) -> None:
        ports, states, troubles, knows_routers = self._observe()
        for (kind, name, event), text in sorted(self._troubles - troubles):
            self.note(kind, name, _ENDS[event], f"no longer: {text}")
        for (kind, name, event), text in sorted(troubles - self._troubles):
            self.note(kind, name, event, text)
        self._troubles = troubles
        # After a change, the ports' states are out of date until the next step.
        if not self._has_recalled or self._view.changed.ports:
            return
        moved = sorted(differing(self._verdicts, ports))
        self._verdicts = ports
        self._stale.update((Subject.PORT, name) for name in moved)
        undecided = {each for each in self._stale if each[0] is Subject.ROUTER and not knows_routers}
        self._stale -= undecided
        self._compare_facts()
        self._stale = undecided
        for name in moved:
            if name in ports and self._is_guests(name):
                self._set_state(Topic(Subject.PORT, name, Event.STATE), ": ".join(filter(None, ports[name])))
        for topic, text in states.items():
            self._set_state(topic, text)

    def _is_guests(self, port_id: str) -> bool:
        """The others show as part of their routers and segments."""
        port = self._view.store.ports.get(port_id)
        return port_id in self._view.verdicts and not (port and port.device_owner)

    def _set_state(self, topic: Topic, text: str) -> None:
        if self._states.get(topic) != (text := text[:_LONGEST_DETAIL]):
            self._states[topic] = text
            self.note(*topic, text)

    def _compare_facts(self) -> None:
        while self._stale:
            stale, self._stale = self._stale, set()
            for kind, name in sorted(stale):
                known = self._known.pop((kind, name), None)
                if (now := self._facts(kind, name)) is not None:
                    self._known[kind, name], event, text = facts.compare(known, now, self._view.store)
                    if event:
                        self.note(kind, name, event, text, digest=self._known[kind, name].digest)
                elif known:
                    self.note(kind, name, Event.REMOVED, "it is no longer on this host")
                    for event in (Event.STATE, Event.FAILOVER):
                        self._states.pop(Topic(kind, name, event), None)

    def _facts(self, kind: Subject, name: str) -> Facts | None:
        """None if it is no concern of this host."""
        view, store = self._view, self._view.store
        if kind is Subject.PORT and self._is_guests(name):
            port = store.ports.get(name)
            groups = ((Subject.GROUP, group) for group in (port and port.security_groups) or ())
            self._stale.update(each for each in groups if each not in self._known)
            return facts.of_port(port) if port else frozenset(["no entry in the model"])
        if kind is Subject.GROUP and any(map(view.verdicts.__contains__, store.ports_in(name))):
            return facts.of_group(store.security_groups[name])
        if kind is Subject.ROUTER and name in store.routers and name in view.values[Kind.ROUTER]:
            return facts.of_router(store.routers[name])
        if kind is Subject.SEGMENT and name in view.values[Kind.DHCP]:
            return frozenset(["a DHCP server here"])
        return None

    def _compare_members(self, remote: RemoteSet, addresses: Facts | None) -> None:
        """A set may be large, so it is not listed when it comes into use."""
        known = self._members.pop(remote, None)
        if addresses is None:
            return
        self._members[remote] = addresses
        if known is not None and (text := facts.compare(Known(0, known), addresses)[2]):
            users = self._view.values[Kind.GROUP].items()
            groups = tuple(name for name, local in users if remote in local.sets)
            self.note(Subject.MEMBERS, remote.id, Event.CHANGED, text, groups=groups)


def _last_recorded(state_path: Path) -> tuple[dict[tuple[Subject, str], Known], dict[Topic, str]]:
    known: dict[tuple[Subject, str], Known] = {}
    states: dict[Topic, str] = {}
    for each in journal.read(state_path):
        if each.event in (Event.STATE, Event.FAILOVER):
            states[Topic(each.kind, each.id, each.event)] = each.detail
        elif each.event in (Event.ADDED, Event.CHANGED) and each.kind is not Subject.MEMBERS:
            known[each.kind, each.id] = Known(each.digest)
        elif each.event is Event.REMOVED:
            known.pop((each.kind, each.id), None)
            for event in (Event.STATE, Event.FAILOVER):
                states.pop(Topic(each.kind, each.id, event), None)
    return known, states
