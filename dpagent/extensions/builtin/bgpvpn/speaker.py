"""The process that holds the BGP sessions. Its standard input is the socket that it listens on.

It outlives the agent by the grace time, so that the fabric sees nothing of an agent's restart: not every
peer keeps EVPN routes for one that has gone. os-ken's own speaker has no graceful restart and no route
limit, so only its messages are used.
"""

import asyncio
import contextlib
import functools
import itertools
import os
import pwd
import socket

import msgspec

from dpagent.extensions.builtin.bgpvpn.session import Session
from dpagent.extensions.builtin.bgpvpn.talk import NOTHING, Desired, News

_ROUTES_PER_LINE = 250
_LONGEST_LINE = 1 << 26
_SECONDS_TO_BE_CONFIGURED = 30
# A burst of routes is less urgent than a port that is being plugged.
_NICENESS = 5


class Speaker:
    def __init__(self) -> None:
        self._desired = NOTHING
        self._sessions: dict[str, Session] = {}
        # The peers and keys of the routes that the agent has yet to hear of, oldest first.
        self._untold: dict[tuple[str, str], None] = {}
        self._has_news = asyncio.Event()
        self._is_over = asyncio.Event()
        self._turn = asyncio.Lock()
        self._loop = asyncio.get_running_loop()
        self._end = self._loop.call_later(_SECONDS_TO_BE_CONFIGURED, self._is_over.set)

    async def run(self, listener: socket.socket) -> None:
        server = await asyncio.start_unix_server(self._serve, sock=listener, limit=_LONGEST_LINE)
        await self._is_over.wait()
        server.close()
        await self._follow(NOTHING)

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        async with self._turn:
            self._end.cancel()
            telling = None
            try:
                with contextlib.suppress(OSError, asyncio.IncompleteReadError):
                    while not self._is_over.is_set():
                        await self._follow(Desired.from_line(await reader.readuntil()))
                        telling = telling or asyncio.create_task(self._tell(writer))
            finally:
                if telling:
                    telling.cancel()
                writer.close()
                self._end = self._loop.call_later(self._desired.grace_seconds, self._is_over.set)

    async def _follow(self, desired: Desired) -> None:
        self._desired = desired
        for name in self._sessions.keys() - desired.peers.keys():
            await self._sessions.pop(name).close()
        for name, peering in desired.peers.items():
            if session := self._sessions.get(name):
                if session.peering != peering:
                    session.move(peering)
                session.follow(desired)
            else:
                self._sessions[name] = Session(peering, desired, functools.partial(self._changed, name))
        self._has_news.set()
        if not desired.peers:
            self._is_over.set()

    def _changed(self, peer: str, key: str | None) -> None:
        if key is not None:
            self._untold[peer, key] = None
        self._has_news.set()

    async def _tell(self, writer: asyncio.StreamWriter) -> None:
        """Changes wait here, and not in a buffer, so that a flapping route is told once."""
        writer.transport.set_write_buffer_limits(0)
        self._untold = {(name, key): None for name, each in self._sessions.items() for key in each.routes}
        told = None
        with contextlib.suppress(OSError):
            while True:
                self._has_news.clear()
                news = self._next_news()
                if news != told:
                    told = news._replace(routes={})
                    writer.write(msgspec.json.encode(news) + b"\n")
                    await writer.drain()
                if not self._untold:
                    await self._has_news.wait()

    def _next_news(self) -> News:
        routes = {}
        for peer, key in list(itertools.islice(self._untold, _ROUTES_PER_LINE)):
            del self._untold[peer, key]
            routes[f"{peer} {key}"] = self._sessions[peer].routes.get(key) if peer in self._sessions else None
        is_complete = not self._untold and all(each.is_complete for each in self._sessions.values())
        return News(routes, {name: each.status for name, each in self._sessions.items()}, is_complete)


async def _main() -> None:
    await Speaker().run(socket.socket(fileno=os.dup(0)))


if __name__ == "__main__":
    os.nice(_NICENESS)
    if os.geteuid() == 0:
        _nobody = pwd.getpwnam("nobody")
        os.setgroups([])
        os.setgid(_nobody.pw_gid)
        os.setuid(_nobody.pw_uid)
    asyncio.run(_main())
