"""Having the switch's sockets granted, which OVS makes anew at each start. Root has no need of it."""

import asyncio
import os
from collections.abc import Callable, Iterable

from dpagent.agent.loop import Component, Loop
from dpagent.common.errors import Failure, explain
from dpagent.privileged import switch as verbs

_SECONDS_BETWEEN_GRANTS = 0.2


class Access(Component):
    def __init__(self, loop: Loop, is_locked_out: Callable[[], bool]) -> None:
        self._loop = loop
        self._is_locked_out = is_locked_out
        self._problem: str | None = None

    def warnings(self) -> Iterable[str | None]:
        return [self._problem]

    async def run(self) -> None:
        while os.geteuid():
            while self._is_locked_out():
                try:
                    await asyncio.to_thread(verbs.grant_sockets)
                    self._problem = None
                except (Failure, OSError) as error:
                    self._problem = f"can't be given the switch's sockets: {explain(error)}"
                await asyncio.sleep(_SECONDS_BETWEEN_GRANTS)
            self._problem = None
            await self._loop.next_news().wait()
