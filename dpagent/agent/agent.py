"""The agent: its components, in the order in which each stage of a step calls them."""

import asyncio
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from dpagent.agent import log
from dpagent.agent.components.access import Access
from dpagent.agent.components.database import Database
from dpagent.agent.components.dataplane import Dataplane
from dpagent.agent.components.model import Computation
from dpagent.agent.components.namespaces import Namespaces
from dpagent.agent.components.ports import WiredPorts
from dpagent.agent.components.probe import Probe
from dpagent.agent.components.switch import Switch
from dpagent.agent.components.trunk_bridges import TrunkBridges
from dpagent.agent.components.underlay import Underlay
from dpagent.agent.config.settings import Settings
from dpagent.agent.health.component import Health
from dpagent.agent.history.observing import Observer
from dpagent.agent.history.recorder import Recorder
from dpagent.agent.loop import Component, Loop
from dpagent.agent.reporter import HostReporter
from dpagent.agent.snapshot import DhcpState, Snapshot, SourceState, final_verdict
from dpagent.agent.source import make_source
from dpagent.agent.takeover.adoption import Takeover
from dpagent.agent.takeover.guard import Guard
from dpagent.agent.takeover.hybrid import HybridPorts
from dpagent.features.base import FeatureSettings
from dpagent.features.compute import Features
from dpagent.model.locality import Locality
from dpagent.model.resources import DHCP_OWNER, is_derived
from dpagent.model.share import BEING_WIRED, Verdict
from dpagent.model.store import Delta
from dpagent.model.view import HostView
from dpagent.ovs.inventory import Inventory
from dpagent.ovs.rows import Update
from dpagent.ovs.wiring import Wiring

if TYPE_CHECKING:
    from dpagent.agent.components.extensions import Extensions
    from dpagent.dhcp.server import Server
    from dpagent.extensions.manager import Loaded
    from dpagent.sources.neutron.connection import SharedConnection


def feature_settings(settings: Settings) -> FeatureSettings:
    return FeatureSettings(
        settings.switch.underlay_version,
        settings.permitted_ethertypes,
        settings.enforces_groups,
        bool(settings.metrics),
        settings.dns_domain,
        settings.metadata,
        settings.routing,
        settings.answers_arp,
        settings.snooping,
    )


