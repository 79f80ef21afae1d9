"""One segment's DHCP server, as the reconciler sees it."""

import asyncio
import contextlib
import time
from collections.abc import Callable

from dpagent.common.errors import Failure
from dpagent.dhcp.clients import Clients
from dpagent.dhcp.namespace import DhcpNamespace
from dpagent.dhcp.render import render
from dpagent.dhcp.settings import DhcpSettings
from dpagent.dhcp.watch import Watch
from dpagent.host.daemon import Daemon
from dpagent.host.hosted import Hosted
from dpagent.host.listeners import Listeners, Place
from dpagent.host.worker import off_loop
from dpagent.model.locality import Plug
from dpagent.model.share import DhcpSegment
from dpagent.privileged.dhcp import open_dhcpv6_watch
from dpagent.privileged.links import INNER_DEVICE

_SECONDS_TO_PLUG = 10


class Server(Hosted[DhcpSegment]):
    # Changes that come faster than this share a reload.
    seconds_between_passes = 0.25
    namespace: DhcpNamespace

    def __init__(
        self, segment_id: str, settings: DhcpSettings, listeners: Listeners, wake: Callable[[], None]
    ) -> None:
        namespace = DhcpNamespace(segment_id, settings.state_path, settings.lease_seconds)
        super().__init__(f"DHCP server of segment {segment_id}", namespace, listeners, wake)
        self.served: DhcpSegment | None = None
        self.device: str | None = None
        self._left_out: tuple[str, ...] = ()
        self._settings = settings
        self._clients = Clients()
        self._plugged = asyncio.Event()
        self._watch = Watch(self.name, lambda solicitors: off_loop(namespace.make_room, solicitors))

    @property
    def is_serving(self) -> bool:
        return self.served is not None and not self.fault

    @property
    def problems(self) -> tuple[str, ...]:
        return (*self._left_out, *self.namespace.pool_usage().problems)

    def follow_plug(self, plug: Plug | None) -> None:
        if self.desired is None or (plug and plug.ofport and plug.name == self.device):
            self._plugged.set()
        elif self._plugged.is_set():
            self._plugged.clear()
            self.repair_after_pause()

    def _daemon_ended(self, daemon: Daemon) -> None:
        self.served = None
        super()._daemon_ended(daemon)

    async def remove(self) -> None:
        self.served, self.device, self._left_out = None, None, ()
        self._watch.stop()
        await super().remove()

    async def apply(self, spec: DhcpSegment, is_suspect: bool) -> None:
        settings = self._settings
        rendering = await off_loop(render, spec, settings.domain, settings.metadata, self._clients)
        self._left_out = rendering.problems
        with self._changing_daemons():
            if is_suspect:
                await off_loop(self.namespace.create)
            await off_loop(self.namespace.apply, rendering)
        # Under a stream of changes, dnsmasq must still have half of its time for guests.
        self._next_pass = max(self._next_pass, time.monotonic() + self.namespace.seconds_to_reload)
        device = self.namespace.plugs[INNER_DEVICE]
        places = {
            (INNER_DEVICE, version): Place(spec.network.id, device) for version in rendering.metadata_versions
        }
        await self.listeners.serve(self.namespace.name, places)
        if not rendering.serves_ipv6:
            self._watch.stop()
        elif self._watch.device != device:
            [opened] = await off_loop(self.listeners.fetch, open_dhcpv6_watch, spec.segment_id)
            self._watch.start(opened, device)
        self.served = spec
        if self.device != device:
            self.device = device
            self._plugged.clear()
        self._wake()
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._plugged.wait(), _SECONDS_TO_PLUG)
        if not self._plugged.is_set():
            raise Failure(f"Open vSwitch has not taken up device {self.device}")
