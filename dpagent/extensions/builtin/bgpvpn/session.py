"""One BGP peer: connecting to it, and the routes that it has sent."""

import asyncio
import contextlib
import os
from collections.abc import Callable
from ipaddress import ip_address

from dpagent.extensions.builtin.bgpvpn import wire
from dpagent.extensions.builtin.bgpvpn.talk import NOTHING, Desired, Peering, Route

_SECONDS_TO_CONNECT = 10
_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 5
# Routes that were over the limit are asked for again when this share of it is in use.
_SHARE_WITH_ROOM = 0.9


class Session:
    """`changed` is called with a route's key, or with None when only the status may have changed."""

    def __init__(self, peering: Peering, desired: Desired, changed: Callable[[str | None], None]) -> None:
        self.peering = peering
        self.routes: dict[str, Route] = {}
        # The peer has sent all its routes, or the grace time for that has run out.
        self.is_complete = False
        self._changed = changed
        self._desired = NOTHING
        self._why_down = "connecting"
        self._writer: asyncio.StreamWriter | None = None
        self._is_up = self._can_refresh = self._has_overflowed = False
        self._sent: dict[str, Route] = {}
        self._stale: set[str] = set()
        self._expiry: asyncio.TimerHandle | None = None
        self.follow(desired)
        self._begin_grace()
        self._task = asyncio.create_task(self._run())

    @property
    def status(self) -> tuple[str, bool]:
        if not self._is_up:
            kept = f"; its routes are kept for up to {self._desired.grace_seconds} s" if self._stale else ""
            return f"down: {self._why_down}{kept}", True
        line = f"established, {len(self.routes)} routes imported"
        if self._has_overflowed:
            return f"{line}; others are ignored, since route_limit is {self._desired.route_limit}", True
        return line, False

    def follow(self, desired: Desired) -> None:
        old, self._desired = self._desired, desired
        if (old.imports, old.route_limit) != (desired.imports, desired.route_limit):
            kept = [key for key, route in self.routes.items() if self._is_imported(route)]
            self._has_overflowed |= len(kept) > desired.route_limit
            for key in self.routes.keys() - set(kept[: desired.route_limit]):
                self._forget(key)
            is_wider = any(
                not targets <= old.imports.get(vni, set()) for vni, targets in desired.imports.items()
            )
            if is_wider or (self._has_overflowed and desired.route_limit > old.route_limit):
                self._ask_again()
        self._advertise()

    def move(self, peering: Peering) -> None:
        """Connect anew. The routes are kept as after any other drop."""
        self.peering = peering
        if self._writer:
            self._writer.close()

    async def close(self) -> None:
        self._task.cancel()
        if self._expiry:
            self._expiry.cancel()
        for key in list(self.routes):
            self._forget(key)
        if writer := self._writer:
            writer.write(wire.notification(wire.SHUT_DOWN))
            writer.close()
            with contextlib.suppress(OSError):
                await asyncio.wait_for(writer.wait_closed(), 1)

    def _is_imported(self, route: Route) -> bool:
        return not self._desired.imports.get(route.vni, frozenset()).isdisjoint(route.targets)

    def _forget(self, key: str) -> None:
        self._stale.discard(key)
        if self.routes.pop(key, None):
            self._changed(key)

    def _ask_again(self) -> None:
        if self._is_up and self._writer:
            self._has_overflowed = False
            if self._can_refresh:
                self._writer.write(wire.REFRESH)
            else:
                self._writer.close()

    def _use_room(self) -> None:
        if self._has_overflowed and len(self.routes) <= self._desired.route_limit * _SHARE_WITH_ROOM:
            self._ask_again()

    def _advertise(self) -> None:
        if not (self._is_up and self._writer):
            return
        wanted = {route.key: route for route in self._desired.routes}
        messages = [wire.withdrawal(route) for key, route in self._sent.items() if key not in wanted]
        changed = (route for key, route in wanted.items() if self._sent.get(key) != route)
        messages += [wire.advertisement(route, self.peering) for route in changed]
        self._writer.write(b"".join(messages))
        self._sent = wanted

    def _begin_grace(self) -> None:
        """A session that keeps dropping does not prolong the life of a route that it never sent again."""
        if self._expiry and not self._stale:
            self._expiry.cancel()
            self._expiry = None
        self._stale = set(self.routes)
        loop = asyncio.get_running_loop()
        self._expiry = self._expiry or loop.call_later(self._desired.grace_seconds, self._end_grace)

    def _end_grace(self) -> None:
        if self._expiry:
            self._expiry.cancel()
        self._expiry, self.is_complete = None, True
        for key in list(self._stale):
            self._forget(key)
        self._use_room()
        self._changed(None)

    async def _run(self) -> None:
        pause = _FIRST_PAUSE
        loop = asyncio.get_running_loop()
        while True:
            began = loop.time()
            try:
                await self._converse()
            except wire.SessionError as error:
                self._why_down = str(error)
                if error.code and self._writer:
                    self._writer.write(wire.notification(error.code))
            except asyncio.IncompleteReadError:
                self._why_down = "the connection was closed"
            except OSError as error:
                self._why_down = os.strerror(error.errno).lower() if error.errno else "it does not answer"
            if self._writer:
                self._writer.close()
            if self._is_up:
                self._begin_grace()
            self._writer, self._is_up = None, False
            self._changed(None)
            has_lasted = loop.time() - began > _SECONDS_TO_CONNECT
            pause = _FIRST_PAUSE if has_lasted else min(pause * 2, _LONGEST_PAUSE)
            await asyncio.sleep(pause)

    async def _converse(self) -> None:
        peering = self.peering
        is_same_family = ip_address(peering.address).version == ip_address(peering.local_ip).version
        async with asyncio.timeout(_SECONDS_TO_CONNECT):
            reader, writer = await asyncio.open_connection(
                peering.address, peering.port, local_addr=(peering.local_ip, 0) if is_same_family else None
            )
        self._writer = writer
        if peering != self.peering:
            raise wire.SessionError("its settings have changed")
        writer.write(wire.opening(peering, self._desired.grace_seconds))
        opening = await self._read(reader, wire.HOLD_SECONDS)
        if not isinstance(opening, wire.Open):
            raise wire.SessionError("it did not begin with OPEN", wire.OUT_OF_TURN)
        writer.write(wire.KEEPALIVE)
        if not isinstance(await self._read(reader, wire.HOLD_SECONDS), wire.Keepalive):
            raise wire.SessionError("it did not confirm our OPEN", wire.OUT_OF_TURN)
        self._is_up, self._can_refresh = True, opening.can_refresh
        self._has_overflowed, self._sent = False, {}
        self._advertise()
        writer.write(wire.END_OF_ROUTES)
        keeping = asyncio.create_task(_keep_alive(writer, opening.hold_seconds / 3))
        try:
            while True:
                self._changed(None)
                self._take(await self._read(reader, opening.hold_seconds))
                # A read of buffered data lets nothing else run.
                await asyncio.sleep(0)
        finally:
            keeping.cancel()

    async def _read(self, reader: asyncio.StreamReader, hold_seconds: int) -> object:
        try:
            async with asyncio.timeout(hold_seconds or None):
                header = await reader.readexactly(wire.HEADER_BYTES)
                return wire.read(header + await reader.readexactly(wire.body_bytes(header)), self.peering)
        except TimeoutError:
            raise wire.SessionError(f"it was silent for {hold_seconds} s", wire.HOLD_TIME_OVER) from None

    def _take(self, message: object) -> None:
        match message:
            case wire.Open():
                raise wire.SessionError("it sent a second OPEN", wire.OUT_OF_TURN)
            case wire.Refresh():
                self._sent = {}
                self._advertise()
            case wire.Update(is_end=True):
                self._end_grace()
            case wire.Update(routes, withdrawn):
                for key in withdrawn:
                    self._forget(key)
                self._use_room()
                for route in routes:
                    self._import(route)

    def _import(self, route: Route) -> None:
        key = route.key
        if not self._is_imported(route):
            self._forget(key)
        elif key not in self.routes and len(self.routes) >= self._desired.route_limit:
            self._has_overflowed = True
        else:
            self._stale.discard(key)
            if self.routes.get(key) != route:
                self.routes[key] = route
                self._changed(key)


async def _keep_alive(writer: asyncio.StreamWriter, seconds: float) -> None:
    while seconds:
        await asyncio.sleep(seconds)
        writer.write(wire.KEEPALIVE)
