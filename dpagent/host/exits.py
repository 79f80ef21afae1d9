"""Learning at once that a process has ended, though it is not our child."""

import asyncio
import os
from collections.abc import Callable

from dpagent.common.errors import Failure


class ExitWatch:
    def __init__(self, on_exit: Callable[[], None]) -> None:
        self.pid: int | None = None
        self._on_exit = on_exit
        self._handle: int | None = None

    def follow(self, pid: int | None) -> None:
        loop = asyncio.get_running_loop()
        if self._handle is not None:
            loop.remove_reader(self._handle)
            os.close(self._handle)
        self.pid = self._handle = None
        if pid is not None:
            try:
                self._handle = os.pidfd_open(pid)
            except ProcessLookupError:
                raise Failure(f"its daemon, process {pid}, has just ended") from None
            self.pid = pid
            loop.add_reader(self._handle, self._exited)

    def _exited(self) -> None:
        self.follow(None)
        self._on_exit()
