"""Keeping slow resources as they are desired: applying, retrying, checking and removing them."""

import asyncio
import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from enum import Enum, auto
from typing import Any, Generic, TypeVar

from dpagent.host.worker import Worker, off_loop
from dpagent.privileged.context import helper_problem

LOG = logging.getLogger(__name__)

SECONDS_BETWEEN_CHECKS = 10.0

Spec = TypeVar("Spec")


class State(Enum):
    PENDING = auto()
    READY = auto()
    # The last pass failed and will be retried, or a check has found a fault.
    FAILED = auto()
    REMOVED = auto()


class Resource(Worker, ABC, Generic[Spec]):
    """One key's desired spec. Passes run one at a time, each on the newest spec."""

    seconds_between_passes = 0.0

    def __init__(self, name: str, wake: Callable[[], None]) -> None:
        super().__init__(name, self._run_pass, wake)
        self.desired: Spec | None = None
        # What the last check found.
        self.fault: str | None = None
        self.passes = 0
        self._wake = wake
        self._next_pass = 0.0
        self._is_suspect = True
        self._failed_last_check = False

    @abstractmethod
    async def apply(self, spec: Spec, is_suspect: bool) -> None:
        """If `is_suspect`, nothing that earlier passes did may be taken to be in place."""

    @abstractmethod
    async def remove(self) -> None: ...

    @property
    def reason(self) -> str | None:
        """Why it is not as desired, unless that is only a matter of time."""
        return (None if self.is_idle else helper_problem()) or self.error or self.fault

    @property
    def state(self) -> State:
        if self.reason:
            return State.FAILED
        if not self.is_idle:
            return State.PENDING
        return State.REMOVED if self.desired is None else State.READY

    def want(self, spec: Spec | None) -> None:
        self.desired = spec
        self.request()

    def repair(self) -> None:
        self._is_suspect = True
        self.request()

    def repair_after_pause(self) -> None:
        self._is_suspect = True
        self.request_after_pause()

    def note_check(self, fault: str | None, *, overlapped_a_pass: bool) -> None:
        """A fault is reported at once and repaired if the next check fails too, as a stall may pass."""
        # A check that overlaps a pass may see it half done, so it neither reports a fault nor clears one.
        if self._failed_last_check and (fault or overlapped_a_pass):
            self.repair()
        self._failed_last_check = bool(fault)
        if not overlapped_a_pass and fault != self.fault:
            self.fault = fault
            LOG.warning("%s: %s", self.name, fault or "it works again")
            self._wake()

    async def _run_pass(self) -> None:
        self.passes += 1
        await asyncio.sleep(self._next_pass - time.monotonic())
        self._next_pass = time.monotonic() + self.seconds_between_passes
        is_suspect, self._is_suspect = self._is_suspect or self.error is not None, self.desired is None
        await (self.remove() if self.desired is None else self.apply(self.desired, is_suspect))
        if is_suspect or self.desired is None:
            self.fault, self._failed_last_check = None, False


R = TypeVar("R", bound=Resource[Any])


class Reconciler(Generic[R]):
    """`list_keys` gives the keys that exist on the host, and `check` each resource's fault. Both block."""

    def __init__(
        self,
        name: str,
        make: Callable[[str], R],
        list_keys: Callable[[], Iterable[str]],
        check: Callable[[Sequence[R]], Sequence[str | None]],
        wake: Callable[[], None],
    ) -> None:
        self.resources: dict[str, R] = {}
        self._make = make
        self._list_keys = list_keys
        self._check = check
        self._wake = wake
        self._sweeper = Worker(f"leftovers of {name}", self._sweep, wake)
        self._checker = Worker(f"check of {name}", self._check_all, lambda: None)
        self._timer: asyncio.TimerHandle | None = None

    @property
    def is_idle(self) -> bool:
        return self._sweeper.is_idle and all(each.is_idle for each in self.resources.values())

    def resource(self, key: str) -> R:
        """Makes one if there is none."""
        if key not in self.resources:
            self.resources[key] = self._make(key)
        self._timer = self._timer or asyncio.get_running_loop().call_later(SECONDS_BETWEEN_CHECKS, self._tick)
        return self.resources[key]

    def remove_leftovers(self) -> None:
        """Call once, when all that the first complete model desires has been asked for."""
        self._sweeper.request()

    def forget_removed(self) -> None:
        for key in [key for key, each in self.resources.items() if each.state is State.REMOVED]:
            del self.resources[key]

    async def _sweep(self) -> None:
        for key in await off_loop(self._list_keys):
            if key not in self.resources:
                self.resource(key).want(None)

    def _tick(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(SECONDS_BETWEEN_CHECKS, self._tick)
        if self._checker.is_idle:
            self._checker.request()
        if helper_problem():
            self._wake()

    async def _check_all(self) -> None:
        due = [each for each in self.resources.values() if each.desired is not None and not each.error]
        before = [each.passes if each.is_idle else None for each in due]
        faults = await off_loop(self._check, due) if due else ()
        for each, passes, fault in zip(due, before, faults, strict=True):
            if each.desired is not None:
                each.note_check(fault, overlapped_a_pass=each.passes != passes)
