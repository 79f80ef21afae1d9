"""The source that follows neutron-server, and carries on from disk while that is away."""

import asyncio
import collections
import contextlib
import logging
import os
import random
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import NoReturn

from dpagent.common.backoff import Backoff
from dpagent.common.errors import Failure, explain
from dpagent.model.locality import Locality
from dpagent.model.resources import Model
from dpagent.model.store import Delta, difference
from dpagent.sources import cache
from dpagent.sources.neutron import dhcp_ports, records
from dpagent.sources.neutron.lease_reports import LeaseReports
from dpagent.sources.neutron.link import Link
from dpagent.sources.neutron.mirror import Mirror
from dpagent.sources.neutron.progress import Progress
from dpagent.sources.neutron.registration import Registration
from dpagent.sources.neutron.routers import RouterFeed
from dpagent.sources.neutron.rpc import CORE, L3_TOPIC, Notice, Rpc, Unreachable
from dpagent.sources.neutron.settings import NeutronSettings
from dpagent.sources.neutron.translate import Translation
from dpagent.sources.source import HostReport

LOG = logging.getLogger(__name__)

_NOTICES_THAT_WAIT = 200
# A change to a router's helpers or forwardings comes only as a push.
_ROUTER_TOPICS = L3_TOPIC, "neutron-vo-ConntrackHelper-1.0", "neutron-vo-PortForwarding-1.3"


