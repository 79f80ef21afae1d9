"""Netlink's lists of what the calling thread's namespace has, as bytes. For use inside verbs.

pyroute2's own requests decode every message, which takes half a second for 2,000 routes. Given the bytes, a
caller need decode only those messages that it has not seen before.
"""

import os
import socket
import struct
from collections.abc import Iterator

# Length, type, flags, sequence number and sender.
HEADER = struct.Struct("=IHHII")
_REQUEST_A_DUMP = 0x301
_ERROR, _DONE = 2, 3
# The kernel sends no more at a time.
_BUFFER_BYTES = 1 << 15


def dump(protocol: int, request: int, selection: bytes = bytes(4)) -> Iterator[bytes]:
    """Each message has a header that says only its length and type, so it is the same from dump to dump."""
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, protocol) as kernel:
        kernel.send(HEADER.pack(HEADER.size + len(selection), request, _REQUEST_A_DUMP, 0, 0) + selection)
        while True:
            data, at = kernel.recv(_BUFFER_BYTES), 0
            while at < len(data):
                length, kind, *_ = HEADER.unpack_from(data, at)
                body = data[at + HEADER.size : at + length]
                if kind in (_ERROR, _DONE):
                    if code := -struct.unpack_from("=i", body)[0]:
                        raise OSError(code, os.strerror(code))
                    return
                yield HEADER.pack(length, kind, 0, 0, 0) + body
                at += length + -length % 4
