"""Watching a segment's DHCPv6 clients, for the two things that dnsmasq can't be told to do."""

import asyncio
import contextlib
import socket
from collections.abc import Awaitable, Callable

from dpagent.dhcp import dhcpv6
from dpagent.host.worker import Worker

_LONGEST_DATAGRAM = 2048
# A client that is left out asks again.
_MOST_WAITING = 64
_SECONDS_BETWEEN_BATCHES = 0.2

# By their addresses.
Solicitors = dict[str, dhcpv6.Identity]


class Watch:
    """It answers releases itself, and calls `make_room` for the clients that ask for addresses."""

    def __init__(self, name: str, make_room: Callable[[Solicitors], Awaitable[None]]) -> None:
        # The device on the switch that the socket was opened for.
        self.device: str | None = None
        self._socket: socket.socket | None = None
        self._waiting: Solicitors = {}
        self._make_room = make_room
        self._worker = Worker(name, self._pass, lambda: None)

    def start(self, opened: socket.socket, device: str) -> None:
        self.stop()
        self._socket, self.device = opened, device
        opened.setblocking(False)
        asyncio.get_running_loop().add_reader(opened, self._read, opened)

    def stop(self) -> None:
        if self._socket:
            asyncio.get_running_loop().remove_reader(self._socket)
            self._socket.close()
        self._socket, self.device, self._waiting = None, None, {}

    def _read(self, opened: socket.socket) -> None:
        with contextlib.suppress(OSError):
            datagram, sender = opened.recvfrom(_LONGEST_DATAGRAM)
            if reply := dhcpv6.acknowledgement(datagram):
                opened.sendto(reply, sender)
            elif (identity := dhcpv6.solicitor(datagram)) and len(self._waiting) < _MOST_WAITING:
                self._waiting[sender[0].partition("%")[0]] = identity
                self._worker.request()

    async def _pass(self) -> None:
        # The pause also lets dnsmasq look the client up, which is how we learn its MAC.
        await asyncio.sleep(_SECONDS_BETWEEN_BATCHES)
        batch, self._waiting = self._waiting, {}
        if batch:
            await self._make_room(batch)
