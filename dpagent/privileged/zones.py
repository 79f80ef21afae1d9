"""The verb that counts the kernel's tracked connections by zone."""

import struct
from collections import Counter

from dpagent.privileged import dumps
from dpagent.privileged.context import default

_NETFILTER, _GET_CONNECTIONS, _ZONE = 12, 0x101, 18
# Its size and its type.
_ATTRIBUTE = struct.Struct("=HH")
_FIRST_ATTRIBUTE = dumps.HEADER.size + 4


def _zone(connection: bytes) -> int:
    start = _FIRST_ATTRIBUTE
    while start < len(connection):
        size, kind = _ATTRIBUTE.unpack_from(connection, start)
        if kind == _ZONE:
            return int.from_bytes(connection[start + _ATTRIBUTE.size : start + size])
        start += size + -size % 4
    return 0


@default.entrypoint
def connections_by_zone() -> list[tuple[int, int]]:
    return list(Counter(map(_zone, dumps.dump(_NETFILTER, _GET_CONNECTIONS))).items())
