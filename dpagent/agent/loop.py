"""The loop. Events only change inputs and wake it; each step takes the components through three stages."""

import asyncio
import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from enum import IntEnum, auto

from dpagent.model.share import Changes, Key
from dpagent.ovs.rows import Write

LOG = logging.getLogger(__name__)


class Phase(IntEnum):
    """The life cycle, which only goes forwards. Later trouble is a component's `obstacle`."""

    AWAITING_SWITCH = auto()
    AWAITING_MODEL = auto()
    INSTALLING = auto()
    # The switch has taken our flows once, so what it held before is gone.
    COMMITTED = auto()
    # So has every port that was plugged at the start.
    WIRED = auto()


@dataclass(slots=True)
class Step:
    """What the components tell each other during one step."""

    has_model: bool = False
    changes: Changes = field(default_factory=dict)
    may_commit: bool = True
    is_committed: bool = False
    refused: dict[Key, str] = field(default_factory=dict)
    newly_wired: list[str] = field(default_factory=list)
    # Whether some port still waits for work of the agent's own.
    is_wiring: bool = False


class Component:
    """One part of the agent. It overrides only what it needs."""

    @property
    def is_idle(self) -> bool:
        return True

    @property
    def obstacle(self) -> str | None:
        """Why the host can't be called ready."""
        return None

    def warnings(self) -> Iterable[str | None]:
        return [self.obstacle]

    def writes(self) -> list[Write]:
        """What it still needs in OVSDB. Asked just before each transaction."""
        return []

    async def run(self) -> None:
        """Work between steps. If it raises, the agent stops."""

    async def stop(self) -> None:
        """Last work before the process ends. It must not wait long."""

    async def prepare(self, step: Step) -> None:
        """Work out what is desired."""

    async def commit(self, step: Step) -> None:
        """Put the flows into the switch, and note what it took."""

    async def follow(self, step: Step) -> None:
        """Do what had to wait for the flows."""


class Loop:
    def __init__(self) -> None:
        self.components: Sequence[Component] = ()
        self.standing_warnings: Sequence[str] = ()
        self.after_step: Callable[[], None] = lambda: None
        self.phase = Phase.AWAITING_SWITCH
        # Grows whenever any state may have changed.
        self.version = 0
        self._woken = asyncio.Event()
        self._published = asyncio.Event()
        self._timer: asyncio.TimerHandle | None = None
        self._step: Step | None = None
        # The warnings at the last `publish`.
        self.logged: set[str] = set()

    @property
    def is_converged(self) -> bool:
        is_resting = self.phase >= Phase.COMMITTED and not (self._woken.is_set() or self._step)
        return is_resting and all(each.is_idle for each in self.components)

    @property
    def obstacle(self) -> str | None:
        if obstacle := next(filter(None, (each.obstacle for each in self.components)), None):
            return obstacle
        if self.phase < Phase.INSTALLING:
            return "there is no model yet"
        return None if self.phase is Phase.WIRED else "the flows are being installed"

    def warnings(self) -> list[str]:
        return [
            *self.standing_warnings,
            *(text for each in self.components for text in each.warnings() if text),
        ]

    def writes(self) -> list[Write]:
        return [write for each in self.components for write in each.writes()]

    def reach(self, phase: Phase) -> None:
        self.phase = max(self.phase, phase)

    def wake(self, after_seconds: float = 0) -> None:
        self.version += 1
        if not after_seconds:
            self._woken.set()
            return
        loop = asyncio.get_running_loop()
        when = loop.time() + after_seconds
        if self._timer is None or not loop.time() < self._timer.when() <= when:
            self._timer = loop.call_at(when, self._woken.set)

    def next_news(self) -> asyncio.Event:
        """Set at the next `publish`."""
        return self._published

    def publish(self) -> None:
        """Log new warnings, and wake those who report. For news that can't wait for a step to end, too."""
        self.version += 1
        warnings = set(self.warnings())
        for warning in sorted(warnings - self.logged):
            LOG.warning("%s", warning)
        self.logged = warnings
        self._published.set()
        self._published = asyncio.Event()

    async def run(self) -> None:
        await asyncio.gather(*(each.run() for each in self.components), self._keep_stepping())

    async def stop(self) -> None:
        await asyncio.gather(*(each.stop() for each in self.components))

    async def _keep_stepping(self) -> None:
        self.wake()
        while True:
            await self._woken.wait()
            self._woken.clear()
            if self.phase > Phase.AWAITING_SWITCH:
                self._step = Step()
                await self._take(self._step)
                self._step = None
                self.version += 1
                self.after_step()
            self.publish()

    async def _take(self, step: Step) -> None:
        for each in self.components:
            await each.prepare(step)
        if step.has_model:
            self.reach(Phase.INSTALLING)
        for each in self.components:
            await each.commit(step)
        if step.is_committed:
            self.reach(Phase.COMMITTED)
        for each in self.components:
            await each.follow(step)
        if self.phase is Phase.COMMITTED and not step.is_wiring:
            self.reach(Phase.WIRED)
