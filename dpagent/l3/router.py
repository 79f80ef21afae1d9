"""One router on this host, or one part of it: its passes, its announcements and its metadata listeners."""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Container, Iterable
from pathlib import Path
from typing import NamedTuple

from dpagent.common.errors import Failure
from dpagent.common.sequences import gone_and_came
from dpagent.host.daemon import Daemon
from dpagent.host.hosted import Hosted
from dpagent.host.listeners import Listeners, Place
from dpagent.host.worker import Worker, off_loop
from dpagent.l3.extension_input import ExtensionInput
from dpagent.l3.ha.member import Conditions, Member
from dpagent.l3.ha.render import HaPlan
from dpagent.l3.ha.sync import ConnectionSync
from dpagent.l3.namespace import Result, RouterNamespace
from dpagent.l3.nftables import Json
from dpagent.l3.render import with_ipv6
from dpagent.l3.settings import RouterSettings
from dpagent.model.locality import Plug
from dpagent.model.routers import RouterInfo
from dpagent.privileged import router as verbs
from dpagent.privileged.links import LOOPBACK

LOG = logging.getLogger(__name__)

# A switch on the way may miss the first.
_SECONDS_TO_ANNOUNCEMENTS = (0, 1, 3)


class RouterSpec(NamedTuple):
    router: RouterInfo
    # None until they have been told of the router, which needs its namespace to exist.
    extensions: ExtensionInput | None


def _moved_floating_ips(old: RouterInfo | None, new: RouterInfo) -> list[str]:
    if not (old and old._part and new._part):
        return []
    return [f"{address}/32" for address, _ in gone_and_came(old._part.places, new._part.places)[1]]


