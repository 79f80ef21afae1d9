"""The source that follows neutron-server, and carries on from disk while that is away.

Only a failed resync, a failed heartbeat or a lost broker takes it offline. All other work fails alone.
"""

import asyncio
import collections
import logging
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import NoReturn

from dpagent.common.errors import Failure, explain
from dpagent.model.locality import Locality
from dpagent.model.resources import Model
from dpagent.model.store import Delta, difference
from dpagent.sources import cache
from dpagent.sources.feed import Feed
from dpagent.sources.neutron import dhcp_ports, distribution
from dpagent.sources.neutron.connection import SharedConnection
from dpagent.sources.neutron.fetching import Fetch
from dpagent.sources.neutron.ha_reports import HaReports
from dpagent.sources.neutron.lease_reports import LeaseReports
from dpagent.sources.neutron.mirror import Mirror
from dpagent.sources.neutron.port_reports import PortReports
from dpagent.sources.neutron.records import Fields
from dpagent.sources.neutron.registration import Registration
from dpagent.sources.neutron.routers import Fetched, Routers
from dpagent.sources.neutron.rpc import CORE, L3_TOPIC, Notice, Rpc, Unreachable
from dpagent.sources.neutron.saved_cloud import Cloud, SavedCloud
from dpagent.sources.neutron.settings import NeutronSettings
from dpagent.sources.neutron.translate import Translation
from dpagent.sources.neutron.trunk_reports import TrunkReports
from dpagent.sources.source import HostReport

LOG = logging.getLogger(__name__)

