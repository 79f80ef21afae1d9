"""Slow work off the event loop, one pass at a time, retried with growing pauses."""

import asyncio
import functools
import logging
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import ParamSpec, TypeVar

from dpagent.common.backoff import Backoff
from dpagent.common.errors import Failure, explain

LOG = logging.getLogger(__name__)

_SECONDS_UNTIL_STABLE = 10
_NAMESPACE_THREADS = ThreadPoolExecutor(8, "namespaces")

_Arguments = ParamSpec("_Arguments")
_T = TypeVar("_T")


async def off_loop(
    function: Callable[_Arguments, _T], *arguments: _Arguments.args, **options: _Arguments.kwargs
) -> _T:
    """For work on namespaces. It has threads of its own, so that much of it can't keep a port waiting."""
    work = functools.partial(function, *arguments, **options)
    return await asyncio.get_running_loop().run_in_executor(_NAMESPACE_THREADS, work)


class Worker:
    """Runs `work` after each `request`. Requests made meanwhile share one more pass."""

    def __init__(self, name: str, work: Callable[[], Awaitable[None]], on_idle: Callable[[], None]) -> None:
        self.error: str | None = None
        self.name = name
        self._work = work
        self._on_idle = on_idle
        self._is_requested = False
        self._task: asyncio.Task[None] | None = None
        self._retry: asyncio.TimerHandle | None = None
        self._backoff = Backoff(0.1, 10)
        self._last_trouble = 0.0

    @property
    def is_idle(self) -> bool:
        """A pass that failed and waits for its retry counts as done."""
        return self._task is None and (self._retry is None or self.error is not None)

    def request(self) -> None:
        if self._retry:
            self._retry.cancel()
            self._retry = None
        self._is_requested = True
        self._task = self._task or asyncio.create_task(self._run())

    def request_after_pause(self) -> None:
        """For trouble: the pause grows while trouble keeps coming."""
        if self._retry:
            return
        if time.monotonic() - self._last_trouble > _SECONDS_UNTIL_STABLE:
            self._backoff.reset()
        pause = self._backoff.next_pause()
        self._last_trouble = time.monotonic() + pause
        self._retry = asyncio.get_running_loop().call_later(pause, self.request)

    async def _run(self) -> None:
        while self._is_requested:
            self._is_requested = False
            try:
                await self._work()
                self.error = None
            except Exception as error:
                if explain(error) != self.error:
                    is_bug = not isinstance(error, Failure | OSError)
                    LOG.error("%s: %s", self.name, explain(error), exc_info=is_bug)
                self.error = explain(error)
                self.request_after_pause()
        self._task = None
        self._on_idle()
