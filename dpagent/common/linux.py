"""The namespace system calls that Python 3.11's `os` lacks. They act on the calling thread alone."""

import contextlib
import ctypes
import os
import socket
import struct
from collections.abc import Iterator, Sequence
from pathlib import Path

from dpagent.common.files import opened

_SO_ATTACH_FILTER = 26
CLONE_NEWNS = 0x0002_0000
CLONE_NEWNET = 0x4000_0000
MS_BIND = 0x1000
MS_REC = 0x4000
MS_SLAVE = 0x8_0000
MS_SHARED = 0x10_0000
_MNT_DETACH = 2
_UMOUNT_NOFOLLOW = 8

_libc = ctypes.CDLL(None, use_errno=True)


def _check(result: int, what: str) -> None:
    if result:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code), what)


def unshare(flags: int) -> None:
    _check(_libc.unshare(flags), "unshare")


def mount(source: str, target: Path | str, flags: int, kind: str = "none", options: str = "") -> None:
    arguments = os.fsencode(source), os.fsencode(target), kind.encode(), ctypes.c_ulong(flags)
    _check(_libc.mount(*arguments, options.encode()), f"mount {target}")


def unmount(target: Path) -> None:
    _check(_libc.umount2(os.fsencode(target), _MNT_DETACH | _UMOUNT_NOFOLLOW), f"umount {target}")


@contextlib.contextmanager
def returning_to_own(kind: str) -> Iterator[None]:
    """Put the thread back into its present namespace of this kind afterwards."""
    with opened(f"/proc/thread-self/ns/{kind}", os.O_RDONLY) as home:
        try:
            yield
        finally:
            _check(_libc.setns(home, 0), "setns")


@contextlib.contextmanager
def entered(kind: str, path: Path | str) -> Iterator[None]:
    """Sockets and children made inside this block stay in the namespace at `path`."""
    with returning_to_own(kind), opened(path, os.O_RDONLY) as target:
        _check(_libc.setns(target, 0), str(path))
        yield


def attach_filter(target: socket.socket, program: Sequence[tuple[int, int, int, int]]) -> None:
    """Takes the instructions of a classic BPF program."""
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in program))
    target.setsockopt(
        socket.SOL_SOCKET, _SO_ATTACH_FILTER, struct.pack("HP", len(program), ctypes.addressof(code))
    )


def is_busy(pid: int) -> bool:
    """Whether a process runs, or waits only for a CPU or a disk."""
    try:
        with open(f"/proc/{pid}/stat", "rb", buffering=0) as file:
            return file.read().rpartition(b")")[2].split()[:1] in ([b"R"], [b"D"])
    except OSError:
        return False
