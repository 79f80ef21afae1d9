"""Keeping a router's conntrackd in its role: only the master's speaks for connections."""

import asyncio
from collections.abc import Callable

from dpagent.host.worker import Worker, off_loop
from dpagent.privileged import router as verbs
from dpagent.privileged.ha import Order

# Conntrack keeps a UDP stream for 120 s.
_SECONDS_BETWEEN_REPEATS = 55


class ConnectionSync:
    def __init__(self, name: str, namespace: str, wake: Callable[[], None]) -> None:
        self._namespace = namespace
        # conntrackd's pid, and whether this host is the master.
        self._wanted: tuple[int | None, bool] = None, False
        self._told: tuple[int | None, bool] | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._worker = Worker(f"connections of {name}", self._tell, wake)

    @property
    def problem(self) -> str | None:
        return self._worker.error and f"its connections may not reach the other hosts: {self._worker.error}"

    def follow(self, pid: int | None, *, is_master: bool) -> None:
        if (pid, is_master) != self._wanted:
            self._wanted = pid, is_master
            self._worker.request()

    async def _tell(self) -> None:
        pid, is_master = wanted = self._wanted
        if self._timer:
            self._timer.cancel()
        if pid:
            order = Order.FOLLOW if not is_master else Order.REPEAT if wanted == self._told else Order.LEAD
            await off_loop(verbs.tell_conntrackd, self._namespace, str(order))
        self._told = wanted
        if pid and is_master:
            # The first comes soon, for a standby that asked before this host could answer.
            pause = _SECONDS_BETWEEN_REPEATS if order is Order.REPEAT else 2
            self._timer = asyncio.get_running_loop().call_later(pause, self._worker.request)
