"""The model in force, and what the features make of it."""

import asyncio
from collections.abc import Iterable

from dpagent.agent.loop import Component, Loop, Step
from dpagent.common.backoff import Backoff
from dpagent.features.compute import Features
from dpagent.model.store import Delta
from dpagent.model.view import HostView
from dpagent.sources.source import Source


class Computation(Component):
    """Keys whose flows the switch refuses are blocked, and tried again after a pause or their own change."""

    def __init__(self, loop: Loop, source: Source, view: HostView, features: Features) -> None:
        self._loop = loop
        self._source = source
        self._view = view
        self._features = features
        self._retry: asyncio.TimerHandle | None = None
        self._backoff = Backoff(1, 60)

    @property
    def is_idle(self) -> bool:
        return self._source.is_idle

    def warnings(self) -> Iterable[str]:
        over_limit = (f"{key}: {why}" for key, why in sorted(self._view.over_limit.items()))
        return [*self._source.warnings, *dict.fromkeys(self._view.blocked.values()), *over_limit]

    async def run(self) -> None:
        await self._source.run()

    def model_changed(self, delta: Delta) -> None:
        """A retry compiles all that is blocked, so other tenants' changes must not cause one."""
        changed = {each.id for each in delta.ports} | {each.id for each in delta.security_groups}
        if any(key.id in changed for key in self._view.blocked):
            self._backoff.reset()
            self._retry_blocked()
        self._loop.wake()

    def _retry_blocked(self) -> None:
        if self._retry:
            self._retry.cancel()
            self._retry = None
        self._view.unblock_all()
        self._loop.wake()

    async def prepare(self, step: Step) -> None:
        step.has_model = self._source.has_model
        if step.has_model:
            step.changes = self._features.compute()

    async def follow(self, step: Step) -> None:
        for key, why in step.refused.items():
            if key.kind in self._features.by_kind:
                self._features.refused(key, why)
            self._loop.wake()
        if step.refused and self._retry is None:
            self._retry = asyncio.get_running_loop().call_later(
                self._backoff.next_pause(), self._retry_blocked
            )
