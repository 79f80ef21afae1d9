"""The verbs that ask whether peers and gateways answer. One sends a batch, and the other reads its answers.

The sockets stay here in between, so that no thread waits, and the agent never holds the host's raw socket.
"""

import contextlib
import secrets
import socket
import struct
from collections.abc import Iterator, Sequence
from ipaddress import IPv4Address, IPv6Address, ip_address
from typing import NamedTuple

from dpagent.common import linux
from dpagent.common.errors import Failure
from dpagent.privileged import netns
from dpagent.privileged.checks import MAC, checked
from dpagent.privileged.context import default

_MOST_AT_ONCE, _LARGEST = 20, 0xFFFF
_ECHO = struct.Struct("!BBHHH")
_SEND_BUFFER, _RECEIVE_BUFFER, _BUFFER_BYTES = 32, 33, 1 << 21
# With `PROBE`, the packet may not be fragmented, and what the kernel has learnt of the path is ignored.
_MTU_DISCOVER = {4: (socket.IPPROTO_IP, 10), 6: (socket.IPPROTO_IPV6, 23)}
_FRAGMENT, _PROBE = 0, 3
_ARP, _IPV6 = 0x0806, 0x86DD
_SOLICITATION, _ADVERT = 135, 136
# The instructions of classic BPF.
_LOAD_WORD, _LOAD_HALF, _SKIP_IP_HEADER, _LOAD_HALF_BEHIND_IT = 0x20, 0x28, (0xB1, 0, 0, 0), 0x48


class Ping(NamedTuple):
    address: str
    # Of the whole IP packet.
    size: int


class Solicitation(NamedTuple):
    """An ARP request or a neighbour solicitation, from a router's namespace."""

    namespace: str
    device: str
    from_mac: str
    from_address: str
    # If it is empty, everyone is asked.
    to_mac: str
    address: str


def _checksum(data: bytes) -> bytes:
    """The sum of 16-bit words with their carries is the remainder of all of them as one number."""
    return (-int.from_bytes(data + bytes(len(data) % 2)) % 0xFFFF).to_bytes(2)


def _take_only(source: socket.socket, loading: Sequence[tuple[int, int, int, int]], value: int) -> None:
    """Others' traffic must not crowd the answers out."""
    linux.attach_filter(source, [*loading, (0x15, 0, 1, value), (0x06, 0, 0, 128), (0x06, 0, 0, 0)])


def _waiting(source: socket.socket) -> Iterator[bytes]:
    with contextlib.suppress(OSError):
        for _ in range(10 * _MOST_AT_ONCE):
            yield source.recv(128)


class _Pings:
    def __init__(self, local_ip: str, dont_fragment: bool, pings: Sequence[Ping]) -> None:
        self._count, self._version = len(pings), ip_address(local_ip).version
        self._id = 1 + secrets.randbelow(0xFFFF)
        is_old = self._version == 4
        family, protocol = (
            (socket.AF_INET, socket.IPPROTO_ICMP) if is_old else (socket.AF_INET6, socket.IPPROTO_ICMPV6)
        )
        self._socket = own = socket.socket(family, socket.SOCK_RAW | socket.SOCK_NONBLOCK, protocol)
        loading = [_SKIP_IP_HEADER, (_LOAD_HALF_BEHIND_IT, 0, 0, 4)] if is_old else [(_LOAD_HALF, 0, 0, 4)]
        _take_only(own, loading, self._id)
        own.setsockopt(*_MTU_DISCOVER[self._version], _PROBE if dont_fragment else _FRAGMENT)
        try:
            for option in (_SEND_BUFFER, _RECEIVE_BUFFER):
                with contextlib.suppress(PermissionError):
                    own.setsockopt(socket.SOL_SOCKET, option, _BUFFER_BYTES)
            own.bind((local_ip, 0))
        except OSError:
            # A host that lacks its own address can't say anything of others.
            own.close()
            return
        for number, (address, size) in enumerate(pings):
            # No route, or too large for the device: either is a miss like any other.
            with contextlib.suppress(OSError):
                own.sendto(self._request(number, min(size, _LARGEST)), (str(ip_address(address)), 0))

    def _request(self, number: int, size: int) -> bytes:
        kind, ip_header = (8, 20) if self._version == 4 else (128, 40)
        head, filler = _ECHO.pack(kind, 0, 0, self._id, number), bytes(max(size - ip_header - _ECHO.size, 0))
        # The filler adds nothing to the sum. The kernel does IPv6's.
        return head[:2] + (_checksum(head) if self._version == 4 else bytes(2)) + head[4:] + filler

    def answers(self) -> list[bool | None]:
        if self._socket.fileno() < 0:
            return [None] * self._count
        answered = set()
        with self._socket:
            for packet in _waiting(self._socket):
                start, reply = (4 * (packet[0] & 0xF), 0) if self._version == 4 else (0, 129)
                with contextlib.suppress(struct.error):
                    kind, _, _, own_id, number = _ECHO.unpack_from(packet, start)
                    if (kind, own_id) == (reply, self._id):
                        answered.add(number)
        return [number in answered for number in range(self._count)]


