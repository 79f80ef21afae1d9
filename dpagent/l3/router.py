"""One router on this host: its passes, its announcements and its metadata listeners."""

import asyncio
import logging
from collections.abc import Callable, Container
from pathlib import Path
from typing import NamedTuple

from dpagent.common.errors import Failure
from dpagent.host.hosted import Hosted
from dpagent.host.listeners import Listeners, Place
from dpagent.host.worker import off_loop
from dpagent.l3.namespace import ExtensionInput, Result, RouterNamespace
from dpagent.l3.nftables import Json
from dpagent.l3.render import RouterSettings
from dpagent.model.locality import Plug
from dpagent.model.routers import RouterInfo
from dpagent.privileged import router as verbs

LOG = logging.getLogger(__name__)

# A switch on the way may miss the first.
_SECONDS_TO_ANNOUNCEMENTS = (0, 1, 3)


class RouterSpec(NamedTuple):
    router: RouterInfo
    # None until they have been told of the router, which needs its namespace to exist.
    extensions: ExtensionInput | None


class HostedRouter(Hosted[RouterSpec]):
    namespace: RouterNamespace

    def __init__(
        self,
        router_id: str,
        state_path: Path,
        settings: RouterSettings,
        listeners: Listeners,
        wake: Callable[[], None],
    ) -> None:
        super().__init__(
            f"router {router_id}", RouterNamespace(router_id, state_path, settings), listeners, wake
        )
        # As the model has it. It becomes `desired` once the extensions have answered.
        self.wanted: RouterInfo | None = None
        self.has_namespace = False
        # What the last pass was given, and what came of it.
        self.applied: RouterInfo | None = None
        self.result: Result | None = None
        self._id = router_id
        self._serves_metadata = settings.metadata_address is not None
        self._connections_to_end: list[Json] = []
        self._waiters: list[Callable[[], None]] = []
        self._plugged: set[str] = set()
        self._passing: set[str] = set()
        self._unannounced: dict[str, set[str]] = {}
        self._announcements: set[asyncio.Task[None]] = set()

    @property
    def is_settled(self) -> bool:
        spec = self.desired
        awaits_extensions = spec and not (spec.router is self.wanted and spec.extensions)
        return self.is_idle and (not awaits_extensions or self.error is not None)

    def set_router(self, wanted: RouterInfo | None) -> None:
        """The namespace is made at once. All else waits for `set_extension_input`."""
        self.wanted = wanted
        self.has_namespace &= wanted is not None
        if not self.has_namespace:
            self.want(RouterSpec(wanted, None) if wanted else None)

    def set_extension_input(
        self, extensions: ExtensionInput, connections_to_end: list[Json], waiters: list[Callable[[], None]]
    ) -> None:
        """Each of `waiters` is called once this is in force."""
        assert self.wanted and self.desired
        self._connections_to_end += connections_to_end
        self._waiters += waiters
        is_new = self.desired.router is not self.wanted or self.desired.extensions != extensions
        if is_new or connections_to_end or waiters:
            self.want(RouterSpec(self.wanted, extensions))

    def note_check(self, fault: str | None, *, overlapped_a_pass: bool) -> None:
        super().note_check(fault, overlapped_a_pass=overlapped_a_pass)
        if self.namespace.unsaved:
            # Or a later start would bring back the rules that an extension has revoked.
            self.request()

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
                self.repair_after_pause()
            if not (is_plugged and port.id in passing):
                if port.id in self._passing:
                    # Its neighbours may learn otherwise meanwhile.
                    self._unannounced[port.device] = set(self.result.rendering.network.addresses[port.device])
                self._passing.discard(port.id)
                continue
            self._passing.add(port.id)
            if addresses := self._unannounced.pop(port.device, None):
                task = asyncio.create_task(self._announce(port.device, sorted(addresses)))
                self._announcements.add(task)
                task.add_done_callback(self._announcements.discard)

    async def _announce(self, device: str, addresses: list[str]) -> None:
        for pause in _SECONDS_TO_ANNOUNCEMENTS:
            await asyncio.sleep(pause)
            try:
                await off_loop(verbs.announce, self._id, device, addresses)
            except (Failure, OSError) as error:
                LOG.debug("router %s: no announcement on %s: %s", self._id, device, error)
                return

    async def remove(self) -> None:
        self.applied = self.result = None
        self._plugged, self._passing, self._unannounced = set(), set(), {}
        await super().remove()

    async def apply(self, spec: RouterSpec, is_suspect: bool) -> None:
        (router, extensions), to_end, waiters = spec, list(self._connections_to_end), list(self._waiters)
        with self._changing_daemons():
            if is_suspect or not self.has_namespace:
                await off_loop(self.namespace.create)
                self.has_namespace = self.wanted is not None
            if extensions is None:
                return
            result = await off_loop(self.namespace.apply, router, extensions, to_end)
        del self._connections_to_end[: len(to_end)], self._waiters[: len(waiters)]
        if not self.applied:
            LOG.info("router %s: in step", self._id)
        self.applied, self.result = router, result
        self._plugged &= set(result.plugs.values())
        for device, addresses in result.new_addresses.items():
            self._unannounced.setdefault(device, set()).update(addresses)
        if self._serves_metadata:
            places = {
                port.device: Place(port.network_id, result.plugs[port.device]) for port in router.interfaces
            }
            await self.listeners.serve(router.ns_name, places)
        for waiter in waiters:
            waiter()
