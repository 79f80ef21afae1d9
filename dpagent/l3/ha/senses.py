"""What the agent can see and ask from inside an HA router's namespace. It all runs on the loop."""

import asyncio
import contextlib
import socket
import struct
from collections.abc import Awaitable, Callable, Collection, Iterator, Sequence
from ipaddress import IPv4Address

from dpagent.l3.ha.render import Probe
from dpagent.privileged.ha import ASKING_PORT, Vrrp

_NEW_ADDRESS, _DELETED_ADDRESS = 20, 21
_NETLINK_HEAD = struct.Struct("=IH10x")
_DUMP_ADDRESSES = struct.pack("=IHH8xB7x", 24, 22, 0x301, socket.AF_INET)
_LOCAL_ADDRESS = struct.pack("=HH", 8, 2)
_ARP_REQUEST = struct.pack("!HHHBBH", 0x0806, 1, 0x0800, 6, 4, 1)
# By IP protocol: VRRP itself, and VRRP behind an authentication header.
_ADVERT_OFFSETS = {bytes([112]): 20, bytes([51]): 44}
_ARE_YOU_ABLE, _YES, _NO = b"able?", b"yes", b"no"
# A flood must not keep the loop reading.
_MOST_AT_ONCE = 512


def _waiting(source: socket.socket) -> Iterator[tuple[bytes, tuple[str, ...]]]:
    with contextlib.suppress(OSError):
        for _ in range(_MOST_AT_ONCE):
            yield source.recvfrom(2048)


def _advert(packet: bytes) -> bytes:
    """The VRRP message in an IPv4 packet, or nothing."""
    start = _ADVERT_OFFSETS.get(packet[9:10])
    return packet[start:] if start else b""


def _octets(mac: str) -> bytes:
    return bytes.fromhex(mac.replace(":", ""))


class Senses:
    """`sockets` come from `open_ha_sockets`. `is_able` answers a peer that wants to hand over."""

    def __init__(
        self,
        sockets: Sequence[socket.socket],
        vrrp: Vrrp,
        on_change: Callable[[bool], None],
        is_able: Callable[[], Awaitable[bool]],
    ) -> None:
        self.is_master = False
        self._sockets = self._events, self._arp, self._adverts, self._questions = sockets
        self._vrrp = vrrp
        self._on_change = on_change
        self._is_able = is_able
        self._macs: dict[Probe, bytes] = {}
        self._listeners: list[dict[tuple[str, bytes], bytes]] = []
        self._answers: dict[IPv4Address, bool] = {}
        self._answering: asyncio.Task[None] | None = None
        self._loop = asyncio.get_running_loop()
        for each in sockets:
            each.setblocking(False)
        self._loop.add_reader(self._events, self._read_events)
        self._loop.add_reader(self._questions, self._read_questions)
        self._events.send(_DUMP_ADDRESSES)
        self._read_events()

    def close(self) -> None:
        if self._answering:
            self._answering.cancel()
        for each in self._sockets:
            self._loop.remove_reader(each)
            each.close()

    def _read_events(self) -> None:
        """The master is whoever has the address that VRRP advertises."""
        was_master, own = self.is_master, _LOCAL_ADDRESS + self._vrrp.virtual_address.ip.packed
        while True:
            try:
                data = self._events.recv(1 << 16)
            except BlockingIOError:
                break
            except OSError:
                # Events were lost.
                self.is_master = False
                with contextlib.suppress(OSError):
                    self._events.send(_DUMP_ADDRESSES)
                continue
            while data:
                size, kind = _NETLINK_HEAD.unpack_from(data)
                if kind in (_NEW_ADDRESS, _DELETED_ADDRESS) and own in data[:size]:
                    self.is_master = kind == _NEW_ADDRESS
                data = data[size:]
        if self.is_master != was_master:
            self._on_change(self.is_master)

    async def answered(self, probes: Collection[Probe], seconds: float) -> set[Probe]:
        """Each is asked as by a host with no address yet, so that no neighbour learns anything from it."""
        self._read_replies()
        replies: dict[tuple[str, bytes], bytes] = {}
        self._listeners.append(replies)
        try:
            for probe in probes:
                own = _octets(probe.from_mac)
                target = _octets(probe.to_mac) if probe.to_mac else self._macs.pop(probe, b"\xff" * 6)
                frame = target + own + _ARP_REQUEST + own + bytes(10) + probe.address.packed
                with contextlib.suppress(OSError):
                    self._arp.sendto(frame, (probe.device, 0))
            await asyncio.sleep(seconds)
            self._read_replies()
        finally:
            self._listeners = [each for each in self._listeners if each is not replies]
        found = {probe: mac for probe in probes if (mac := replies.get((probe.device, probe.address.packed)))}
        self._macs |= found
        return set(found)

    def _read_replies(self) -> None:
        for frame, (device, *_) in _waiting(self._arp):
            for replies in self._listeners:
                replies[device, frame[28:32]] = frame[22:28]

    async def hears_a_master(self, seconds: float) -> bool:
        def heard() -> bool:
            adverts = [_advert(packet) for packet, _ in _waiting(self._adverts)]
            # One with a priority of 0 is leaving.
            return self._vrrp.group in {each[1] for each in adverts if len(each) > 2 and each[2]}

        heard()
        deadline = self._loop.time() + seconds
        while self._loop.time() < deadline:
            await asyncio.sleep(0.1)
            if heard():
                return True
        return False

    async def ask_if_able(self, peers: Collection[IPv4Address], seconds: float) -> dict[IPv4Address, bool]:
        """Only a running dpagent answers."""
        answers = self._answers = {}
        deadline = self._loop.time() + seconds
        while self._loop.time() < deadline and (silent := set(peers) - answers.keys()):
            for peer in silent:
                with contextlib.suppress(OSError):
                    self._questions.sendto(_ARE_YOU_ABLE, (str(peer), ASKING_PORT))
            await asyncio.sleep(0.1)
        return {peer: answers[peer] for peer in peers if peer in answers}

    def _read_questions(self) -> None:
        for data, sender in _waiting(self._questions):
            if data in (_YES, _NO):
                self._answers[IPv4Address(sender[0])] = data == _YES
            elif data == _ARE_YOU_ABLE and not (self._answering and not self._answering.done()):
                self._answering = asyncio.create_task(self._answer(sender))

    async def _answer(self, asker: tuple[str, ...]) -> None:
        answer = _YES if await self._is_able() else _NO
        with contextlib.suppress(OSError):
            self._questions.sendto(answer, asker)
