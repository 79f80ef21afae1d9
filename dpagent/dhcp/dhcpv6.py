"""The little of DHCPv6 (RFC 8415) that the agent speaks beside dnsmasq. Pure."""

import struct
from collections.abc import Iterator
from typing import NamedTuple

from dpagent.privileged.guards import DIVERTED_PORT

_SERVER_PORT, _CLIENT_PORT = 547, 546
_SOLICIT, _REPLY, _RELEASE = 1, 7, 8
_CLIENT_ID, _SERVER_ID, _IA_NA, _ADDRESS, _STATUS = 1, 2, 3, 5, 13
_UDP, _OPTION = struct.Struct("!4H"), struct.Struct("!HH")


class Identity(NamedTuple):
    duid: bytes
    iaids: frozenset[int]


def _option(code: int, body: bytes) -> bytes:
    return _OPTION.pack(code, len(body)) + body


def _options(message: bytes) -> Iterator[tuple[int, bytes]]:
    start = 4
    while start + _OPTION.size <= len(message):
        code, length = _OPTION.unpack_from(message, start)
        start += _OPTION.size + length
        yield code, message[start - length : start]


def _message_for(port: int, datagram: bytes) -> bytes:
    is_for_it = len(datagram) >= _UDP.size + 4 and _UDP.unpack_from(datagram)[1] == port
    return datagram[_UDP.size :] if is_for_it else b""


def release(duid: bytes, server_duid: bytes, iaid: int, address: bytes) -> bytes:
    association = struct.pack("!I8x", iaid) + _option(_ADDRESS, address + bytes(8))
    identities = _option(_CLIENT_ID, duid) + _option(_SERVER_ID, server_duid)
    return bytes([_RELEASE, 0, 0, 1]) + identities + _option(_IA_NA, association)


def solicitor(datagram: bytes) -> Identity | None:
    """Who sent a UDP datagram, if it asks for addresses."""
    message = _message_for(_SERVER_PORT, datagram)
    options = list(_options(message)) if message[:1] == bytes([_SOLICIT]) else []
    duid = dict(options).get(_CLIENT_ID)
    iaids = frozenset(int.from_bytes(body[:4]) for code, body in options if code == _IA_NA)
    return Identity(duid, iaids) if duid and iaids else None


def acknowledgement(datagram: bytes) -> bytes | None:
    """The answer to a release or decline that the guard has kept from dnsmasq, less its checksum."""
    if not (message := _message_for(DIVERTED_PORT, datagram)):
        return None
    options = dict(_options(message))
    identities = b"".join(
        _option(code, options[code]) for code in (_CLIENT_ID, _SERVER_ID) if code in options
    )
    reply = bytes([_REPLY]) + message[1:4] + identities[:512] + _option(_STATUS, bytes(2))
    return _UDP.pack(_SERVER_PORT, _CLIENT_PORT, _UDP.size + len(reply), 0) + reply
