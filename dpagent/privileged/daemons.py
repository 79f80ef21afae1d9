"""Finding, starting and stopping processes. Daemons run confined, and outlive the agent. For inside verbs."""

import contextlib
import os
import pwd
import re
import select
import shutil
import signal
import stat
import subprocess
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO, NamedTuple

from oslo_config import cfg

from dpagent.common import linux
from dpagent.common.errors import Failure
from dpagent.common.files import opened
from dpagent.common.programs import SEARCH_PATH
from dpagent.privileged import netns

CAPABILITIES = "net_admin", "net_raw", "net_bind_service"
_SECONDS_TO_START, _SECONDS_TO_STOP, _SECONDS_TO_RUN = 20, 2, 60
_SECONDS_TO_APPEAR = 5
_LONGEST_COMPLAINT = 2000


class Process(NamedTuple):
    pid: int
    arguments: list[str]


def user() -> pwd.struct_passwd:
    name = cfg.CONF.daemon_user
    try:
        entry = pwd.getpwnam(name)
    except KeyError:
        raise Failure(f"daemon_user {name!r} does not exist; create that user") from None
    if entry.pw_uid == 0:
        raise Failure(f"daemon_user {name!r} is root; name an unprivileged user")
    return entry


def program(name: str, package: str) -> str:
    if path := shutil.which(name, path=SEARCH_PATH):
        return path
    raise Failure(f"{name} is not installed; install the package {package}")


def run(path: str, *arguments: str, feed: str = "") -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        [path, *arguments],
        input=feed,
        capture_output=True,
        errors="surrogateescape",
        env={"PATH": SEARCH_PATH},
        timeout=_SECONDS_TO_RUN,
        check=False,
    )


def read_proc(path: str) -> bytes:
    """Empty if it has gone. It is called for each namespace in each check, where pathlib would cost more."""
    try:
        with open(f"/proc/{path}", "rb", buffering=0) as file:
            return file.read()
    except OSError:
        return b""


def inspect(pid: int) -> Process:
    return Process(pid, os.fsdecode(read_proc(f"{pid}/cmdline")).split("\0")[:-1])


def everyone() -> Iterator[Process]:
    return (inspect(int(name)) for name in os.listdir("/proc") if name.isdigit())


def is_marked(process: Process, name: str, mark: str) -> bool:
    """`mark` is an argument that names a file in our state folder, which nobody else's daemon would."""
    return mark in process.arguments and os.path.basename(process.arguments[0]) == name


def find(name: str, mark: str) -> list[Process]:
    """A daemon and the workers that it forked, the daemon first."""
    found = {process.pid: process for process in everyone() if is_marked(process, name, mark)}

    def is_worker(pid: int) -> bool:
        return any(
            int(parent) in found for parent in re.findall(rb"\nPPid:\s*(\d+)", read_proc(f"{pid}/status"))
        )

    return [found[pid] for pid in sorted(sorted(found), key=is_worker)]


def send(pid: int, name: str, mark: str, number: signal.Signals, wait_seconds: float = 0) -> None:
    """Signal the process only if it still is that daemon, and wait this long for its end."""
    with contextlib.suppress(ProcessLookupError), contextlib.ExitStack() as stack:
        stack.callback(os.close, handle := os.pidfd_open(pid))
        if is_marked(inspect(pid), name, mark):
            signal.pidfd_send_signal(handle, number)
            exits = select.poll()
            exits.register(handle, select.POLLIN)
            exits.poll(wait_seconds * 1000)


def stop(name: str, mark: str) -> None:
    """Only the daemon is asked: dnsmasq's workers ignore SIGTERM."""
    for process in find(name, mark)[:1]:
        send(process.pid, name, mark, signal.SIGTERM, _SECONDS_TO_STOP)
        for left in find(name, mark):
            send(left.pid, name, mark, signal.SIGKILL, _SECONDS_TO_STOP)


@contextlib.contextmanager
def _opened_log(path: Path | None) -> Iterator[IO[bytes]]:
    """At its end. Others may own the folder, so no link that they planted is followed."""
    if path is None:
        with open(os.memfd_create("errors"), "w+b") as scratch:
            yield scratch
        return
    path.parent.mkdir(mode=0o755, parents=True, exist_ok=True)
    flags = os.O_RDWR | os.O_APPEND | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK
    with open(os.open(path, flags, 0o640), "a+b") as file:
        status = os.fstat(file.fileno())
        if not stat.S_ISREG(status.st_mode) or status.st_nlink != 1:
            raise Failure(f"the log {path} is not a plain file; remove it")
        yield file


