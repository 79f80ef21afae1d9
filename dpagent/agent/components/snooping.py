"""Learning which multicast groups each guest has joined, and asking it again from time to time."""

import asyncio
import contextlib
import time
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from ipaddress import ip_address
from pathlib import Path

from dpagent.agent import state
from dpagent.agent.components.dataplane import Dataplane
from dpagent.agent.loop import Component, Loop, Step
from dpagent.common.state_file import StateFile
from dpagent.host.namespace import load_record
from dpagent.host.worker import Worker
from dpagent.model.resources import Address
from dpagent.model.share import Kind, LocalPort
from dpagent.model.view import HostView
from dpagent.ovs import messages, snooping
from dpagent.ovs.actions import goto, load
from dpagent.ovs.pipeline.layout import DELIVER, PORT, REPORTS

MOST_GROUPS_FOR_A_PORT = 256
_SECONDS_BETWEEN_QUERIES = 60
_SECONDS_REMEMBERED = 260
# How long a group outlasts a leave, for others behind the same port to speak up.
_SECONDS_AFTER_LEAVING = 2


@dataclass(frozen=True)
class _Saved:
    groups: dict[str, list[str]]


class Snooper(Component):
    """What it has learnt is saved, so that a restart cuts no stream."""

    def __init__(
        self,
        loop: Loop,
        view: HostView,
        dataplane: Dataplane,
        bridge: str,
        state_path: Path,
        wired: Mapping[str, LocalPort],
    ) -> None:
        self._wake = loop.wake
        self._view = view
        self._bridges, self._bridge_name = dataplane.bridges, bridge
        self._wired = wired
        self._file = StateFile(state.memberships_path(state_path), _Saved, 1)
        self._saver = Worker("multicast groups", self._save, loop.wake)
        # By port, when each of its groups lapses.
        self._lapses: dict[str, dict[Address, float]] = {}
        self._by_number: dict[int, str] = {}
        self._to_ask: set[str] = set()
        self._next_round = time.monotonic() + _SECONDS_BETWEEN_QUERIES
        saved = load_record(self._file) or _Saved({})
        for port_id, groups in saved.groups.items():
            with contextlib.suppress(ValueError):
                self._lapses[port_id] = dict.fromkeys(
                    map(ip_address, groups), time.monotonic() + _SECONDS_REMEMBERED
                )
                view.set_memberships(port_id, frozenset(self._lapses[port_id]))

    def warnings(self) -> Iterator[str | None]:
        yield self._saver.error and f"multicast groups can't be saved: {self._saver.error}"
        for port_id, groups in self._lapses.items():
            if len(groups) >= MOST_GROUPS_FOR_A_PORT:
                yield f"port {port_id} has joined {len(groups)} multicast groups, the limit"

    def _take(self, packet: messages.PacketIn) -> None:
        if (port_id := self._by_number.get(packet.port_number, "")) not in self._wired:
            return
        lapses, now = self._lapses.setdefault(port_id, {}), time.monotonic()
        for group, wants in snooping.read_report(packet.data).items():
            if wants and (group in lapses or len(lapses) < MOST_GROUPS_FOR_A_PORT):
                lapses[group] = now + _SECONDS_REMEMBERED
            elif lapses.get(group, 0) > now + _SECONDS_AFTER_LEAVING:
                lapses[group] = now + _SECONDS_AFTER_LEAVING
                self._to_ask.add(port_id)
                self._wake()
        self._publish([port_id])

    def _publish(self, port_ids: Iterable[str]) -> None:
        for port_id in port_ids:
            if not (groups := frozenset(self._lapses.get(port_id, ()))):
                self._lapses.pop(port_id, None)
            if groups != self._view.memberships.get(port_id, frozenset()):
                self._view.set_memberships(port_id, groups)
                self._saver.request()
                self._wake()

    async def _save(self) -> None:
        groups = {port_id: sorted(map(str, each)) for port_id, each in self._view.memberships.items()}
        await asyncio.to_thread(self._file.save, _Saved(groups), durable=False)

    async def prepare(self, step: Step) -> None:
        self._bridges[self._bridge_name].receivers[REPORTS.number] = self._take
        for (kind, port_id), local in step.changes.items():
            if kind is Kind.PORT and local:
                self._by_number[local.number] = port_id
            elif kind is Kind.PORT:
                self._lapses.pop(port_id, None)
                self._publish([port_id])

    async def follow(self, step: Step) -> None:
        now = time.monotonic()
        self._to_ask.update(step.newly_wired)
        if now >= self._next_round:
            self._next_round = now + _SECONDS_BETWEEN_QUERIES
            self._to_ask.update(self._lapses)
        if (soonest := min((min(each.values()) for each in self._lapses.values()), default=None)) is not None:
            self._wake(max(min(soonest, self._next_round) - now, 0.1))
            if soonest <= now:
                self._lapses = {
                    port_id: {group: when for group, when in groups.items() if when > now}
                    for port_id, groups in self._lapses.items()
                }
                self._publish(list(self._lapses))
        await self._ask()

    async def _ask(self) -> None:
        """A guest that has migrated here, or joined while the agent was away, says so only if it is asked."""
        ports, self._to_ask = filter(None, map(self._wired.get, self._to_ask)), set()
        ways = [
            load(PORT.holds(local.number)) + goto(DELIVER) for local in ports if not local.port.device_owner
        ]
        if ways and (channel := self._bridges[self._bridge_name].channel):
            with contextlib.suppress(ConnectionError):
                await channel.exchange(
                    b"".join(messages.packet_out(query, way) for way in ways for query in snooping.QUERIES)
                )
