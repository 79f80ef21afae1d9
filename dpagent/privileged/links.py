"""The veth pairs that plug a namespace into the switch. For use inside verbs."""

import array
import contextlib
import fcntl
import os
import re
import secrets
import socket
import string
import struct
from collections.abc import Container, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from dpagent.common.errors import Failure
from dpagent.common.files import opened
from dpagent.privileged import netns

INNER_DEVICE, LOOPBACK = "eth0", "lo"

_LONGEST_NAME = 15
# A router's prefix leaves room for only three, so hex digits would repeat a name too often.
_LETTERS = string.ascii_lowercase + string.digits
_SIOCETHTOOL = 0x8946
_SET_TX_CHECKSUM = 0x17
IFF_UP, _IFF_NOARP = 0x1, 0x80


class Pair(NamedTuple):
    inner: str
    # The outer end's name starts with it.
    prefix: str
    mac: str
    mtu: int
    is_shared: bool = False


def find(ip: Any, name: str) -> Any:
    try:
        index = socket.if_nametoindex(name)
    except OSError:
        return None
    return ip.link("get", index=index)[0]


def sysctl(name: str, value: int) -> None:
    path = Path("/proc/sys/net", name)
    try:
        # A kernel without IPv6 lacks that half of the settings.
        with contextlib.suppress(FileNotFoundError):
            if path.read_text().strip() != str(value):
                path.write_text(str(value))
    except OSError as error:
        raise Failure(f"can't set {path} to {value}: {error.strerror}") from None


def compute_checksums(device: str) -> None:
    """The userspace datapath would deliver an offloaded checksum unfilled."""
    command = array.array("I", [_SET_TX_CHECKSUM, 0])
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as control:
        fcntl.ioctl(control, _SIOCETHTOOL, struct.pack("16sP16x", device.encode(), command.buffer_info()[0]))


def remove(ip: Any, pattern: re.Pattern[str], spare: Container[str] = ()) -> None:
    """The veths whose names start with a match, in the namespace of both `ip` and the calling thread."""
    for index, name in socket.if_nameindex():
        link = pattern.match(name) and name not in spare and find(ip, name)
        if link and link.get(("linkinfo", "kind")) == "veth":
            ip.link("del", index=index)


def ensure(
    namespace: str, pattern: re.Pattern[str], pairs: Sequence[Pair], spare: Iterable[str]
) -> dict[str, str]:
    """Of the devices that match, leaves only these and `spare`. Returns the name of each pair's outer end."""
    with netns.own(namespace) as inside:
        # Its loopback device may have been set down.
        netns.mark(inside)
        remove(inside, pattern, {*spare, *(pair.inner for pair in pairs)})
        inner = {pair: find(inside, pair.inner) for pair in pairs}
    with netns.netlink() as outside:
        outer = {pair.inner: _outer_end(outside, namespace, pair, link) for pair, link in inner.items()}
    with netns.own(namespace) as inside:
        for pair, link in inner.items():
            compute_checksums(pair.inner)
            # The kernel must give a standby no address of its own accord.
            sysctl(f"ipv6/conf/{pair.inner}/addr_gen_mode", int(pair.is_shared))
            sysctl(f"ipv6/conf/{pair.inner}/autoconf", int(not pair.is_shared))
            if (
                not link
                or (link.get("address"), link.get("mtu")) != (pair.mac, pair.mtu)
                or not link["flags"] & IFF_UP
            ):
                inside.link(
                    "set", index=socket.if_nametoindex(pair.inner), address=pair.mac, mtu=pair.mtu, state="up"
                )
    return outer


def _outer_end(ip: Any, namespace: str, pair: Pair, inner: Any) -> str:
    if inner is None:
        remove(ip, re.compile(pair.prefix))
        name = add(ip, netns.FOLDER / namespace, pair)
    elif not (name := dict(socket.if_nameindex()).get(inner.get("link"), "")).startswith(pair.prefix):
        raise Failure(f"namespace {namespace} is plugged into something else; stop that, and delete it")
    raise_outer_end(ip, name, pair.mtu, inner and find(ip, name))
    return name


def add(ip: Any, namespace: Path, pair: Pair) -> str:
    """Returns the outer end's name."""
    # The userspace datapath stays bound to a deleted device, even when another takes its name.
    name = pair.prefix + "".join(secrets.choice(_LETTERS) for _ in range(len(pair.prefix), _LONGEST_NAME))
    with opened(namespace, os.O_RDONLY) as target:
        ip.link("add", ifname=name, kind="veth", peer={"ifname": pair.inner, "net_ns_fd": target})
    return name


def raise_outer_end(ip: Any, name: str, mtu: int, link: Any = None) -> None:
    compute_checksums(name)
    # Under the userspace datapath, the host's own stack hears this device too.
    sysctl(f"ipv6/conf/{name}/disable_ipv6", 1)
    sysctl(f"ipv4/conf/{name}/forwarding", 0)
    sysctl(f"ipv4/conf/{name}/rp_filter", 1)
    if not link or link.get("mtu") != mtu or not link["flags"] & IFF_UP:
        flags = IFF_UP | _IFF_NOARP
        ip.link("set", index=socket.if_nametoindex(name), mtu=mtu, flags=flags, change=flags)