class Agent:
    def __init__(self, settings: Settings, loaded: Sequence["Loaded"], guard: Guard) -> None:
        self.settings = settings
        self.loop = loop = Loop()
        self.view = view = HostView(Locality(settings.host))
        self.inventory = inventory = Inventory(settings.switch.integration_bridge)
        self.wiring = Wiring(settings.switch, inventory)
        self.features = Features(view, feature_settings(settings))
        self.source, connection = make_source(settings, HostReporter(self), self._model_changed, loop.wake)

        self.dataplane = Dataplane(loop, settings, view, self.features, self.wiring)
        self.database = Database(loop, settings.switch, view, inventory, self._switch_changed)
        self.ports = WiredPorts(loop, view, inventory, self.dataplane.zones, self._verdict)
        self.namespaces = Namespaces(loop, settings, self.source, view, inventory, self.ports.committed)
        self._switch = Switch(
            loop,
            settings,
            view,
            self.wiring,
            self.dataplane,
            self.namespaces.devices,
            guard,
            connection.rpc if connection else None,
        )
        self._computation = Computation(loop, self.source, view, self.features)
        self._extensions = self._host_extensions(loaded, connection) if loaded else None
        self._underlay = Underlay(view)
        self._forwarder_probe = Probe(loop, "ovs-vswitchd", self.dataplane.echo)
        self._database_probe = Probe(loop, "ovsdb-server", self.database.echo)
        self.health = Health(self)
        takeover = Takeover(loop, settings, view, inventory, self.dataplane, self.ports, self.namespaces)
        self.history = Recorder(loop, view, settings.state_path, Observer(self).observe)
        components = (
            self._forwarder_probe,
            self._database_probe,
            self._switch,
            self._computation,
            self.namespaces,
            self._extensions,
            self.dataplane,
            self.ports,
            self._snooper() if settings.snooping else None,
            self._busy_zones() if settings.lifts_connection_limits else None,
            takeover if settings.takeover else None,
            HybridPorts(loop, inventory),
            TrunkBridges(loop, inventory) if settings.neutron else None,
            self.database,
            self._underlay,
            self.health,
            Access(loop, lambda: not self.database.is_connected or self.dataplane.is_locked_out),
            self.history,
        )
        loop.components = list(filter(None, components))
        loop.standing_warnings = settings.warnings
        loop.after_step = self.source.host_changed

    def _snooper(self) -> Component:
        # Its packet library is slow to import.
        from dpagent.agent.components.snooping import Snooper

        bridge, state_path = self.settings.switch.integration_bridge, self.settings.state_path
        return Snooper(self.loop, self.view, self.dataplane, bridge, state_path, self.ports.committed)

    def _busy_zones(self) -> Component:
        from dpagent.agent.components.busy_zones import BusyZones

        return BusyZones(self.settings.switch, self.settings.max_connections_per_port, self.dataplane)

    def _host_extensions(
        self, loaded: Sequence["Loaded"], connection: "SharedConnection | None"
    ) -> "Extensions":
        # An agent with no extensions never loads their machinery.
        from dpagent.agent.components.extensions import Extensions
        from dpagent.extensions.manager import Core

        core = Core(
            self.settings.switch,
            self.settings.state_path,
            self.settings.extension_deadline,
            self.view,
            self.inventory,
            self.wiring,
            self.dataplane.bridges,
            self.dataplane.zones,
            self.namespaces.l3,
            connection,
            self.loop.wake,
        )
        extensions = Extensions(loaded, core, self.source)
        if connection:
            connection.on_resync = extensions.resync
        return extensions

    @property
    def silent_daemon(self) -> str | None:
        """Why a question to the switch would get no answer."""
        return self._forwarder_probe.obstacle or self._database_probe.obstacle

    def _model_changed(self, delta: Delta) -> None:
        self.view.apply(delta)
        self.ports.switch_changed(*self._switch.ports_changed(delta.ports))
        self.namespaces.ports_changed(delta.ports)
        self.ports.start_clocks(change.id for change in delta.ports)
        if self._extensions:
            self._extensions.model_changed(delta)
        self.history.model_changed(delta)
        self._underlay.is_stale |= bool(delta.hosts or delta.networks)
        self._computation.model_changed(delta)

    def _switch_changed(self, update: Update) -> None:
        self.ports.switch_changed(*self._switch.update(update))

    async def catch_up(self, seconds: float) -> bool:
        """Wait until the model and the switch, as they are now, are applied, or the model is refused."""
        source = self.source
        try:
            async with asyncio.timeout(seconds):
                await asyncio.gather(self.database.catch_up(), self.dataplane.catch_up())
                while not (
                    self.loop.is_converged or (source.is_idle and source.error and not source.has_model)
                ):
                    await self.loop.next_news().wait()
        except TimeoutError:
            return self.loop.is_converged
        return True

    def inspect(self) -> Snapshot:
        """A snapshot for an operator, with a fresh look at what sends no events."""
        if self.loop.is_converged:
            self._underlay.check()
        return self.snapshot()

    def snapshot(self) -> Snapshot:
        view, source, wired, l3 = self.view, self.source, self.ports.committed, self.namespaces.l3
        ports = self.verdicts(view.verdicts)
        return Snapshot(
            phase=self.loop.phase,
            is_converged=self.loop.is_converged,
            obstacle=self.loop.obstacle,
            warnings=[*self.loop.warnings(), *filter(None, [log.problem()])],
            source=SourceState(*(getattr(source, name) for name in SourceState._fields)),
            bridges=tuple(self.dataplane.bridges),
            has_bridges=self.wiring.own_bridges_are_ready(),
            flow_mods_sent=self.dataplane.flow_mods_sent,
            locality=view.locality,
            networks=dict(view.store.networks),
            segments=dict(view.local_segments),
            plugs={name: plug for name in view.verdicts if (plug := view.plug_of(name))},
            ports=ports,
            own_ports={
                name
                for name in ports
                if (port := view.store.ports.get(name))
                and (port.device_owner == DHCP_OWNER or is_derived(name))
            },
            port_names={
                name: port.name for name in ports if (port := view.store.ports.get(name)) and port.name
            },
            wired=dict(wired),
            dhcp={
                name: _dhcp_state(server, ports.get(server.desired.server.id, BEING_WIRED))
                for name, server in self.namespaces.dhcp.servers.items()
                if server.desired
            },
            routers=l3.verdicts(lambda name: ports.get(name, BEING_WIRED)),
            placements={name: each.placement for name, each in l3.local.items()},
            ha=l3.ha_states(),
            gateway_leases=l3.leases(),
            extensions=self._extensions.status() if self._extensions else [],
            health=self.health.rows,
        )

    @property
    def held_ports(self) -> dict[str, Verdict]:
        """Those that an extension keeps down."""
        return dict(self._extensions.held.verdicts) if self._extensions else {}

    @property
    def outage(self) -> str | None:
        """Why no port is known to pass traffic."""
        return self._forwarder_probe.obstacle or self.dataplane.obstacle

    def verdicts(self, port_ids: Iterable[str]) -> dict[str, Verdict]:
        """For those of the ports that are bound or plugged here."""
        known, wired, outage = self.view.verdicts, self.ports.committed, self.outage
        return {
            name: final_verdict(self._verdict(name) or known[name], is_wired=name in wired, outage=outage)
            for name in port_ids
            if name in known
        }

    def _verdict(self, port_id: str) -> Verdict | None:
        held = self._extensions.held.verdicts.get(port_id) if self._extensions else None
        return held or self.view.verdicts.get(port_id)


def _dhcp_state(server: "Server", port: Verdict) -> DhcpState:
    trouble = server.reason or port.reason or (None if server.is_serving else "dnsmasq is being started")
    pools, leases, _ = server.namespace.pool_usage()
    return DhcpState(trouble, server.problems, server.namespace.dnsmasq.reloads, pools, leases)
