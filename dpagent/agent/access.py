"""Having the switch's sockets granted, which OVS makes anew at each start. Root has no need of it."""

import asyncio
import os
from collections.abc import Callable

from dpagent.common.errors import Failure, explain
from dpagent.privileged import switch as verbs

_SECONDS_BETWEEN_GRANTS = 0.2


class Access:
    def __init__(self, is_locked_out: Callable[[], bool]) -> None:
        self.problem: str | None = None
        self._is_locked_out = is_locked_out
        self._task: asyncio.Task[None] | None = None

    def check(self) -> None:
        if not self._task and os.geteuid() and self._is_locked_out():
            self._task = asyncio.create_task(self._keep_asking())

    async def _keep_asking(self) -> None:
        while self._is_locked_out():
            try:
                await asyncio.to_thread(verbs.grant_sockets)
                self.problem = None
            except (Failure, OSError) as error:
                self.problem = f"can't be given the switch's sockets: {explain(error)}"
            await asyncio.sleep(_SECONDS_BETWEEN_GRANTS)
        self._task = self.problem = None