_NOTICES_THAT_WAIT = 200
# A change to a router's helpers or forwardings comes only as a push.
_ROUTER_TOPICS = L3_TOPIC, "neutron-vo-ConntrackHelper-1.0", "neutron-vo-PortForwarding-1.3"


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
        self.has_routers = not settings.serves_routers
        self._loop = asyncio.get_running_loop()
        self._settings = settings
        self._report = report
        self._apply = apply
        self._on_idle = on_idle
        rpc = self._rpc = Rpc(settings, host, cache.messaging_lock_path(state_path), self._broker_trouble)
        self._registration = Registration(settings)
        self._mirror = Mirror(host)
        self._translation: Translation | None = None
        self._saved = SavedCloud(state_path)
        self._to_save: Cloud | None = None
        self._notices: collections.deque[Notice] = collections.deque()
        # Apart from the other notices, since a resync of the rest does not replace these.
        self._fetched_routers: collections.deque[Fetched] = collections.deque()
        self._locality: Locality | None = None
        self._plugged = self._named_ports = frozenset[str]()
        self._announced: Fields = {}
        self._needs_resync = True
        self._has_synced = self._lost_broker = self._has_new_listeners = False
        self._confirmed_at: float | None = None
        self._outage: str | None = None
        self._disk_warning: str | None = None
        self._dhcp_warnings: list[str] = []

        self._port_reports = PortReports(host, report, lambda: self._mirror.ports, self._stand_ins)
        leases_path = cache.lease_reports_path(state_path)
        leases = LeaseReports(host, report, lambda: self._mirror.ports, leases_path, on_idle)
        # Either report can make a port ACTIVE, and two at once could tell Nova twice.
        turn = asyncio.Lock()
        self._syncing = Feed("the model may be out of date", self._sync, on_idle)
        self._saving = Feed(cache.NOT_SAVED, self._save, on_idle)
        self._heartbeats = Feed("heartbeats fail", self._send_heartbeats, on_idle)
        self._tunnels = self._online_feed("other hosts are not told of our tunnels", self._announce_tunnels)
        self._router_feed = self._online_feed("routers may be out of date", self._fetch_routers)
        ha_feed = self._online_feed("HA routers' states are not reported", self._report_ha_states)
        trunk_feed = self._online_feed(
            "trunks' states are not reported", lambda: self._trunk_reports.send(rpc, turn)
        )
        self._reports = (
            ha_feed,
            self._online_feed("ports' states are not reported", lambda: self._port_reports.send(rpc, turn)),
            trunk_feed,
            self._online_feed("leases are not reported", lambda: leases.send(rpc, turn)),
            self._online_feed("floating IPs' states are not reported", self._report_floating_ips),
        )
        self._fetching = self._syncing, self._tunnels, self._router_feed
        self._savers = self._saving, leases.saving
        self._feeds = *self._fetching, *self._reports, *self._savers, self._heartbeats
        self._routers = Routers(rpc, host, self._router_feed.request, self._deliver_routers)
        self._ha_reports = HaReports(lambda: self._mirror, self._routers.refetch, ha_feed.request)
        self._trunk_reports: TrunkReports = TrunkReports(lambda: self._mirror, report, trunk_feed.request)
        self.connection = SharedConnection(rpc, lambda: self.is_connected, self._request_sync)
        for topic in _ROUTER_TOPICS if settings.serves_routers else ():
            rpc.route(topic, CORE, self._routers.take)
        if settings.is_distributed:
            rpc.route(distribution.TOPIC, CORE, lambda method, arguments: self._deliver((method, arguments)))

    @property
    def has_model(self) -> bool:
        return self._translation is not None

    @property
    def is_connected(self) -> bool:
        return self._has_synced and not self._outage

    @property
    def is_idle(self) -> bool:
        return bool(self._outage) or (self._has_synced and all(feed.is_idle for feed in self._fetching))

    @property
    def age_seconds(self) -> float | None:
        failing_since = [feed.failing_since for feed in (self._syncing, self._router_feed)]
        since = min(filter(None, [*failing_since, self._confirmed_at]), default=None)
        if not self.is_connected and not self._confirmed_at:
            return None
        return round(time.time() - since, 1) if since else 0

    @property
    def warnings(self) -> list[str]:
        # An outage explains the failure of all that needs the server.
        feeds = self._savers if self._outage else self._feeds
        lines = [self._outage and f"offline: {self._outage}", *(feed.warning for feed in feeds)]
        if translation := self._translation:
            lines += [*translation.warnings, *(gap.text for gap in translation.gaps)]
        lines += [*self._routers.skipped.values(), *self._dhcp_warnings, self._disk_warning]
        return [line for line in lines if line]

    def reload(self) -> None:
        self._needs_resync = True
        self._syncing.request()

    def want_ports(self, port_ids: frozenset[str]) -> None:
        """Keep these in the model, wherever they are."""
        self._named_ports = port_ids
        self._request_sync()

    def host_changed(self) -> None:
        locality, plugged = self._report.locality(), self._report.plugged_ids()
        if locality != self._locality or plugged != self._plugged:
            is_first, self._locality, self._plugged = not self._locality, locality, frozenset(plugged)
            (self.reload if is_first else self._request_sync)()
        for feed in self._reports:
            feed.request()

    async def run(self) -> NoReturn:
        await self._start_from_disk()
        async with asyncio.TaskGroup() as tasks:
            for feed in self._feeds:
                tasks.create_task(feed.run())
            while True:
                await asyncio.sleep(self._settings.report_interval)
                self._heartbeats.request()
        raise AssertionError("that runs for ever")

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

    def _stand_ins(self, port_id: str) -> list[str]:
        routers = self._mirror.routers.values()
        served = (
            each for each in routers if each.distribution and each.distribution.agent_gateway == port_id
        )
        return [distribution.outside_port_id(router.id) for router in served]

    def _request_sync(self) -> None:
        # During an outage, attempts keep to their growing pauses.
        if not self._outage:
            self._syncing.request()

    def _deliver(self, notice: Notice) -> None:
        self._notices.append(notice)
        # Nearly all of a large cloud's news is of other hosts' ports. It is kept for its revisions.
        can_wait = self._syncing.is_idle and len(self._notices) <= _NOTICES_THAT_WAIT
        if not (can_wait and self._mirror.can_wait(notice)):
            self._loop.call_soon_threadsafe(self._request_sync)

    def _deliver_routers(self, fetched: Fetched) -> None:
        self._fetched_routers.append(fetched)
        self._request_sync()

    def _broker_trouble(self, cause: str) -> None:
        def note() -> None:
            self._lost_broker = True
            self._request_sync()
            self._go_offline(f"the broker can't be reached: {cause}")

        self._loop.call_soon_threadsafe(note)

    def _go_offline(self, reason: str) -> None:
        if self.is_connected:
            self._confirmed_at = time.time()
        self._outage, self._needs_resync = self._outage or reason, True
        self._on_idle()

    async def _start_from_disk(self) -> None:
        try:
            if not (saved := await asyncio.to_thread(self._saved.load)):
                return
            if saved.host != self._mirror.host:
                raise Failure(f"{self._saved.path} is not used: it is of host {saved.host}")
            self._confirmed_at = self._saved.path.stat().st_mtime
        except (Failure, OSError) as error:
            self._disk_warning = explain(error)
            return
        mirror = self._mirror = Mirror.from_saved(saved)
        if not self._settings.serves_routers:
            mirror.routers, mirror.knows_routers = {}, False
        if not self._settings.is_distributed:
            mirror.routing_macs = {}
        self._routers.remember(mirror.routers.values())
        await self._adopt(await asyncio.to_thread(Translation, mirror, None, self._settings.extensions))

    async def _save(self) -> None:
        assert self._to_save
        await asyncio.to_thread(self._saved.save, self._to_save)
        self._disk_warning = None

    async def _send_heartbeats(self) -> None:
        # While offline, each attempt to resync begins with a heartbeat of its own.
        if not self._locality or not self.is_connected:
            return
        mirror, send = self._mirror, self._registration.send_heartbeats
        try:
            if await asyncio.to_thread(send, self._rpc, self._locality, mirror, self.connection.pins):
                self.reload()
        except Failure as error:
            self._request_sync()
            self._go_offline(str(error))
            return
        if not any(feed.warning for feed in (self._syncing, self._router_feed, self._saving)):
            self._saved.confirm()
        # Nothing tells us when a migration is called off, or an address comes free for a DHCP port.
        migrating = [name for name, port in dict(mirror.ports).items() if len(port.hosts) > 1]
        if migrating or self._dhcp_warnings:
            self._deliver(("recheck", {"port_ids": migrating}))

    async def _announce_tunnels(self) -> None:
        """Stock agents without l2population learn of this host from it."""
        arguments = {"tunnel_ip": self._announced["tunneling_ip"], "host": self._mirror.host}
        for kind in self._announced["tunnel_types"]:
            await asyncio.to_thread(self._rpc.plugin, "tunnel_sync", "1.4", tunnel_type=kind, **arguments)
        self._on_idle()

    async def _fetch_routers(self) -> None:
        try:
            await self._routers.fetch()
        finally:
            self._on_idle()

    async def _report_ha_states(self) -> None:
        await self._ha_reports.send(self._rpc, self._report.ha_states())

    async def _report_floating_ips(self) -> None:
        await self._routers.report(self._report.floating_ip_states())

    async def _sync(self) -> None:
        if self._locality is None:
            return
        is_resync, self._needs_resync, announced = self._needs_resync, False, self._announced
        taken = self._mirror.records_taken
        try:
            if translation := await asyncio.to_thread(
                self._catch_up, self._locality, self._plugged, is_resync
            ):
                # Saved first, so that a crash can't leave an older model on disk than in the switch.
                await self._saving.attempt()
                await self._adopt(translation)
        except Exception as error:
            self._go_offline(explain(error))
            raise
        if is_resync and not self._needs_resync:
            LOG.info("neutron: in step, after %d calls", self._rpc.calls_made)
            self._outage, self._confirmed_at, self._has_synced = None, None, True
            self._port_reports.forget()
            self._ha_reports.forget()
            self._trunk_reports.forget()
        if is_resync or announced != self._announced:
            self._tunnels.request()
            # Fetching a router also binds a port of it that could not be bound before.
            if self._settings.serves_routers:
                self._routers.fetch_all()
        if is_resync or self._has_new_listeners:
            self.connection.resync()
        if self._needs_resync or self._mirror.needs_resync:
            self.reload()
        elif is_resync:
            # Requests that came during an outage were dropped.
            self._request_sync()
        # Each change is pushed in two versions, and each report looks at all the ports.
        if is_resync or translation or self._settings.serves_routers or taken != self._mirror.records_taken:
            for feed in self._reports:
                feed.request()
        self._on_idle()
        self._mirror.raise_refusals()

    def _catch_up(self, locality: Locality, plugged: frozenset[str], is_resync: bool) -> Translation | None:
        """Runs off the loop, and alone touches the mirror. Returns a model if there is a new one."""
        rpc, mirror = self._rpc, self._mirror
        if is_resync:
            # What was sent before now is in the answers that follow.
            self._notices.clear()
            rpc.listen(self._deliver, for_dhcp=locality.serves_dhcp)
            if self._lost_broker:
                rpc.await_listeners()
                self._lost_broker = False
        self._has_new_listeners = rpc.start_listeners()
        offered = self._registration.capabilities(locality)
        is_new_offer, self._announced = offered != self._announced, offered
        if is_resync or is_new_offer or self._has_new_listeners:
            self._registration.send_heartbeats(rpc, locality, mirror, self.connection.pins)
        if is_resync:
            mirror = Mirror(mirror.host)
            mirror.named = self._named_ports
        fetch = Fetch(mirror, rpc, self._settings)
        if is_resync:
            fetch.afresh(self._mirror, plugged, for_dhcp=locality.serves_dhcp)
        mirror.set_plugged(plugged)
        mirror.set_named(self._named_ports)
        mirror.has_changed |= is_new_offer
        while self._notices:
            mirror.take(self._notices.popleft())
        while self._fetched_routers:
            mirror.take_routers(*self._fetched_routers.popleft())
        if not mirror.has_work:
            return None
        fetch.complete()
        if mirror.has_changed and mirror.knows_dhcp_ports:
            self._dhcp_warnings = list(dhcp_ports.reconcile(rpc, mirror, locality))
            fetch.complete()
        self._mirror = mirror
        if not mirror.has_changed:
            return None
        mirror.has_changed, self._to_save = False, mirror.to_save()
        return Translation(mirror, self._translation, self._settings.extensions)

    async def _adopt(self, translation: Translation) -> None:
        old = self._translation.model if self._translation else Model()
        delta = await asyncio.to_thread(difference, old, translation.model)
        self._translation = translation
        self.has_routers |= translation.has_routers
        self._apply(delta)
