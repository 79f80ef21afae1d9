"""Keeping a DHCP server running for each segment that wants one here."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from dpagent.common import tally
from dpagent.common.errors import Failure
from dpagent.dhcp.dnsmasq import Dnsmasq, segments_on_host
from dpagent.dhcp.render import render
from dpagent.host.exits import ExitWatch
from dpagent.host.listeners import Listeners, Place
from dpagent.host.metadata_settings import MetadataSettings
from dpagent.host.worker import Worker, off_loop
from dpagent.model.locality import Plug
from dpagent.model.share import DhcpSegment
from dpagent.privileged.dhcp import namespace_name
from dpagent.privileged.links import INNER_DEVICE

LOG = logging.getLogger(__name__)

# Changes that come faster than this share a reload.
_SECONDS_BETWEEN_PASSES = 0.25
_SECONDS_TO_PLUG = 10


class DhcpSettings(NamedTuple):
    state_path: Path
    domain: str
    metadata: MetadataSettings | None


class Server:
    def __init__(
        self, segment_id: str, settings: DhcpSettings, listeners: Listeners, wake: Callable[[], None]
    ) -> None:
        self.wanted: DhcpSegment | None = None
        self.served: DhcpSegment | None = None
        self.device: str | None = None
        self.is_serving = False
        self.problems: tuple[str, ...] = ()
        self.dnsmasq = Dnsmasq(segment_id, settings.state_path)
        self.worker = Worker(f"DHCP of segment {segment_id}", self._work, wake)
        self._process = ExitWatch(self._died)
        self._segment_id = segment_id
        self._settings = settings
        self._listeners = listeners
        self._wake = wake
        self._is_suspect = False
        self._plugged = asyncio.Event()
        self._next_pass = 0.0

    def follow_plug(self, plug: Plug | None) -> None:
        if self.wanted is None or (plug and plug.ofport and plug.name == self.device):
            self._plugged.set()
        elif self._plugged.is_set():
            self._plugged.clear()
            self._is_suspect = True
            self.worker.request_after_pause()

    def recheck(self) -> None:
        self._is_suspect = True
        self.worker.request()

    def _died(self) -> None:
        tally.daemon_restarts["dnsmasq"] += 1
        LOG.warning("segment %s: dnsmasq has ended, and will be replaced", self._segment_id)
        self.is_serving = False
        self.worker.request_after_pause()

    async def _work(self) -> None:
        await asyncio.sleep(self._next_pass - time.monotonic())
        self._next_pass = time.monotonic() + _SECONDS_BETWEEN_PASSES
        pid, self._is_suspect = None if self._is_suspect else self._process.pid, False
        # An exit during the pass is our own doing, or is found when following resumes.
        self._process.follow(None)
        if self.wanted is None:
            self.device, self.is_serving, self.problems = None, False, ()
            await self._listeners.serve(namespace_name(self._segment_id), {})
            await off_loop(self.dnsmasq.remove)
            LOG.info("segment %s: DHCP server removed", self._segment_id)
            return
        wanted = self.wanted
        rendering = await off_loop(render, wanted, self._settings.domain, self._settings.metadata)
        self.problems = rendering.problems
        self._process.follow(await off_loop(self.dnsmasq.serve, rendering, pid))
        places = (
            {INNER_DEVICE: Place(wanted.network.id, self.dnsmasq.device or "")}
            if rendering.serves_metadata
            else {}
        )
        await self._listeners.serve(namespace_name(self._segment_id), places)
        self.served, self.is_serving = wanted, True
        if self.device != self.dnsmasq.device:
            self.device = self.dnsmasq.device
            self._plugged.clear()
        self._wake()
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._plugged.wait(), _SECONDS_TO_PLUG)
        if not self._plugged.is_set():
            self._is_suspect = True
            raise Failure(f"Open vSwitch has not taken up device {self.device}")


class DhcpService:
    def __init__(self, settings: DhcpSettings, listeners: Listeners, wake: Callable[[], None]) -> None:
        self.servers: dict[str, Server] = {}
        self._settings = settings
        self._listeners = listeners
        self._wake = wake
        self._sweeper = Worker("DHCP leftovers", self._sweep, wake)

    @property
    def is_idle(self) -> bool:
        return self._sweeper.is_idle and all(server.worker.is_idle for server in self.servers.values())

    def want(self, segment_id: str, wanted: DhcpSegment | None) -> None:
        if segment_id not in self.servers:
            self.servers[segment_id] = Server(segment_id, self._settings, self._listeners, self._wake)
        self.servers[segment_id].wanted = wanted
        self.servers[segment_id].worker.request()

    def remove_leftovers(self) -> None:
        """Call once, after the wishes of the first complete model."""
        self._sweeper.request()

    async def _sweep(self) -> None:
        for segment_id in await off_loop(segments_on_host, self._settings.state_path):
            if segment_id not in self.servers:
                self.want(segment_id, None)

    def follow_plugs(self, plug_of: Callable[[str], Plug | None]) -> None:
        for segment_id, server in list(self.servers.items()):
            server.follow_plug(plug_of(server.wanted.server.id) if server.wanted else None)
            if not server.wanted and server.worker.is_idle and not server.worker.error:
                del self.servers[segment_id]

    def devices(self) -> dict[str, str | None]:
        """The device of each wanted server by its port's id, or None while that is not known."""
        return {server.wanted.server.id: server.device for server in self.servers.values() if server.wanted}
