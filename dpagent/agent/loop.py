"""The loop. Events only change inputs and wake it; each step computes the difference and applies it."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from typing import TYPE_CHECKING, Any, NoReturn

from dpagent.agent.access import Access
from dpagent.agent.arrivals import plan_reservations
from dpagent.agent.config.settings import Settings
from dpagent.agent.database import Database
from dpagent.agent.dataplane import Dataplane
from dpagent.agent.gate import Gate
from dpagent.agent.marks import Marks, zone_of
from dpagent.agent.source import make_source
from dpagent.agent.takeover.adoption import Takeover
from dpagent.agent.takeover.guard import Guard
from dpagent.agent.takeover.hybrid import HybridPorts
from dpagent.agent.underlay import underlay_warnings
from dpagent.common.backoff import Backoff
from dpagent.common.names import ROUTER_PLUG
from dpagent.dhcp.service import DhcpService, DhcpSettings
from dpagent.host import devices
from dpagent.host.listeners import Listeners
from dpagent.l3.namespace import Guidance
from dpagent.l3.service import RouterService
from dpagent.model.locality import Locality, Plug
from dpagent.model.resources import Port
from dpagent.model.share import Changes, DhcpSegment, Key, Kind, LocalPort, PortState, Verdict
from dpagent.model.store import Delta
from dpagent.model.view import BEING_WIRED, HostView
from dpagent.ovs.inventory import PORT_ID, Inventory
from dpagent.ovs.rows import Update, Write
from dpagent.ovs.wiring import Wiring

if TYPE_CHECKING:
    from dpagent.extensions.manager import Loaded, Manager
    from dpagent.host.metadata import MetadataProxy

LOG = logging.getLogger(__name__)


class Agent:
    def __init__(self, settings: Settings, extensions: Sequence["Loaded"], guard: Guard) -> None:
        self.settings = settings
        self.view = HostView(Locality(settings.host))
        self.inventory = Inventory(settings.switch.integration_bridge)
        self.marks = Marks(self.inventory)
        self.source, self._link = make_source(settings, self, self._model_changed, self.wake)
        self.database = Database(settings.switch, self._switch_changed, self._plan, self.wake)
        self.dataplane = Dataplane(settings, self.wake)
        self._metadata = self._make_metadata_proxy()
        listeners = Listeners(settings.state_path, self._metadata.converse if self._metadata else None)
        self.dhcp = DhcpService(
            DhcpSettings(settings.state_path, settings.dns_domain, settings.metadata), listeners, self.wake
        )
        self.l3 = RouterService(
            self.view.store, settings.state_path, settings.routing, listeners, settings.takeover, self.wake
        )
        self.wiring = Wiring(settings.switch, self.inventory)
        self._takeover = Takeover(settings.switch, self.inventory, self.wake) if settings.takeover else None
        self._guard = guard
        self._hybrid = HybridPorts(self.wake)
        # Called with the seconds that a port has waited for its flows.
        self.on_wired: Callable[[float], None] | None = None
        self._waiting_since: dict[str, float] = {}
        self._access = Access(lambda: not self.database.is_connected or self.dataplane.is_locked_out)
        self._loaded = extensions
        self._extensions: Manager | None = None
        self._gate = Gate(self.view)
        self._woken = asyncio.Event()
        self._stepped = asyncio.Event()
        self._timer: asyncio.TimerHandle | None = None
        self._retry: asyncio.TimerHandle | None = None
        self._retry_backoff = Backoff(1, 60)
        self._is_stepping = False
        self._knows_switch = False
        self._is_switch_new = False
        self._has_compiled = False
        self._has_committed = False
        self._is_wired = False
        self._underlay_is_stale = True
        self._underlay_warnings: list[str] = []
        self._lost_devices: set[str] = set()
        self._logged_warnings: set[str] = set()
        self._uncommitted: dict[str, LocalPort | None] = {}

    def _make_metadata_proxy(self) -> "MetadataProxy | None":
        if not self.settings.metadata:
            return None
        from dpagent.host.metadata import MetadataProxy

        return MetadataProxy(
            self.settings.metadata, lambda network: self.view.store.ports_on(network).values()
        )

    def locality(self) -> Locality:
        return self.view.locality

    def plugged_ids(self) -> Set[str]:
        return self.inventory.plugged_ids()

    def verdict(self, port_id: str) -> Verdict:
        verdict = self._gate.held.get(port_id) or self.view.verdicts.get(port_id, BEING_WIRED)
        if verdict.state is not PortState.ACTIVE:
            return verdict
        if outage := self.dataplane.outage:
            return Verdict(PortState.WAITING, outage)
        return verdict if port_id in self.marks.committed else BEING_WIRED

    def passes_traffic(self, port_id: str) -> bool | None:
        verdict = self.verdict(port_id)
        if verdict is BEING_WIRED or port_id in self._uncommitted or self.dataplane.outage:
            return None
        if verdict.state is PortState.ACTIVE:
            return True
        return False if self._has_committed and self.dhcp.is_idle and self.l3.is_idle else None

    def extension_status(self) -> list[dict[str, Any]]:
        if self._extensions:
            return self._extensions.status()
        waiting = {"state": "starting", "reason": "the switch is not known yet", "details": []}
        return [{"name": name} | waiting for name in self.settings.extensions]

    def dhcp_clients(self) -> Iterator[Port]:
        for server in self.dhcp.servers.values():
            if server.is_serving and server.served and server.served.server.id in self.marks.committed:
                yield from server.served.clients

    def floating_ip_states(self) -> Iterator[tuple[str, Mapping[str, bool]]]:
        return self.l3.floating_ip_states(self.marks.committed)

    @property
    def is_converged(self) -> bool:
        return (
            self.source.is_idle
            and self._has_committed
            and not (self._woken.is_set() or self._is_stepping or self._uncommitted)
            and not (self.view.awaits_vlans or self.inventory.without_ofport)
            and self.database.is_idle
            and self.database.is_listener_settled
            and self._hybrid.is_idle
            and self.dataplane.is_in_step
            and self.dhcp.is_idle
            and self.l3.is_idle
            and (not self._extensions or self._extensions.is_idle)
            and (not self._takeover or self._takeover.is_idle)
        )

    def why_not_wired(self) -> str | None:
        if obstacle := self.database.problem or self._guard.problem or self.dataplane.outage:
            return obstacle
        if not self.source.has_model:
            return "there is no model yet"
        return None if self._is_wired else "the flows are being installed"

    def next_step(self) -> asyncio.Event:
        return self._stepped

    def wake(self, after_seconds: float = 0) -> None:
        if not after_seconds:
            self._woken.set()
            return
        loop = asyncio.get_running_loop()
        when = loop.time() + after_seconds
        if self._timer is None or not loop.time() < self._timer.when() <= when:
            self._timer = loop.call_at(when, self._woken.set)

    async def run(self) -> NoReturn:
        devices.watch_deletions(self._device_deleted)
        self.wake()
        while True:
            await self._woken.wait()
            self._woken.clear()
            self._is_stepping = True
            if self._knows_switch:
                await self._step()
                self.source.host_changed()
            self._is_stepping = False
            self._is_wired |= (
                self._has_committed
                and not (self._uncommitted or self.view.awaits_vlans)
                and self.database.is_idle
            )
            self._access.check()
            self._log_new_warnings()
            self._stepped.set()
            self._stepped = asyncio.Event()

    async def catch_up(self, seconds: float) -> bool:
        """Wait until the model and the switch, as they are now, are applied, or the model is refused."""
        try:
            async with asyncio.timeout(seconds):
                await asyncio.gather(self.database.catch_up(), self.dataplane.catch_up())
                while not (self.is_converged or self._is_refused_and_quiet()):
                    await self._stepped.wait()
        except TimeoutError:
            return self.is_converged
        return True

    def _is_refused_and_quiet(self) -> bool:
        return self.source.is_idle and self.source.error is not None and not self.source.has_model

    def warnings(self) -> Iterator[str]:
        yield from self.settings.warnings
        yield from self.source.warnings
        yield from filter(
            None, (self.database.problem, self._access.problem, self._guard.problem, self._hybrid.problem)
        )
        yield from self.dataplane.warnings()
        yield from self._underlay_warnings
        yield from self._gate.warnings()
        if self._metadata and self._metadata.problem:
            yield self._metadata.problem
        yield from dict.fromkeys(self.view.blocked.values())
        for name in self.inventory.on_trunks:
            yield f"interface {name} is on a trunk bridge; trunks are not supported"
        for segment_id, server in self.dhcp.servers.items():
            yield from (f"DHCP of segment {segment_id}: {problem}" for problem in server.problems)

    def check_underlay(self) -> None:
        self._underlay_warnings = list(underlay_warnings(self.view))
        self._underlay_is_stale = False

    def _log_new_warnings(self) -> None:
        warnings = set(self.warnings())
        for warning in sorted(warnings - self._logged_warnings):
            LOG.warning("%s", warning)
        self._logged_warnings = warnings

    def _model_changed(self, delta: Delta) -> None:
        self.view.apply(delta)
        self.l3.note(delta)
        self._start_clocks(change.id for change in delta.ports)
        if self._extensions:
            self._extensions.note(delta)
        self._underlay_is_stale |= bool(delta.hosts or delta.networks)
        self._retry_backoff.reset()
        self._retry_blocked()

    def _switch_changed(self, update: Update) -> None:
        names, port_ids = self.inventory.apply(update)
        self.marks.recheck(names)
        self._start_clocks(port_ids - self._waiting_since.keys())
        for port_id in port_ids:
            self.view.set_plug(port_id, self.inventory.plug(port_id))
        self._is_switch_new |= update.is_whole
        if not self._knows_switch:
            self._knows_switch = True
            self.view.vlans.restore(self.inventory.stored_vlans)
        if update.bridges:
            self.view.confirm_vlans(self.inventory.stored_vlans)

    def _start_clocks(self, port_ids: Iterable[str]) -> None:
        if self.on_wired:
            plugged = self.inventory.plugged_ids()
            waiting = self._waiting_since | dict.fromkeys(port_ids, time.monotonic())
            self._waiting_since = {
                name: since
                for name, since in waiting.items()
                if name in plugged and name not in self.marks.committed
            }

    def _device_deleted(self) -> None:
        own = filter(None, (self.dhcp.devices() | self.l3.devices()).values())
        self._lost_devices = {name for name in own if not devices.exists(name)}
        if self._lost_devices:
            self.wake()

    def _live_plug(self, port_id: str) -> Plug | None:
        plug = self.inventory.plug(port_id)
        return None if plug and plug.name in self._lost_devices else plug

    def _retry_blocked(self) -> None:
        if self._retry:
            self._retry.cancel()
            self._retry = None
        self.view.unblock_all()
        self.wake()

    def _plan(self) -> list[Write]:
        if self._loaded and not self._extensions:
            return []
        own = self.dhcp.devices() | self._router_devices() if self._has_compiled else None
        writes = self.wiring.plan(self.view.vlans.allocations, own)
        if self._has_committed:
            writes += plan_reservations(self.inventory, self.view)
            writes += self.marks.plan() + (self._takeover.plan() if self._takeover else [])
        return writes

    def _router_devices(self) -> dict[str, str | None]:
        if self.l3.is_informed:
            return self.l3.devices()
        rows = (
            self.inventory.interfaces[name]
            for name in self.inventory.made_by_us
            if name.startswith(ROUTER_PLUG)
        )
        return dict.fromkeys(row.external_ids.get(PORT_ID, "") for row in rows)

    async def _step(self) -> None:
        settings, wiring = self.settings, self.wiring
        if self._is_switch_new:
            self._is_switch_new = False
            await self._guard.check(self.inventory, self._link.rpc if self._link else None)
            self.database.open_listener()
        self.dataplane.set_bridges(wiring.bridges_to_program())
        reach = wiring.physnets(), wiring.tunnels()
        self.view.set_locality(
            Locality(
                settings.host,
                settings.switch.local_ip,
                settings.serves_dhcp,
                *reach,
                settings.enforces_groups,
            )
        )
        has_model = self.source.has_model
        changes = self.view.refresh() if has_model else {}
        if has_model and self.source.has_routers:
            self.l3.refresh(self.view.locality)
        if self._loaded:
            changes = await self._consult_extensions(changes, has_model)
        else:
            for router_id in self.l3.with_namespace():
                self.l3.routers[router_id].guide(Guidance(), [], [])
        if has_model:
            self._hand_out(changes)
        self.dhcp.follow_plugs(self._live_plug)
        self.database.write_if_needed()

        is_ready = self._has_compiled and wiring.own_bridges_are_ready()
        if self._takeover and not self._has_committed:
            # The old flows carry the traffic until ours can carry all of it.
            ports = filter(None, self._uncommitted.values())
            is_ready &= not self.view.awaits_vlans and not any(map(self.view.awaits_uplink, ports))
        committed, refused = await self.dataplane.commit(is_ready)
        self._block(refused)
        if committed:
            self._after_commit()
        if committed and self._extensions:
            await self._extensions.after_commit()
        self.l3.follow_ports(self._live_plug, self.marks.committed)
        if committed and self._takeover:
            self._takeover.displace(self.dhcp.devices(), self.l3.devices())
            if not self._takeover.plan():
                self.dataplane.end_takeover()
        self.database.write_if_needed()
        # A VLAN that was given up and taken again before it was erased needs no write, so no update comes.
        if (
            self.view.awaits_vlans
            and self.database.is_idle
            and self.view.confirm_vlans(self.inventory.stored_vlans)
        ):
            self.wake()
        if self._underlay_is_stale and committed and not self._uncommitted and self.database.is_idle:
            self.check_underlay()

    async def _consult_extensions(self, changes: Changes, has_model: bool) -> Changes:
        extensions = self._extensions = self._extensions or self._start_extensions()
        if has_model:
            extensions.feed(changes, self.source.has_sections)
        await extensions.settle()
        return self._gate.adjust(changes, extensions.held_ports(), extensions.watched_ports())

    def _start_extensions(self) -> "Manager":
        from dpagent.extensions.manager import Core, Manager

        settings, dataplane = self.settings, self.dataplane
        core = Core(
            settings.switch,
            settings.state_path,
            settings.extension_deadline,
            self.view,
            self.inventory,
            self.wiring,
            dataplane.bridges,
            dataplane.zones,
            self.l3,
            self._link,
            self.wake,
        )
        manager = Manager(self._loaded, core)
        if self._link:
            self._link.on_resync = manager.resync
        return manager

    def _hand_out(self, changes: Changes) -> None:
        for key, value in changes.items():
            if key.kind is Kind.DHCP:
                self.dhcp.want(key.id, value if isinstance(value, DhcpSegment) else None)
            elif key.kind is Kind.PORT:
                local = self._uncommitted[key.id] = value if isinstance(value, LocalPort) else None
                self.dataplane.zones.assign(key.id, zone_of(local))
        self.dataplane.compile(changes)
        if not self._has_compiled:
            self._has_compiled = True
            self.dataplane.zones.inherit(self.inventory.zone_owners())
            self.dhcp.remove_leftovers()

    def _block(self, refused: dict[Key, str]) -> None:
        for key, why in refused.items():
            if key.kind is Kind.EXTENSION and self._extensions:
                self._extensions.refused_by_switch(key, why)
            else:
                self.view.block(key, f"the flows of {key} can't be installed: {why}")
            self.wake()
        if refused and self._retry is None:
            self._retry = asyncio.get_running_loop().call_later(
                self._retry_backoff.next_pause(), self._retry_blocked
            )

    def _after_commit(self) -> None:
        for port_id, local in list(self._uncommitted.items()):
            if local and self.view.awaits_uplink(local):
                continue
            was_active = port_id in self.marks.committed
            self.marks.record(port_id, self._uncommitted.pop(port_id))
            if local and self.on_wired and port_id in self._waiting_since:
                self.on_wired(time.monotonic() - self._waiting_since.pop(port_id))
            if local and not was_active:
                self._hybrid.now_filtered(self.inventory.carriers(port_id))
            if was_active != bool(local):
                verdict = self._gate.held.get(port_id) or self.view.verdicts.get(port_id)
                LOG.info("port %s: %s", port_id, ": ".join(filter(None, verdict)) if verdict else "gone")
        self._has_committed = True
        if not self.dataplane.departures and self.view.release_vlans():
            self.wake()
