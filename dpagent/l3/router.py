"""One router on this host: its passes, its announcements and its metadata listeners."""

import asyncio
import logging
from collections.abc import Callable, Container
from pathlib import Path

from dpagent.common import tally
from dpagent.common.errors import Failure
from dpagent.host.exits import ExitWatch
from dpagent.host.listeners import Listeners, Place
from dpagent.host.worker import Worker, off_loop
from dpagent.l3.namespace import Guidance, Namespace, Result
from dpagent.l3.nftables import Json
from dpagent.l3.render import RouterSettings
from dpagent.model.locality import Plug
from dpagent.model.routers import RouterInfo
from dpagent.privileged import router as verbs

LOG = logging.getLogger(__name__)

# A switch on the way may miss the first.
_SECONDS_TO_ANNOUNCEMENTS = (0, 1, 3)


class HostedRouter:
    def __init__(
        self,
        router_id: str,
        state_path: Path,
        settings: RouterSettings,
        listeners: Listeners,
        wake: Callable[[], None],
    ) -> None:
        self.wanted: RouterInfo | None = None
        self.has_namespace = False
        # What the last pass was given, and what came of it.
        self.applied: RouterInfo | None = None
        self.result: Result | None = None
        self.worker = Worker(f"router {router_id}", self._work, wake)
        self._id = router_id
        self.namespace = Namespace(router_id, state_path, settings)
        self._listeners = listeners
        self._serves_metadata = settings.metadata_address is not None
        self._wish: tuple[RouterInfo, Guidance] | None = None
        self._endings: list[Json] = []
        self._waiters: list[Callable[[], None]] = []
        self._advertiser = ExitWatch(self._advertiser_died)
        self._is_suspect = False
        self._plugged: set[str] = set()
        self._passing: set[str] = set()
        self._unannounced: dict[str, set[str]] = {}
        self._announcements: set[asyncio.Task[None]] = set()

    @property
    def is_idle(self) -> bool:
        is_done = self.wanted is None or (self._wish is not None and self._wish[0] is self.wanted)
        return self.worker.is_idle and (is_done or self.worker.error is not None)

    def want(self, wanted: RouterInfo | None) -> None:
        """The namespace is made at once. All else waits for `guide`."""
        self.wanted = wanted
        if wanted is None:
            self._wish, self.has_namespace = None, False
        if not self.has_namespace:
            self.worker.request()

    def guide(self, guidance: Guidance, endings: list[Json], waiters: list[Callable[[], None]]) -> None:
        assert self.wanted
        self._endings += endings
        self._waiters += waiters
        if (
            endings
            or waiters
            or not self._wish
            or self._wish[0] is not self.wanted
            or self._wish[1] != guidance
        ):
            self._wish = self.wanted, guidance
            self.worker.request()

    def devices(self) -> dict[str, str | None]:
        """The device on the switch of each port, or None while that is not known."""
        plugs = self.result.plugs if self.result else {}
        ports = (
            port for router in (self.applied, self.wanted) if router and self.wanted for port in router.ports
        )
        return {port.id: plugs.get(port.device) for port in ports}

    def follow_ports(self, plug_of: Callable[[str], Plug | None], passing: Container[str]) -> None:
        if not (self.applied and self.result and self.wanted):
            return
        for port in self.applied.ports:
            plug, device = plug_of(port.id), self.result.plugs[port.device]
            is_plugged = bool(plug and plug.ofport and plug.name == device)
            if is_plugged:
                self._plugged.add(device)
            elif device in self._plugged:
                self._plugged.discard(device)
                self._suspect()
            if not (is_plugged and port.id in passing):
                if port.id in self._passing:
                    # Its neighbours may learn otherwise meanwhile.
                    self._unannounced[port.device] = set(self.result.rendering.addresses[port.device])
                self._passing.discard(port.id)
                continue
            self._passing.add(port.id)
            if addresses := self._unannounced.pop(port.device, None):
                task = asyncio.create_task(self._announce(port.device, sorted(addresses)))
                self._announcements.add(task)
                task.add_done_callback(self._announcements.discard)

    def recheck(self) -> None:
        self._is_suspect = True
        self.worker.request()

    def _suspect(self) -> None:
        self._is_suspect = True
        self.worker.request_after_pause()

    def _advertiser_died(self) -> None:
        tally.daemon_restarts["radvd"] += 1
        LOG.warning("router %s: radvd has ended, and will be replaced", self._id)
        self.worker.request_after_pause()

    async def _announce(self, device: str, addresses: list[str]) -> None:
        for pause in _SECONDS_TO_ANNOUNCEMENTS:
            await asyncio.sleep(pause)
            try:
                await off_loop(verbs.announce, self._id, device, addresses)
            except (Failure, OSError) as error:
                LOG.debug("router %s: no announcement on %s: %s", self._id, device, error)
                return

    async def _work(self) -> None:
        advertiser = self._advertiser.pid
        self._advertiser.follow(None)
        if self.wanted is None:
            self.applied = self.result = None
            self._plugged, self._passing, self._unannounced = set(), set(), {}
            await self._listeners.serve(verbs.namespace_name(self._id), {})
            await off_loop(self.namespace.remove)
            LOG.info("router %s: removed", self._id)
            return
        is_suspect, self._is_suspect = self._is_suspect or self.worker.error is not None, False
        if is_suspect or not self.has_namespace:
            self.namespace.distrust()
            await off_loop(self.namespace.create)
            self.has_namespace = self.wanted is not None
        if self._wish is None:
            return
        (router, guidance), endings, waiters = self._wish, list(self._endings), list(self._waiters)
        result = await off_loop(self.namespace.apply, router, guidance, endings, advertiser)
        del self._endings[: len(endings)], self._waiters[: len(waiters)]
        if not self.applied:
            LOG.info("router %s: in step", self._id)
        self.applied, self.result = router, result
        self._plugged &= set(result.plugs.values())
        self._advertiser.follow(result.advertiser_pid)
        for device, addresses in result.new_addresses.items():
            self._unannounced.setdefault(device, set()).update(addresses)
        if self._serves_metadata:
            places = {
                port.device: Place(port.network_id, result.plugs[port.device]) for port in router.interfaces
            }
            await self._listeners.serve(router.ns_name, places)
        for waiter in waiters:
            waiter()
