"""The verb that counts the kernel's tracked connections by zone."""

import os
import socket
import struct
from collections import Counter
from collections.abc import Iterator

from dpagent.privileged.context import default

_NETFILTER = 12
_MESSAGE, _ATTRIBUTE = struct.Struct("=IH10x4x"), struct.Struct("=HH")
_ERROR, _DONE = 2, 3
# A request to dump the connections of every family.
_DUMP = struct.pack("=IHH8x4x", _MESSAGE.size, 0x101, 0x301)
_ZONE = 18
_BUFFER = 1 << 16


def _zone(data: bytes, start: int, end: int) -> int:
    while start < end:
        size, kind = _ATTRIBUTE.unpack_from(data, start)
        if kind == _ZONE:
            return int.from_bytes(data[start + _ATTRIBUTE.size : start + size])
        start += size + -size % 4
    return 0


def _zones(netlink: socket.socket) -> Iterator[int]:
    """pyroute2 would decode all of each connection, which takes a hundred times as long."""
    netlink.send(_DUMP)
    while data := netlink.recv(_BUFFER):
        start = 0
        while start < len(data):
            size, kind = _MESSAGE.unpack_from(data, start)
            if kind == _DONE:
                return
            if kind == _ERROR:
                [number] = struct.unpack_from("=i", data, start + _MESSAGE.size - 4)
                raise OSError(-number, os.strerror(-number))
            yield _zone(data, start + _MESSAGE.size, start + size)
            start += size


@default.entrypoint
def connections_by_zone() -> list[tuple[int, int]]:
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETFILTER) as netlink:
        return list(Counter(_zones(netlink)).items())
