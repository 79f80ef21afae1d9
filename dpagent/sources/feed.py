"""One kind of a source's work, which is run when asked for, and fails and is retried alone."""

import asyncio
import logging
import random
import time
from collections.abc import Awaitable, Callable
from typing import NoReturn

from dpagent.common.backoff import Backoff
from dpagent.common.errors import explain

LOG = logging.getLogger(__name__)

_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 15


class Feed:
    def __init__(self, harm: str, work: Callable[[], Awaitable[None]], on_change: Callable[[], None]) -> None:
        """`harm` begins the warning that stands while `work` fails. `on_change` hears when it changes."""
        self.warning: str | None = None
        self.failing_since: float | None = None
        self._harm = harm
        self._work = work
        self._on_change = on_change
        self._due = asyncio.Event()
        self._running = asyncio.Lock()
        self._backoff = Backoff(_FIRST_PAUSE, _LONGEST_PAUSE)
        self._retry: asyncio.TimerHandle | None = None

    @property
    def is_idle(self) -> bool:
        """A retry that is not yet due does not count as work."""
        return not self._due.is_set() and not self._running.locked()

    def request(self) -> None:
        self._due.set()

    async def run(self) -> NoReturn:
        while True:
            await self._due.wait()
            self._due.clear()
            await self.attempt()
            if self.warning:
                # New work need not wait for the retry, but must not hammer whatever is failing.
                await asyncio.sleep(_FIRST_PAUSE)

    async def attempt(self) -> None:
        async with self._running:
            if self._retry:
                self._retry.cancel()
            try:
                await self._work()
                self._backoff.reset()
                warning = None
            except Exception as error:
                LOG.debug("%s", self._harm, exc_info=True)
                warning = f"{self._harm}: {explain(error)}"
                # The jitter keeps a whole site from coming back in the same instant.
                pause = self._backoff.next_pause() * random.uniform(0.5, 1.5)
                self._retry = asyncio.get_running_loop().call_later(pause, self.request)
        if warning != self.warning:
            self.warning, self.failing_since = (
                warning,
                (self.failing_since or time.time()) if warning else None,
            )
            self._on_change()
