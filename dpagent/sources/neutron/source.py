"""The source that follows neutron-server, and carries on from disk while that is away.

Only a failed resync, a failed heartbeat or a lost broker takes it offline. All other work fails alone.
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import NoReturn

from dpagent.common.errors import Failure, explain
from dpagent.model.locality import Locality
from dpagent.model.store import Delta
from dpagent.sources import cache
from dpagent.sources.feed import Feed
from dpagent.sources.neutron import distribution
from dpagent.sources.neutron.connection import SharedConnection
from dpagent.sources.neutron.follower import Follower, Resync, Wanted
from dpagent.sources.neutron.peers import Peers
from dpagent.sources.neutron.records import Notice
from dpagent.sources.neutron.reports import Reports
from dpagent.sources.neutron.routers import Fetched, Routers
from dpagent.sources.neutron.rpc import CORE, L3_TOPIC, Rpc, Unreachable, changed_since
from dpagent.sources.neutron.saved_cloud import SavedCloud
from dpagent.sources.neutron.settings import NeutronSettings
from dpagent.sources.source import HostReport

LOG = logging.getLogger(__name__)

# A change to a router's helpers or forwardings comes only as a push.
_ROUTER_TOPICS = L3_TOPIC, "neutron-vo-ConntrackHelper-1.0", "neutron-vo-PortForwarding-1.3"
_SECONDS_OF_LAG_TO_WARN = 3


class NeutronSource:
    kind = "neutron"
    error: str | None = None
    digest: str | None = None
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
        self.has_model, self.has_routers = False, not settings.serves_routers
        self._loop = asyncio.get_running_loop()
        self._settings = settings
        self._host = host
        self._report = report
        self._apply = apply
        self._on_idle = on_idle
        rpc = self._rpc = Rpc(settings, host, cache.messaging_lock_path(state_path), self.lost_broker)
        self.connection = SharedConnection(rpc, lambda: self.is_connected, self._request_sync)
        self._follower = Follower(rpc, settings, host, self, lambda: self.connection.pins)
        self._saved = SavedCloud(state_path)
        self._locality: Locality | None = None
        self._plugged = self._named_ports = frozenset[str]()
        self._resync = Resync.FULL
        self._has_synced = self._awaits_turn = False
        # Set while a new port or an operator waits for the next sync.
        self._is_urgent = asyncio.Event()
        # When the sync that is running, and the next, were first asked for.
        self._asked_at: float | None = None
        self._next_asked_at: float | None = None
        self._confirmed_at: float | None = None
        self._outage: str | None = None
        self._disk_warning: str | None = None
        self._model_warnings: list[str] = []

        self._syncing = Feed("the model may be out of date", self._sync, on_idle)
        self._saving = Feed(cache.NOT_SAVED, self._save, on_idle)
        self._heartbeats = Feed("heartbeats fail", self._send_heartbeats, on_idle)
        peers = self._peers = Peers(rpc, self._follower, self._online_feed, self._request_sync, on_idle)
        self._overtaking = self._online_feed("this host's ports wait behind others", self._overtake)
        self._router_feed = self._online_feed("routers may be out of date", self._fetch_routers)
        self._routers = Routers(rpc, host, self._router_feed.request, self._deliver_routers)
        self._reports = Reports(
            rpc, report, lambda: self._follower.mirror, self._routers, state_path, self._online_feed, on_idle
        )
        self._fetching = self._syncing, peers.announcing, peers.listing, self._router_feed
        self._savers = self._saving, self._reports.saving
        self._feeds = *self._fetching, *self._reports.feeds, *self._savers, self._overtaking, self._heartbeats
        for topic in _ROUTER_TOPICS if settings.serves_routers else ():
            rpc.route(topic, CORE, self._routers.take)
        if settings.is_distributed:
            rpc.route(distribution.TOPIC, CORE, lambda method, arguments: self.deliver((method, arguments)))

    @property
    def is_connected(self) -> bool:
        return self._has_synced and not self._outage

    @property
    def is_idle(self) -> bool:
        is_done = (
            self._has_synced and not self._rpc.lag_seconds and all(feed.is_idle for feed in self._fetching)
        )
        return bool(self._outage) or is_done

    @property
    def age_seconds(self) -> float | None:
        failing_since = [feed.failing_since for feed in (self._syncing, self._router_feed)]
        since = min(filter(None, [*failing_since, self._confirmed_at]), default=None)
        if not self.is_connected and not self._confirmed_at:
            return None
        return round(time.time() - since, 1) if since else 0

    @property
    def lag_seconds(self) -> float:
        asked_at = self._asked_at or self._next_asked_at
        waited = time.monotonic() - asked_at if asked_at else 0
        return round(max(waited, self._rpc.lag_seconds), 1) if self.is_connected else 0

    @property
    def warnings(self) -> list[str]:
        # An outage explains the failure of all that needs the server.
        feeds = self._savers if self._outage else self._feeds
        lines = [self._outage and f"offline: {self._outage}", *(feed.warning for feed in feeds)]
        if self.lag_seconds > _SECONDS_OF_LAG_TO_WARN:
            lines.append("the agent is behind with Neutron's changes; this host's own ports go first")
        lines += [
            *self._model_warnings,
            *self._routers.skipped.values(),
            *self._follower.dhcp_warnings,
            self._disk_warning,
        ]
        return [line for line in lines if line]

    def reload(self) -> None:
        self._is_urgent.set()
        self._request_resync(Resync.FULL)

    def want_ports(self, port_ids: frozenset[str]) -> None:
        """Keep these in the model, wherever they are."""
        self._named_ports = port_ids
        self._request_sync()

    def host_changed(self) -> None:
        locality, plugged = self._report.locality(), self._report.plugged_ids()
        if locality != self._locality or plugged != self._plugged:
            if not plugged <= self._plugged:
                self._is_urgent.set()
            is_first, self._locality, self._plugged = not self._locality, locality, frozenset(plugged)
            (self.reload if is_first else self._request_sync)()
        if self.is_connected:
            self._reports.host_changed(self._plugged)

    async def run(self) -> NoReturn:
        await self._start_from_disk()
        async with asyncio.TaskGroup() as tasks:
            for feed in self._feeds:
                tasks.create_task(feed.run())
            while True:
                await asyncio.sleep(self._settings.report_interval)
                self._heartbeats.request()
        raise AssertionError("that runs for ever")

    # The next four are called on the threads that read from the broker.

    def deliver(self, notice: Notice) -> None:
        if self._follower.inbox.put(notice):
            self._loop.call_soon_threadsafe(self._request_sync)

    def lag_changed(self) -> None:
        self._loop.call_soon_threadsafe(self._overtaking.request)
        self._loop.call_soon_threadsafe(self._on_idle)

    def missed_news(self) -> None:
        self._follower.inbox.has_gap = True
        self._loop.call_soon_threadsafe(self._request_resync, Resync.CHANGES)

    def lost_broker(self, cause: str) -> None:
        def note() -> None:
            self._follower.has_lost_broker = True
            self._request_sync()
            self._go_offline(f"the broker can't be reached: {cause}")

        self._follower.inbox.has_gap = True
        self._loop.call_soon_threadsafe(note)

    def _online_feed(self, harm: str, work: Callable[[], Awaitable[None]]) -> Feed:
        """Its work is requested again after each resync, so there is none to do while offline."""

        async def if_connected() -> None:
            try:
                if self.is_connected:
                    await work()
            except Unreachable:
                # A heartbeat shows whether one call is slow or the server is away.
                self._heartbeats.request()
                raise

        return Feed(harm, if_connected, self._on_idle)

    def _request_sync(self) -> None:
        # During an outage, attempts keep to their growing pauses.
        if not self._outage:
            self._next_asked_at = self._next_asked_at or time.monotonic()
            self._syncing.request()

    def _request_resync(self, kind: Resync) -> None:
        self._resync = max(self._resync, kind)
        self._syncing.request()

    def _deliver_routers(self, fetched: Fetched) -> None:
        self._follower.fetched_routers.append(fetched)
        self._request_sync()

    def _go_offline(self, reason: str) -> None:
        if self.is_connected:
            self._confirmed_at = time.time()
        self._follower.inbox.has_gap = True
        self._outage, self._resync = self._outage or reason, max(self._resync, Resync.CHANGES)
        self._on_idle()

    async def _start_from_disk(self) -> None:
        try:
            if not (saved := await asyncio.to_thread(self._saved.load)):
                return
            if saved.host != self._host:
                raise Failure(f"{self._saved.path} is not used: it is of host {saved.host}")
            self._confirmed_at = self._saved.path.stat().st_mtime
        except (Failure, OSError) as error:
            self._disk_warning = explain(error)
            return
        delta = await asyncio.to_thread(self._follower.restore, saved)
        self._routers.remember(self._follower.mirror.routers.values())
        self._adopt(delta)

    async def _save(self) -> None:
        assert self._follower.to_save
        await asyncio.to_thread(self._saved.save, self._follower.to_save)
        self._disk_warning = None

    async def _send_heartbeats(self) -> None:
        # While offline, each attempt to resync begins with a heartbeat of its own.
        if not self._locality or not (self.is_connected or self._awaits_turn):
            return
        mirror, send = self._follower.mirror, self._follower.registration.send_heartbeats
        try:
            if await asyncio.to_thread(send, self._rpc, self._locality, mirror, self.connection.pins):
                self._request_resync(Resync.CHANGES)
        except Failure as error:
            self._request_sync()
            self._go_offline(str(error))
        if not self.is_connected:
            return
        if not any(feed.warning for feed in (self._syncing, self._router_feed, self._saving)):
            self._saved.confirm()
        # Nothing tells us when a migration is called off, or an address comes free for a DHCP port.
        migrating = [port.id for port in list(mirror.ports.values()) if len(port.hosts) > 1]
        if migrating or self._follower.dhcp_warnings:
            self.deliver(("recheck", {"port_ids": migrating}))

    async def _overtake(self) -> None:
        """While pushes are late, ask the server which of this host's ports have changed."""
        mirror = self._follower.mirror
        if self._rpc.lag_seconds:
            filters = {
                "binding:host_id": [self._host],
                **changed_since(mirror.in_step_until, _SECONDS_OF_LAG_TO_WARN),
            }
            listed, _ = await asyncio.to_thread(self._rpc.listed_ports, filters)
            if newer := [
                port.id for port in listed if (port.revision_number or 0) > mirror.revision_of(port.id)
            ]:
                self.deliver(("recheck", {"port_ids": newer}))

    async def _fetch_routers(self) -> None:
        try:
            await self._routers.fetch()
        finally:
            self._on_idle()

    async def _await_turn(self, locality: Locality) -> None:
        """After an outage. The server counts the host as alive meanwhile, so it can bind ports here."""
        if self._is_urgent.is_set() or not (pause := self._peers.pause_before_resync()):
            return
        await asyncio.to_thread(self._follower.rejoin, locality)
        self._outage = (
            f"neutron-server is back, and this host's turn to resync comes within {int(pause) + 1} s"
        )
        self._on_idle()
        self._awaits_turn = True
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._is_urgent.wait(), pause)
        self._awaits_turn, self._outage = False, "the resync is not done yet"

    async def _sync(self) -> None:
        if self._locality is None:
            return
        follower, resync = self._follower, Resync.NONE
        announced, taken = follower.announced, follower.mirror.records_taken
        self._asked_at, self._next_asked_at = self._asked_at or self._next_asked_at, None
        try:
            if self._outage:
                await self._await_turn(self._locality)
            resync = max(self._resync, Resync.CHANGES if follower.inbox.has_gap else Resync.NONE)
            self._resync, wanted = Resync.NONE, Wanted(self._locality, self._plugged, self._named_ports)
            if delta := await asyncio.to_thread(follower.catch_up, wanted, resync):
                # Saved first, so that a crash can't leave an older model on disk than in the switch.
                await self._saving.attempt()
                self._adopt(delta)
        except Exception as error:
            self._resync, self._outage = max(self._resync, resync), self._outage and explain(error)
            self._go_offline(explain(error))
            raise
        if wanted.plugged is self._plugged and not self._resync:
            self._is_urgent.clear()
        if not follower.inbox.has_leftovers:
            self._asked_at = None
        if resync and not self._resync:
            LOG.info("neutron: in step, after %d calls", self._rpc.calls_made)
            self._outage = self._confirmed_at = self._next_asked_at = None
            self._has_synced = True
            self._reports.forget()
        self._follow_up(is_resync=bool(resync), is_new_offer=announced != follower.announced)
        if resync or taken != follower.mirror.records_taken:
            self._reports.request_all()
        self._on_idle()
        follower.mirror.raise_refusals()

    def _follow_up(self, *, is_resync: bool, is_new_offer: bool) -> None:
        """Ask for the work that a sync has shown to be needed."""
        follower, mirror = self._follower, self._follower.mirror
        self._peers.follow_up(is_resync=is_resync, is_new_offer=is_new_offer)
        # Fetching a router also binds a port of it that could not be bound before.
        if self._settings.serves_routers and (is_resync or is_new_offer):
            self._routers.fetch_all()
        if is_resync or follower.has_new_listeners:
            self.connection.resync()
        if self._resync or mirror.needs_resync:
            self._request_resync(Resync.FULL if mirror.needs_resync else self._resync)
        elif is_resync or follower.inbox.has_leftovers:
            # Requests that came during an outage were dropped.
            self._request_sync()

    def _adopt(self, delta: Delta) -> None:
        translation = self._follower.translation
        assert translation
        self._model_warnings = [*translation.warnings, *(gap.text for gap in translation.gaps)]
        self.has_model, self.has_routers = True, self.has_routers or translation.has_routers
        self._reports.model_changed(change.id for change in delta.ports)
        self._apply(delta)