class NeutronSource:
    kind = "neutron"
    error: str | None = None
    has_sections = True

    def __init__(
        self,
        settings: NeutronSettings,
        host: str,
        state_path: Path,
        report: HostReport,
        apply: Callable[[Delta], None],
        on_idle: Callable[[], None],
    ) -> None:
        self._loop = asyncio.get_running_loop()
        self._settings = settings
        self._cache = cache.cloud_cache_path(state_path)
        self._report = report
        self._apply = apply
        self._on_idle = on_idle
        self._rpc = Rpc(settings, host, cache.messaging_lock_path(state_path), self._broker_trouble)
        self._registration = Registration(settings)
        self._mirror = Mirror(host)
        self._progress = Progress(host, report, lambda: self._mirror.ports)
        self._lease_reports = LeaseReports(
            host, report, lambda: self._mirror.ports, cache.lease_reports_path(state_path)
        )
        self._translation: Translation | None = None
        self._notices: collections.deque[Notice] = collections.deque()
        self._locality: Locality | None = None
        self._announced_reach: records.Record = {}
        self._plugged: frozenset[str] = frozenset()
        self._needs_resync = True
        self._is_in_step = False
        self._lost_broker = False
        self._is_working = True
        self._confirmed_at: float | None = None
        self._outage: str | None = None
        self._remarks: dict[str, list[str]] = {"model": [], "dhcp": [], "cache": []}
        self._sync_due, self._beat_due, self._report_due = asyncio.Event(), asyncio.Event(), asyncio.Event()
        self._named_ports: frozenset[str] = frozenset()
        self._has_new_listeners = False
        self.link = Link(self._rpc, lambda: self.is_connected, self._sync_due.set, self.reload)
        self.has_routers = not settings.serves_routers
        self._routers = RouterFeed(self._rpc, host, self._deliver_routers)
        # Apart from the other notices, since a resync of the rest does not replace these.
        self._fetched_routers: collections.deque[records.Record] = collections.deque()
        if settings.serves_routers:
            for topic in _ROUTER_TOPICS:
                self._rpc.route(topic, CORE, self._routers.take)

    @property
    def has_model(self) -> bool:
        return self._translation is not None

    @property
    def is_connected(self) -> bool:
        return self._is_in_step and not self._outage

    @property
    def is_idle(self) -> bool:
        is_busy = (
            self._is_working
            or self._sync_due.is_set()
            or self._routers.is_working
            or self._routers.due.is_set()
        )
        return self._outage is not None or not is_busy

    @property
    def age_seconds(self) -> float | None:
        if self._confirmed_at is None:
            return None
        return 0 if self.is_connected else round(time.time() - self._confirmed_at, 1)

    @property
    def warnings(self) -> list[str]:
        offline = [f"offline: {self._outage}"] if self._outage else []
        return offline + [remark for remarks in self._remarks.values() for remark in remarks]

    def reload(self) -> None:
        self._needs_resync = True
        self._sync_due.set()

    def want_ports(self, port_ids: frozenset[str]) -> None:
        """Keep these in the model, wherever they are."""
        self._named_ports = port_ids
        self._sync_due.set()

    def host_changed(self) -> None:
        locality, plugged = self._report.locality(), self._report.plugged_ids()
        if locality != self._locality or plugged != self._plugged:
            self._locality, self._plugged = locality, frozenset(plugged)
            self._sync_due.set()
        self._report_due.set()

    def _deliver(self, notice: Notice) -> None:
        self._notices.append(notice)
        # Nearly all of a large cloud's news is of other hosts' ports. It is kept for its revisions.
        if self._is_working or len(self._notices) > _NOTICES_THAT_WAIT or not self._mirror.can_wait(notice):
            self._loop.call_soon_threadsafe(self._sync_due.set)

    def _deliver_routers(self, fetched: records.Record) -> None:
        self._fetched_routers.append(fetched)
        self._sync_due.set()

    def _broker_trouble(self, cause: str) -> None:
        def note() -> None:
            self._lost_broker = True
            self._go_offline(f"the broker can't be reached: {cause}")

        self._loop.call_soon_threadsafe(note)

    def _go_offline(self, reason: str) -> None:
        if self.is_connected:
            self._confirmed_at = time.time()
        self._outage = self._outage or reason
        self.reload()
        self._on_idle()

    async def run(self) -> NoReturn:
        await self._start_from_disk()
        await asyncio.gather(
            self._whenever(self._sync_due, self._sync),
            self._whenever(self._beat_due, self._beat),
            self._whenever(self._report_due, self._send_progress),
            self._whenever(self._routers.due, self._fetch_routers),
            self._keep_time(),
        )
        raise AssertionError("each of those runs for ever")

    async def _whenever(self, due: asyncio.Event, work: Callable[[], Awaitable[None]]) -> NoReturn:
        backoff = Backoff(0.5, 15)
        while True:
            await due.wait()
            due.clear()
            try:
                await work()
                backoff.reset()
                continue
            except Failure as error:
                reason = str(error)
                if isinstance(error, Unreachable) or due is not self._report_due:
                    self._go_offline(reason)
                else:
                    LOG.warning("%s", reason)
            except records.MALFORMED as error:
                LOG.debug("unexpected reply", exc_info=True)
                self._go_offline(
                    f"neutron-server sent something unexpected: {type(error).__name__} {explain(error)}"
                )
            # The jitter keeps a whole site from coming back in the same instant.
            await asyncio.sleep(backoff.next_pause() * random.uniform(0.5, 1.5))
            due.set()

    async def _keep_time(self) -> NoReturn:
        while True:
            await asyncio.sleep(self._settings.report_interval)
            self._beat_due.set()

    async def _start_from_disk(self) -> None:
        def restore(stored: records.Record) -> tuple[Mirror, Translation]:
            mirror = Mirror.from_stored_form(stored)
            if mirror.host != self._mirror.host:
                raise ValueError(f"it is of host {mirror.host}")
            if not self._settings.serves_routers:
                mirror.routers, mirror.knows_routers = {}, False
            return mirror, Translation(mirror, extensions=self._settings.extensions)

        try:
            if restored := await asyncio.to_thread(cache.load_cloud, self._cache, restore):
                self._mirror, self._confirmed_at = restored[0], self._cache.stat().st_mtime
                self._routers.remember(self._mirror.routers)
                await self._adopt(restored[1])
        except Failure as error:
            self._remarks["cache"] = [str(error)]

    async def _beat(self) -> None:
        # While offline, each attempt to resync begins with a heartbeat of its own.
        if not self._locality or not self.is_connected:
            return
        mirror = self._mirror
        if await asyncio.to_thread(
            self._registration.beat, self._rpc, self._locality, mirror, self.link.pins
        ):
            self.reload()
        with contextlib.suppress(OSError):
            os.utime(self._cache)
        # Nothing tells us when a migration is called off, or an address comes free for a DHCP port.
        migrating = [name for name, port in dict(mirror.ports).items() if len(records.hosts_of(port)) > 1]
        if migrating or self._remarks["dhcp"]:
            self._deliver(("recheck", {"port_ids": migrating}))

    async def _send_progress(self) -> None:
        if self.is_connected:
            await self._routers.report(self._report.floating_ip_states())
            while any([await each.send_some(self._rpc) for each in (self._progress, self._lease_reports)]):
                pass

    async def _fetch_routers(self) -> None:
        if self.is_connected:
            await self._routers.fetch()
        self._on_idle()

    async def _sync(self) -> None:
        if self._locality is None:
            return
        self._is_working = True
        is_resync, self._needs_resync, reach = self._needs_resync, False, self._announced_reach
        try:
            if translation := await asyncio.to_thread(
                self._catch_up, self._locality, self._plugged, is_resync
            ):
                await self._adopt(translation)
        finally:
            self._is_working = False
        if is_resync and not self._needs_resync:
            LOG.info("neutron: in step, after %d calls", self._rpc.calls_made)
            self._outage, self._confirmed_at, self._is_in_step = None, time.time(), True
            self._progress.forget()
        # Fetching a router also binds a port of it that could not be bound before.
        if (
            self.is_connected
            and self._settings.serves_routers
            and (is_resync or reach != self._announced_reach)
        ):
            self._routers.fetch_all()
        if self.is_connected and (is_resync or self._has_new_listeners):
            self.link.on_resync()
        if self._mirror.needs_resync:
            self.reload()
        self._report_due.set()
        self._on_idle()

    def _catch_up(self, locality: Locality, plugged: frozenset[str], is_resync: bool) -> Translation | None:
        """Runs off the loop, and alone touches the mirror. Returns a model only if all of it was fetched."""
        rpc, mirror = self._rpc, self._mirror
        if is_resync:
            # What was sent before now is in the answers that follow.
            self._notices.clear()
            rpc.listen(self._deliver, for_dhcp=locality.serves_dhcp)
            if self._lost_broker:
                rpc.await_listeners()
                self._lost_broker = False
        self._has_new_listeners = rpc.start_listeners()
        reach = self._registration.reach(locality)
        is_new_reach, self._announced_reach = reach != self._announced_reach, reach
        if is_resync or is_new_reach or self._has_new_listeners:
            self._registration.beat(rpc, locality, mirror, self.link.pins)
            # Stock agents without l2population learn of this host from it.
            for kind in reach["tunnel_types"]:
                rpc.plugin(
                    "tunnel_sync", "1.4", tunnel_ip=reach["tunneling_ip"], tunnel_type=kind, host=mirror.host
                )
        if is_resync:
            mirror = Mirror(mirror.host)
            mirror.named = self._named_ports
            mirror.routers, mirror.knows_routers = dict(self._mirror.routers), self._mirror.knows_routers
            mirror.fetch_afresh(rpc, self._mirror, plugged, for_dhcp=locality.serves_dhcp)
        mirror.set_plugged(plugged)
        mirror.set_named(self._named_ports)
        mirror.has_changed |= is_new_reach
        while self._notices:
            mirror.take(self._notices.popleft())
        while self._fetched_routers:
            mirror.take_routers(**self._fetched_routers.popleft())
        if not mirror.has_work:
            return None
        mirror.complete(rpc)
        if mirror.has_changed:
            self._remarks["dhcp"] = list(dhcp_ports.reconcile(rpc, mirror, locality))
            mirror.complete(rpc)
        self._mirror = mirror
        if not mirror.has_changed:
            return None
        mirror.has_changed = False
        translation = Translation(mirror, self._translation, self._settings.extensions)
        try:
            cache.save_cloud(self._cache, mirror.stored_form())
            self._remarks["cache"] = []
        except Failure as error:
            self._remarks["cache"] = [str(error)]
        return translation

    async def _adopt(self, translation: Translation) -> None:
        old = self._translation.model if self._translation else Model()
        delta = await asyncio.to_thread(difference, old, translation.model)
        self._translation, self._remarks["model"] = (
            translation,
            [*translation.warnings, *(gap.text for gap in translation.gaps)],
        )
        self.has_routers |= translation.has_routers
        self._apply(delta)