class HostedRouter(Hosted[RouterSpec]):
    namespace: RouterNamespace

    def __init__(
        self,
        namespace: str,
        state_path: Path,
        settings: RouterSettings,
        listeners: Listeners,
        wake: Callable[[], None],
    ) -> None:
        kind = verbs.kind_of(namespace)
        name = f"{'SNAT part of router' if kind is verbs.SNAT_KIND else 'router'} {kind.id_of(namespace)}"
        super().__init__(name, RouterNamespace(namespace, state_path, settings), listeners, wake)
        # As the model has it. It becomes `desired` once the extensions have answered.
        self.wanted: RouterInfo | None = None
        self.has_namespace = False
        # What of it this host can't serve.
        self.lack: str | None = None
        # What the last pass was given, and what came of it.
        self.applied: RouterInfo | None = None
        self.result: Result | None = None
        self._settings = settings
        self.member: Member | None = None
        self._member_plug: object = None
        self.sync = ConnectionSync(name, namespace, wake)
        self._connections_to_end: list[Json] = []
        self._former_neighbours: set[str] = set()
        self._forgetting = Worker(f"neighbours of {name}", self._forget_neighbours, wake)
        self._waiters: list[Callable[[], None]] = []
        self._plugged: set[str] = set()
        self._passing: set[str] = set()
        self._unannounced: dict[str, set[str]] = {}
        self._announcements: set[asyncio.Task[None]] = set()

    @property
    def is_settled(self) -> bool:
        spec = self.desired
        awaits_extensions = spec and not (spec.router is self.wanted and spec.extensions)
        return self.is_idle and self._forgetting.is_idle and (not awaits_extensions or self.error is not None)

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

    def forget_neighbours(self, addresses: Iterable[str]) -> None:
        self._former_neighbours.update(addresses)
        self._forgetting.request()

    async def _forget_neighbours(self) -> None:
        addresses, self._former_neighbours = sorted(self._former_neighbours), set()
        # At worst the kernel finds out for itself, within a minute.
        with contextlib.suppress(Failure, OSError):
            await off_loop(verbs.forget_neighbours, self.namespace.name, addresses)

    def note_check(self, fault: str | None, *, overlapped_a_pass: bool) -> None:
        super().note_check(fault, overlapped_a_pass=overlapped_a_pass)
        if self.namespace.unsaved:
            # Or a later start would bring back the rules that an extension has revoked.
            self.request()

    def devices(self) -> dict[str, str | None]:
        """The device on the switch of each port, or None while that is not known."""
        plugs = self.result.plugs if self.result else {}
        ports = (
            port
            for router in (self.applied, self.wanted)
            if router and self.wanted
            for port in router._plugged_ports
        )
        return {port.id: plugs.get(port.device) for port in ports}

    def follow_ports(self, plug_of: Callable[[str], Plug | None], passing: Container[str]) -> None:
        if not (self.applied and self.result and self.wanted):
            return
        for port in self.applied._plugged_ports:
            plug, device = plug_of(port.id), self.result.plugs[port.device]
            is_plugged = bool(plug and plug.ofport and plug.name == device)
            if is_plugged:
                self._plugged.add(device)
            elif device in self._plugged:
                self._plugged.discard(device)
                # The pass that is under way may have removed it on purpose.
                if any(port.id == each.id for each in self.wanted._plugged_ports):
                    self.repair_after_pause()
            if not (is_plugged and port.id in passing):
                if port.id in self._passing:
                    # Its neighbours may learn otherwise meanwhile.
                    self._unannounced[port.device] = set(self.result.rendering.addresses.get(port.device, ()))
                self._passing.discard(port.id)
                continue
            self._passing.add(port.id)
            if addresses := self._unannounced.pop(port.device, None):
                self._start_announcing(port.device, addresses)
        if self.member and self.result.rendering.ha:
            self.member.update(self._conditions(self.applied, self.result, self.result.rendering.ha))
            self.sync.follow(self.namespace.conntrackd.pid, is_master=self.member.senses.is_master)

    def _conditions(self, router: RouterInfo, result: Result, plan: HaPlan) -> Conditions:
        assert router._ha
        awaited = None
        if down := [port for port in router._plugged_ports if port.id not in self._passing]:
            awaited = f"its port on network {down[0].network_id} is not wired yet"
        elif not router._ha.group.is_announced:
            awaited = "Neutron has not taken up its HA port yet"
        unheard = f"extension {min(result.unheard)} does not know its rules yet" if result.unheard else None
        plugs = tuple(result.plugs[port.device] for port in router.interfaces)
        return Conditions(
            plan, self.namespace.keepalived.pid, result.hold, awaited, unheard, self.lack, plugs
        )

    def _announce_all(self) -> None:
        """One address on each device is enough to draw the router's MAC here."""
        for device, addresses in self.result.rendering.addresses.items() if self.result else ():
            if device != LOOPBACK and addresses:
                self._start_announcing(device, addresses[:1])

    def _start_announcing(self, device: str, addresses: Iterable[str]) -> None:
        task = asyncio.create_task(self._announce(device, sorted(addresses)))
        self._announcements.add(task)
        task.add_done_callback(self._announcements.discard)

    async def _announce(self, device: str, addresses: list[str]) -> None:
        for pause in _SECONDS_TO_ANNOUNCEMENTS:
            await asyncio.sleep(pause)
            try:
                await off_loop(verbs.announce, self.namespace.name, device, addresses)
            except (Failure, OSError) as error:
                LOG.debug("%s: no announcement on %s: %s", self.name, device, error)
                return

    async def remove(self) -> None:
        self._leave_group()
        self.applied = self.result = None
        self._plugged, self._passing, self._unannounced = set(), set(), {}
        await super().remove()

    def _leave_group(self) -> None:
        if self.member:
            self.member.close()
        self.member = self._member_plug = None
        self.sync.follow(None, is_master=False)

    async def _join_group(self, router: RouterInfo, result: Result, *, was_plain: bool) -> None:
        plan = result.rendering.ha
        plug = plan and (result.plugs[plan.vrrp.device], plan.vrrp.group)
        if plug == self._member_plug:
            return
        self._leave_group()
        if plan:
            sockets = await off_loop(
                self.listeners.fetch, verbs.open_ha_sockets, self.namespace.name, plan.vrrp.device
            )
            conditions = self._conditions(router, result, plan)
            self.member = Member(
                self.name, self.namespace.folder, sockets, conditions, self._announce_all, self._wake
            )
            self.member.is_incumbent, self._member_plug = was_plain, plug

    def _daemon_ended(self, daemon: Daemon) -> None:
        super()._daemon_ended(daemon)
        if daemon in (self.namespace.keepalived, self.namespace.conntrackd):
            daemon.pid = None
            self._wake()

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
            LOG.info("%s: in step", self.name)
        was_plain = bool(self.applied and not self.applied._ha)
        if router.gateway and (moved := _moved_floating_ips(self.applied, router)):
            self._unannounced.setdefault(router.gateway.device, set()).update(moved)
        self.applied, self.result = router, result
        await self._join_group(router, result, was_plain=was_plain)
        self._plugged &= set(result.plugs.values())
        for device, addresses in result.new_addresses.items():
            self._unannounced.setdefault(device, set()).update(addresses)
        if self._settings.for_part(router).metadata_address:
            doors = [(port, 4) for port in router.interfaces]
            doors += [(port, 6) for port in with_ipv6(router) if self._settings.metadata_address_v6]
            places = {
                (port.device, version): Place(port.network_id, result.plugs[port.device])
                for port, version in doors
            }
            await self.listeners.serve(router.ns_name, places)
        for waiter in waiters:
            waiter()
