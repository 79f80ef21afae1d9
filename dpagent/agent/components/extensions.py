"""Consulting the extensions between the core's computation and its commit."""

from collections.abc import Iterable, Sequence
from typing import Any

from dpagent.agent.held_ports import HeldPorts
from dpagent.agent.loop import Component, Step
from dpagent.agent.uplink_queues import UplinkQueues
from dpagent.extensions.manager import Core, Loaded, Manager
from dpagent.model.share import Kind
from dpagent.model.store import Delta
from dpagent.sources.source import Source


class Extensions(Component):
    def __init__(self, loaded: Sequence[Loaded], core: Core, source: Source) -> None:
        self.held = HeldPorts(core.view)
        self._queues = UplinkQueues(core.switch, core.wiring, lambda: core.wake(0))
        self._loaded = loaded
        self._core = core
        self._source = source
        # Made in the first step, since it needs the numbers that are stored in OVSDB.
        self._manager: Manager | None = None

    @property
    def is_idle(self) -> bool:
        return (not self._manager or self._manager.is_idle) and self._queues.worker.is_idle

    def warnings(self) -> Iterable[str]:
        return [*self.held.warnings(), *self._queues.warnings()]

    def status(self) -> list[dict[str, Any]]:
        if self._manager:
            return self._manager.status()
        waiting = {"state": "starting", "reason": "the switch is not known yet", "details": []}
        return [{"name": each.name} | waiting for each in self._loaded]

    def model_changed(self, delta: Delta) -> None:
        if self._manager:
            self._manager.note(delta)

    def resync(self) -> None:
        if self._manager:
            self._manager.resync()

    async def prepare(self, step: Step) -> None:
        if not (manager := self._manager):
            manager = self._manager = Manager(self._loaded, self._core)
        if step.has_model:
            manager.feed(step.changes, self._source.has_sections)
        await manager.settle()
        step.changes = self.held.adjust(step.changes, manager.held_ports(), manager.watched_ports())

    async def follow(self, step: Step) -> None:
        assert self._manager
        for key, why in step.refused.items():
            if key.kind is Kind.EXTENSION:
                self._manager.refused_by_switch(key, why)
        if step.is_committed:
            await self._manager.after_commit()
            if (queues := self._manager.queues()) is not None:
                self._queues.want(queues)