def _octets(mac: str) -> bytes:
    return bytes.fromhex(checked(MAC, mac).replace(":", ""))


def _arp_request(own: bytes, source: IPv4Address, to: bytes, target: IPv4Address) -> bytes:
    head = struct.pack("!HHHBBH", _ARP, 1, 0x0800, 6, 4, 1)
    return (to or b"\xff" * 6) + own + head + own + source.packed + bytes(6) + target.packed


def _neighbour_solicitation(own: bytes, source: IPv6Address, to: bytes, target: IPv6Address) -> bytes:
    group = IPv6Address("ff02::1:ff00:0").packed[:13] + target.packed[13:]
    ends = source.packed + (target.packed if to else group)
    body = bytes([_SOLICITATION]) + bytes(7) + target.packed + b"\1\1" + own
    checksum = _checksum(ends + struct.pack("!II", len(body), socket.IPPROTO_ICMPV6) + body)
    head = struct.pack("!HIHBB", _IPV6, 6 << 28, len(body), socket.IPPROTO_ICMPV6, 255)
    return (to or b"\x33\x33" + group[12:]) + own + head + ends + body[:2] + checksum + body[4:]


class _Solicited:
    def __init__(self, asked: Solicitation) -> None:
        # A host with no router never pays for this import.
        from dpagent.privileged import router

        device = checked(router.kind_of(asked.namespace).device, asked.device)
        own, to = _octets(asked.from_mac), _octets(asked.to_mac) if asked.to_mac else b""
        target = ip_address(asked.address)
        # Where an answer has its type, and the last four bytes of the address that it is about.
        if isinstance(target, IPv4Address):
            frame = _arp_request(own, IPv4Address(asked.from_address), to, target)
            ethertype, self._type_at, self._answer, address_at = _ARP, 21, b"\2", 28
        else:
            frame = _neighbour_solicitation(own, IPv6Address(asked.from_address), to, target)
            ethertype, self._type_at, self._answer, address_at = _IPV6, 54, bytes([_ADVERT]), 74
        self._socket: socket.socket | None = None
        # The router may have just gone.
        with contextlib.suppress(OSError), netns.inside(asked.namespace), contextlib.ExitStack() as stack:
            link = stack.enter_context(
                socket.socket(socket.AF_PACKET, socket.SOCK_RAW | socket.SOCK_NONBLOCK)
            )
            _take_only(link, [(_LOAD_WORD, 0, 0, address_at)], int.from_bytes(target.packed[-4:]))
            link.bind((device, ethertype))
            link.send(frame)
            self._socket = link
            stack.pop_all()

    def answer(self) -> str | None:
        if not self._socket:
            return None
        with self._socket:
            answers = (
                each for each in _waiting(self._socket) if each[self._type_at :].startswith(self._answer)
            )
            return next(answers, b"")[6:12].hex(":")


_pings: list[_Pings] = []
_solicited: list[_Solicited] = []


@default.entrypoint
def send(local_ip: str, dont_fragment: bool, pings: Sequence[Ping], asked: Sequence[Solicitation]) -> None:
    if len(pings) + len(asked) > _MOST_AT_ONCE:
        raise Failure(f"the privileged helper sends at most {_MOST_AT_ONCE} probes at once")
    _collect()
    if pings:
        _pings.append(_Pings(local_ip, dont_fragment, pings))
    _solicited.extend(_Solicited(Solicitation(*each)) for each in asked)


@default.entrypoint
def collect() -> tuple[list[bool | None], list[str | None]]:
    """Whether each ping was answered, and each solicited MAC or nothing. None is for what was not sent."""
    return _collect()


def _collect() -> tuple[list[bool | None], list[str | None]]:
    found = [echo for each in _pings for echo in each.answers()], [each.answer() for each in _solicited]
    _pings.clear()
    _solicited.clear()
    return found
