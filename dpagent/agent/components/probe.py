"""Asking the switch's two daemons whether they still answer. A frozen one keeps its sockets open."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable

from dpagent.agent.loop import Component, Loop
from dpagent.common.errors import Failure


class Probe(Component):
    """Only reports: a daemon that is busy with a large commit must not lose its connection for that."""

    def __init__(
        self,
        loop: Loop,
        daemon: str,
        echo: Callable[[], Awaitable[None]],
        interval: float = 5,
        patience: float = 10,
    ) -> None:
        self._loop = loop
        self._daemon = daemon
        self._echo = echo
        self._interval = interval
        self._patience = patience
        self._problem: str | None = None

    @property
    def is_idle(self) -> bool:
        return not self._problem

    @property
    def obstacle(self) -> str | None:
        return self._problem

    async def run(self) -> None:
        while True:
            await asyncio.sleep(self._interval)
            answer = asyncio.create_task(self._ask())
            await asyncio.wait([answer], timeout=self._patience)
            if not answer.done():
                self._say(f"{self._daemon} does not answer; it is frozen or overloaded: see its log")
                await answer
                self._say(None)

    async def _ask(self) -> None:
        # A daemon that is gone has closed our connection too, and whoever holds that says so.
        with contextlib.suppress(Failure, OSError):
            await self._echo()

    def _say(self, problem: str | None) -> None:
        self._problem = problem
        # The step may be waiting for that very daemon.
        self._loop.publish()