def start(
    namespace: str,
    folder: Path,
    command: Sequence[str],
    *,
    feed: str = "",
    log: Path | None = None,
    directory: Path | None = None,
    capabilities: Sequence[str] = CAPABILITIES,
    forks: bool = True,
) -> None:
    """Run a command that forks into the background once it is ready, or else put it there at once.

    It gets to read `folder`, with `feed` as its standard input and `log` as its standard error.
    """
    account, kept = user(), ",+".join(["-all", *capabilities])
    # A program run from privsep would regain every capability.
    confined = [
        program("setpriv", "util-linux"),
        f"--reuid={account.pw_uid}",
        f"--regid={account.pw_gid}",
        "--clear-groups",
        "--no-new-privs",
        *(f"--{kind}={kept}" for kind in ("inh-caps", "ambient-caps", "bounding-set")),
        *([] if forks else [program("setsid", "util-linux"), "--fork"]),
        *command,
    ]

    def launch(errors: IO[bytes]) -> int:
        with netns.inside(namespace):
            _make_reachable(folder, account)
            return subprocess.run(
                confined,
                input=feed.encode(),
                stdout=subprocess.DEVNULL,
                # One that does not fork would never let go of it.
                stderr=errors if forks else subprocess.DEVNULL,
                cwd=directory,
                env={"PATH": SEARCH_PATH},
                start_new_session=True,
                umask=0o022,
                timeout=_SECONDS_TO_START,
                check=False,
            ).returncode

    # A thread of its own, since it may leave our mount namespace for good.
    with _opened_log(log) as errors, ThreadPoolExecutor(1) as thread:
        earlier = errors.tell()
        try:
            status = thread.submit(launch, errors).result()
        except subprocess.TimeoutExpired:
            raise Failure(f"{command[0]} did not start within {_SECONDS_TO_START} seconds") from None
        if status:
            complaint = os.pread(errors.fileno(), _LONGEST_COMPLAINT, earlier).decode(errors="replace")
            raise Failure(f"{command[0]} did not start: {' '.join(complaint.split()) or status}")


def await_process(name: str, mark: str) -> None:
    """For one that was put into the background before it ran."""
    deadline = time.monotonic() + _SECONDS_TO_APPEAR
    while not find(name, mark) and time.monotonic() < deadline:
        time.sleep(0.02)


def await_file(path: Path, name: str, mark: str) -> None:
    deadline = time.monotonic() + _SECONDS_TO_START
    pids: list[int] = []
    while not os.path.lexists(path):
        # It may fork once more on its way into the background.
        if not any(is_marked(inspect(pid), name, mark) for pid in pids):
            pids = [process.pid for process in find(name, mark)]
        if time.monotonic() > deadline or not pids:
            stop(name, mark)
            raise Failure(f"{name} did not start; the system log says why")
        time.sleep(0.005)


def _make_reachable(folder: Path, account: pwd.struct_passwd) -> None:
    """If a folder above is closed to the daemon's user, give this thread a view with only `folder` in it."""

    def is_closed(path: Path) -> bool:
        status = path.stat()
        if status.st_uid == account.pw_uid:
            return not status.st_mode & stat.S_IXUSR
        return not status.st_mode & (stat.S_IXGRP if status.st_gid == account.pw_gid else stat.S_IXOTH)

    closed = next(filter(is_closed, reversed(folder.parents)), None)
    if closed is None:
        return
    linux.unshare(linux.CLONE_NEWNS)
    linux.mount("", "/", linux.MS_SLAVE | linux.MS_REC)
    os.umask(0o022)
    with opened(folder, os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW) as original:
        linux.mount("tmpfs", closed, 0, "tmpfs", "mode=755,size=64k")
        folder.mkdir(parents=True)
        linux.mount(f"/proc/thread-self/fd/{original}", folder, linux.MS_BIND)


def hand_over(root: Path, relative: Path) -> None:
    """Let the daemon's user write one file below `root`, following no link that the caller planted."""
    account = user()
    with contextlib.ExitStack() as stack:
        descriptor = stack.enter_context(opened(root, os.O_RDONLY | os.O_DIRECTORY))
        for name in relative.parts:
            descriptor = stack.enter_context(
                opened(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, inside=descriptor)
            )
        status = os.fstat(descriptor)
        if not stat.S_ISREG(status.st_mode) or status.st_nlink != 1:
            raise Failure(f"{root / relative} is not a plain file; remove it")
        os.fchown(descriptor, account.pw_uid, account.pw_gid)
