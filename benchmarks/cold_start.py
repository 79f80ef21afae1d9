"""What a start costs a whole host: the agents, and all that they run."""

import contextlib
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from dpagent.lab.host import Host
from dpagent.lab.waiting import wait_for

_SECONDS = 1800


class Costs(NamedTuple):
    seconds: float
    cpu_seconds: float
    megabytes: float


def _processes(host: Host) -> set[Path]:
    """All that run on the host, in its routers' namespaces too."""
    spaces = {os.stat(path).st_ino for path in (Path(host.netns), *host.path("/run/netns").glob("*"))}
    found = set()
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if os.stat(process / "ns/net").st_ino in spaces:
                found.add(process)
    return found


def _read(path: Path) -> str:
    with contextlib.suppress(OSError):
        return path.read_text()
    return ""


def count_running(host: Host, program: str) -> int:
    return sum(_read(each / "comm") == f"{program}\n" for each in _processes(host))


def cold_start(start: Callable[[], object], host: Host, is_done: Callable[[], bool]) -> Costs:
    """The CPU includes that of commands which have ended."""
    earlier, started = _processes(host), time.monotonic()
    start()
    wait_for("the start", is_done, _SECONDS, 0.5)
    seconds, new = time.monotonic() - started, _processes(host) - earlier
    ticks = sum(
        int(field) for each in new for field in _read(each / "stat").rpartition(")")[2].split()[11:15]
    )
    lines = (line.split() for each in new for line in _read(each / "smaps_rollup").splitlines())
    kilobytes = sum(int(line[1]) for line in lines if line[0] == "Pss:")
    return Costs(seconds, ticks / os.sysconf("SC_CLK_TCK"), kilobytes / 1024)
