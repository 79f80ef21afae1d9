"""An OpenFlow connection to a bridge's management socket."""

import asyncio
import itertools
import socket
import struct
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Self

from dpagent.common.files import socket_address
from dpagent.ovs import messages
from dpagent.ovs.codec import ofp
from dpagent.ovs.messages import HEADER, Message, PacketIn

_PEER_CREDENTIALS = struct.Struct("3i")
_REQUESTS_PER_WRITE = 200


class Channel:
    """`on_outside_change` is called when the flow monitor reports one, and when the connection ends."""

    def __init__(
        self,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
        on_outside_change: Callable[[], None],
    ) -> None:
        self.on_packet: Callable[[PacketIn], None] | None = None
        self._writer = writer
        self._on_outside_change = on_outside_change
        self._one_at_a_time = asyncio.Lock()
        self._replies: list[Message] = []
        self._answered = asyncio.Event()
        self._echoed = asyncio.Event()
        self.closed_because: str | None = None
        self._reading = asyncio.create_task(self._read(reader))

    @classmethod
    async def open(cls, path: Path, on_outside_change: Callable[[], None]) -> Self:
        with socket_address(path) as address:
            reader, writer = await asyncio.open_unix_connection(address)
        writer.write(messages.HELLO)
        return cls(reader, writer, on_outside_change)

    @property
    def switch_pid(self) -> int:
        connection = self._writer.get_extra_info("socket")
        credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _PEER_CREDENTIALS.size)
        return int(_PEER_CREDENTIALS.unpack(credentials)[0])

    async def exchange(self, requests: bytes) -> list[Message]:
        """Send the requests, wait until the switch has dealt with them all, and return its replies."""
        return await self.exchange_many([requests])

    async def exchange_many(self, requests: Iterable[bytes]) -> list[Message]:
        """The switch works on the first requests while the later ones are made."""
        # An exchange that was given up halfway would leave its replies for the next.
        return await asyncio.shield(self._exchange(itertools.chain(requests, [messages.BARRIER])))

    async def _exchange(self, requests: Iterator[bytes]) -> list[Message]:
        async with self._one_at_a_time:
            if not self.closed_because:
                self._answered.clear()
                while not self._writer.is_closing() and (
                    batch := list(itertools.islice(requests, _REQUESTS_PER_WRITE))
                ):
                    self._writer.write(b"".join(batch))
                await self._answered.wait()
            if self.closed_because:
                raise ConnectionError(self.closed_because)
            replies, self._replies = self._replies, []
            return replies

    async def echo(self) -> None:
        """Return once the switch has answered an echo, or the connection has ended."""
        if not self.closed_because:
            self._echoed.clear()
            self._writer.write(HEADER.pack(ofp.OFP_VERSION, ofp.OFPT_ECHO_REQUEST, HEADER.size, 0))
            await self._echoed.wait()

    def close(self, reason: str = "the connection was closed") -> None:
        self.closed_because = self.closed_because or reason
        self._answered.set()
        self._echoed.set()
        self._writer.transport.abort()
        self._reading.cancel()

    async def _read(self, reader: asyncio.StreamReader) -> None:
        try:
            while True:
                header = await reader.readexactly(HEADER.size)
                version, kind, length, xid = HEADER.unpack(header)
                if kind != ofp.OFPT_HELLO and version != ofp.OFP_VERSION:
                    raise ValueError("the bridge does not allow OpenFlow 1.4")
                self._receive(Message(kind, xid, header + await reader.readexactly(length - HEADER.size)))
        except (OSError, EOFError):
            self.close("ovs-vswitchd closed the connection")
        except messages.MALFORMED as error:
            self.close(str(error))
        self._on_outside_change()

    def _receive(self, message: Message) -> None:
        if message.kind == ofp.OFPT_ECHO_REQUEST:
            self._writer.write(messages.echo_reply(message))
        elif message.kind == ofp.OFPT_ECHO_REPLY:
            self._echoed.set()
        elif message.kind == ofp.OFPT_BARRIER_REPLY:
            self._answered.set()
        elif messages.is_multipart(message, ofp.OFPMP_FLOW_MONITOR):
            if messages.reports_outside_change(message):
                self._on_outside_change()
        elif message.kind == ofp.OFPT_PACKET_IN and self.on_packet:
            self.on_packet(messages.packet_in(message))
        elif message.kind in (ofp.OFPT_ERROR, ofp.OFPT_MULTIPART_REPLY):
            self._replies.append(message)
