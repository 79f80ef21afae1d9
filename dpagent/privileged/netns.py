"""Named network namespaces that carry our mark. For use inside verbs."""

import contextlib
import errno
import os
import socket
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from dpagent.common import linux
from dpagent.common.errors import Failure
from dpagent.privileged import dumps

FOLDER = Path("/run/netns")
# Neutron's agents use the same names, so ownership goes by this alias on the loopback device.
_MARK = "dpagent-1"
_LOOPBACK = 1
_GET_LINKS, _ALIAS = 18, 20
_INDEX_OF_LINK = struct.Struct(f"={dumps.HEADER.size + 4}xi")
# The devices that a loaded tunnel module puts into every namespace.
_FALLBACK_KINDS = {"erspan", "gre", "gretap", "ip6gre", "ip6tnl", "ipip", "sit", "vti", "vti6"}


@contextlib.contextmanager
def refusals_as_failures() -> Iterator[None]:
    # A host with no namespaces never pays for this import.
    from pyroute2 import NetlinkError

    try:
        yield
    except NetlinkError as error:
        raise Failure(f"the kernel refused a change to the network: {error.args[-1]}") from None


@contextlib.contextmanager
def netlink() -> Iterator[Any]:
    """A netlink socket in the calling thread's namespace."""
    from pyroute2 import IPRoute

    with refusals_as_failures(), IPRoute(groups=0) as ip:
        yield ip


def inside(name: str) -> contextlib.AbstractContextManager[None]:
    return linux.entered("net", FOLDER / name)


def is_live(name: str) -> bool:
    """A file may outlive its namespace, after a crash or when /run is not cleared."""
    if (FOLDER / name).is_symlink():
        return False
    try:
        with inside(name):
            return True
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.EINVAL):
            return False
        raise


def _is_marked() -> bool:
    """Every verb asks, and to decode the whole of a link would cost more than most verbs do."""
    alias = struct.pack("=HH", 4 + len(_MARK) + 1, _ALIAS) + _MARK.encode() + b"\0"
    links = dumps.dump(socket.NETLINK_ROUTE, _GET_LINKS)
    return alias in next(each for each in links if _INDEX_OF_LINK.unpack_from(each) == (_LOOPBACK,))


def is_ours(name: str) -> bool:
    if not is_live(name):
        return False
    with inside(name):
        return _is_marked()


@contextlib.contextmanager
def inside_own(name: str) -> Iterator[None]:
    """Enter a namespace of ours. Any other is refused."""
    if is_live(name):
        with inside(name):
            if _is_marked():
                yield
                return
    raise Failure(f"namespace {name} is not the agent's")


@contextlib.contextmanager
def own(name: str) -> Iterator[Any]:
    """Like `inside_own`, with a netlink socket."""
    with inside_own(name), netlink() as ip:
        yield ip


def mark(ip: Any) -> None:
    ip.link("set", index=_LOOPBACK, ifalias=_MARK, state="up")


def ensure(name: str) -> None:
    """Create the namespace, or adopt an empty one. Anyone else's is refused."""
    if not is_live(name):
        _create(FOLDER / name)
    elif not is_ours(name):
        with inside(name), netlink() as ip:
            kinds = {link.get(("linkinfo", "kind")) for link in ip.link("dump") if link["index"] != _LOOPBACK}
            if kinds - _FALLBACK_KINDS:
                raise Failure(
                    f"namespace {name} exists and belongs to something else; stop that, and delete it"
                )
            mark(ip)


def _create(path: Path) -> None:
    # pyroute2 would fork for this, which is unsafe beside threads, and would name it before it is marked.
    FOLDER.mkdir(mode=0o755, exist_ok=True)
    try:
        linux.mount("", FOLDER, linux.MS_SHARED | linux.MS_REC)
    except OSError:
        linux.mount(str(FOLDER), FOLDER, linux.MS_BIND | linux.MS_REC)
        linux.mount("", FOLDER, linux.MS_SHARED | linux.MS_REC)
    path.unlink(missing_ok=True)
    os.close(os.open(path, os.O_RDONLY | os.O_CREAT | os.O_EXCL, 0))
    with linux.returning_to_own("net"):
        linux.unshare(linux.CLONE_NEWNET)
        with netlink() as ip:
            mark(ip)
        linux.mount("/proc/thread-self/ns/net", path, linux.MS_BIND)


def remove(name: str) -> None:
    """Remove our namespace, or a dead file of its name. Anyone else's stays."""
    if is_ours(name):
        linux.unmount(FOLDER / name)
    if not is_live(name):
        (FOLDER / name).unlink(missing_ok=True)
