"""Named network namespaces that carry our mark. For use inside verbs."""

import contextlib
import errno
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from dpagent.common import linux
from dpagent.common.errors import Failure

FOLDER = Path("/run/netns")
# Neutron's agents use the same names, so ownership goes by this alias on the loopback device.
_MARK = "dpagent-1"
_LOOPBACK = 1
# The devices that a loaded tunnel module puts into every namespace.
_FALLBACK_KINDS = {"erspan", "gre", "gretap", "ip6gre", "ip6tnl", "ipip", "sit", "vti", "vti6"}


@contextlib.contextmanager
def netlink() -> Iterator[Any]:
    """A netlink socket in the calling thread's namespace."""
    # A host with no namespaces never pays for this import.
    from pyroute2 import IPRoute, NetlinkError

    try:
        with IPRoute(groups=0) as socket:
            yield socket
    except NetlinkError as error:
        raise Failure(f"the kernel refused a change to the network: {error.args[-1]}") from None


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


def _is_marked(ip: Any) -> bool:
    return bool(ip.link("get", index=_LOOPBACK)[0].get("ifalias") == _MARK)


def is_ours(name: str) -> bool:
    if not is_live(name):
        return False
    with inside(name), netlink() as ip:
        return _is_marked(ip)


@contextlib.contextmanager
def own(name: str) -> Iterator[Any]:
    """Enter a namespace of ours, with a netlink socket in it. Any other is refused."""
    if is_live(name):
        with inside(name), netlink() as ip:
            if _is_marked(ip):
                yield ip
                return
    raise Failure(f"namespace {name} is not the agent's")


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
