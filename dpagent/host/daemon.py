"""A daemon in a namespace. It outlives the agent, and the next agent adopts it."""

import asyncio
import logging
import os
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from dpagent.common import linux
from dpagent.common.errors import Failure
from dpagent.common.files import replace_file
from dpagent.privileged import namespaces as verbs
from dpagent.privileged.kinds import Program

LOG = logging.getLogger(__name__)

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.01, 1


class DaemonSpec(NamedTuple):
    # A change in these reloads it.
    files: Mapping[str, str]
    # What the helper builds its command line from. A change in these restarts it.
    settings: tuple[object, ...]
    # How to ask whether it still answers: a name from `privileged.probes`.
    probe: str


def make_folder(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    folder.chmod(0o755)


class Daemon:
    """`seed` gives what the file that the daemon writes holds at a start. All but `watch` blocks."""

    def __init__(self, program: Program, namespace: str, folder: Path, seed: Callable[[], str] = str) -> None:
        self.program = program
        self.spec: DaemonSpec | None = None
        self.pid: int | None = None
        self.reloads = 0
        self._names = namespace, program.name
        self._folder = folder
        self._own_file = folder / program.writes
        self._seed = seed
        self._is_outdated = False
        self._pidfd: int | None = None

    def apply(self, spec: DaemonSpec | None, *, is_outdated: bool = False, may_reload: bool = True) -> bool:
        """Says whether it reloaded a running process. With no `pid`, it adopts one that is already right."""
        if spec is None:
            if self._own_file.exists():
                verbs.stop_daemon(*self._names)
                for name in (*(self.spec.files if self.spec else ()), self.program.writes):
                    (self._folder / name).unlink(missing_ok=True)
            self.spec = self.pid = None
            return False
        if not (self.pid and self.spec and self.spec.settings == spec.settings):
            self.pid = verbs.find_daemon(*self._names, spec.settings, spec.probe)
        self.spec = spec
        make_folder(self._folder)
        # It is kept if this pass fails, as the next would find the files written.
        self._is_outdated |= is_outdated
        for name, text in spec.files.items():
            self._is_outdated |= replace_file(self._folder / name, text, mode=0o644)
        if not (self.pid and self._own_file.is_file()) or (
            self._is_outdated and not (may_reload and self.program.reloads)
        ):
            self.restart()
        elif self._is_outdated:
            verbs.reload_daemon(*self._names, self.pid)
            self.reloads, self._is_outdated = self.reloads + 1, False
            return True
        return False

    def restart(self) -> None:
        assert self.spec
        self.pid = None
        verbs.stop_daemon(*self._names)
        replace_file(self._own_file, self._seed(), mode=0o644)
        self.pid, self._is_outdated = verbs.start_daemon(*self._names, self.spec.settings), False
        LOG.info("namespace %s: %s started as process %d", *self._names, self.pid)

    def await_rest(self, most_seconds: float) -> float:
        """Until it has done what it was told, as far as that shows. Returns the seconds waited."""
        started = time.monotonic()
        while (waited := time.monotonic() - started) < most_seconds and self.pid and linux.is_busy(self.pid):
            time.sleep(min(max(waited, _SHORTEST_PAUSE), _LONGEST_PAUSE))
        return waited

    def differences(self) -> Iterator[str]:
        if spec := self.spec:
            for name, text in spec.files.items():
                if not (path := self._folder / name).is_file() or path.read_bytes() != text.encode():
                    yield f"the file {path} was changed"
            if not verbs.find_daemon(*self._names, spec.settings, spec.probe):
                yield f"{self.program.name} is not running, or does not answer"

    def watch(self, on_exit: Callable[["Daemon"], None] | None) -> None:
        """Learn at once that it has ended, though it is not our child. None stops that."""
        loop = asyncio.get_running_loop()
        if self._pidfd is not None:
            loop.remove_reader(self._pidfd)
            os.close(self._pidfd)
            self._pidfd = None
        if on_exit and self.pid:
            try:
                self._pidfd = os.pidfd_open(self.pid)
            except ProcessLookupError:
                raise Failure(f"its daemon, process {self.pid}, has just ended") from None
            loop.add_reader(self._pidfd, on_exit, self)
