"""The flows and conntrack zones of all the bridges, as one thing to commit."""

import asyncio
import contextlib
import itertools
from collections.abc import Iterator

from dpagent.agent.config.settings import Settings
from dpagent.agent.loop import Component, Loop, Step
from dpagent.common.backoff import Backoff
from dpagent.common.errors import Failure, explain
from dpagent.features.compute import BASE, Features
from dpagent.model.share import Changes, Key, Kind
from dpagent.model.view import HostView
from dpagent.ovs import conntrack, messages
from dpagent.ovs.bridge import Bridge
from dpagent.ovs.channel import Channel
from dpagent.ovs.flow import Role
from dpagent.ovs.flow_table import Rejected
from dpagent.ovs.wiring import Wiring

# A new bridge's socket appears a moment after its row.
_FAILURES_UNREMARKED = 6
_DEPARTURES_PER_STEP = 200
_CORE_ROLES = Role.INTEGRATION, Role.TUNNEL


class Dataplane(Component):
    def __init__(
        self, loop: Loop, settings: Settings, view: HostView, features: Features, wiring: Wiring
    ) -> None:
        self.bridges: dict[str, Bridge] = {}
        self.zones = conntrack.Zones()
        self._departures: set[Key] = set()
        # The roles of the bridges whose foreign flows are deleted, until the start is over.
        self._evicting = set(Role if settings.takeover else _CORE_ROLES * settings.drops_foreign_flows)
        self._settings = settings
        self._view = view
        self._features = features
        self._wiring = wiring
        self._wake = loop.wake
        self._reconnect = Backoff(0.01, 0.25)
        self._failed_commits = 0
        self._sent_by_dropped_bridges = 0
        self._limited_on: Channel | None = None
        self._limit_problem: str | None = None

    @property
    def flow_mods_sent(self) -> int:
        return self._sent_by_dropped_bridges + sum(bridge.flow_mods_sent for bridge in self.bridges.values())

    @property
    def is_idle(self) -> bool:
        return all(bridge.is_in_step for bridge in self.bridges.values())

    @property
    def obstacle(self) -> str | None:
        """Why the integration bridge may not hold our flows."""
        bridge = self.bridges.get(self._settings.switch.integration_bridge)
        return f"bridge {bridge.name}: {bridge.problem}" if bridge and bridge.problem else None

    @property
    def is_locked_out(self) -> bool:
        """Whether a socket of the switch may be closed to us."""
        return any(bridge.problem and not bridge.is_connected for bridge in self.bridges.values())

    def warnings(self) -> Iterator[str]:
        for bridge in self.bridges.values():
            if bridge.problem and self._failed_commits > _FAILURES_UNREMARKED:
                yield f"bridge {bridge.name}: {bridge.problem}"
            if bridge.role is Role.PHYSICAL:
                if any(bridge.foreign.get(name, ours) != ours for name, ours in bridge.flows.wanted.items()):
                    yield f"bridge {bridge.name} has its own priority-0 flow, left in place of NORMAL"
            elif bridge.foreign:
                yield f"bridge {bridge.name} has {len(bridge.foreign)} foreign flows, which are left in place"
        if self._limit_problem:
            yield f"ports have no limit on their connections: {self._limit_problem}"

    def set_bridges(self) -> None:
        roles = self._wiring.bridges_to_program()
        for name in self.bridges.keys() - roles.keys():
            self._sent_by_dropped_bridges += self.bridges[name].flow_mods_sent
            self.bridges.pop(name).close()
        for name in roles.keys() - self.bridges.keys():
            bridge = self.bridges[name] = Bridge(name, roles[name], self._settings.switch.rundir, self._wake)
            bridge.evicts_foreign = bridge.role in self._evicting
            bridge.flows.set(BASE, self._features.base_flows(bridge.role))

    async def follow(self, step: Step) -> None:
        if self._evicting and step.is_committed and not self._settings.takeover:
            self.stop_evicting()

    def stop_evicting(self) -> None:
        self._evicting = set()
        for bridge in self.bridges.values():
            bridge.evicts_foreign = False

    async def prepare(self, step: Step) -> None:
        tables = {bridge.role: bridge.flows for bridge in self.bridges.values() if bridge.role in _CORE_ROLES}
        self._features.compile(self._pace(step.changes), tables)

    def _pace(self, changes: Changes) -> Changes:
        """Spread a mass removal of remote ports over steps. They allow nothing, so plugs may go first."""
        remote = {key for key in changes if key.kind is Kind.REMOTE_PORT}
        removed = {key for key in remote if changes[key] is None}
        self._departures |= removed
        # A port that comes or changes may take over the MAC or address of one that goes.
        batch = list(itertools.islice(self._departures, _DEPARTURES_PER_STEP if remote == removed else None))
        self._departures.difference_update(batch)
        if self._departures:
            self._wake(0)
        return dict.fromkeys(batch) | {key: value for key, value in changes.items() if key not in removed}

    async def commit(self, step: Step) -> None:
        """Until there is a model, only the physnet bridges are touched, and in a takeover not even they."""
        is_ready = step.has_model and step.may_commit
        bridges = [
            bridge
            for bridge in self.bridges.values()
            if is_ready or (bridge.role is Role.PHYSICAL and not self._settings.takeover)
        ]
        await asyncio.gather(*(self._sync(bridge, step.refused) for bridge in bridges))
        if any(bridge.problem for bridge in bridges):
            self._failed_commits += 1
            self._wake(self._reconnect.next_pause())
        else:
            self._failed_commits = 0
            self._reconnect.reset()
        own = [bridge for bridge in self.bridges.values() if bridge.role in _CORE_ROLES]
        step.is_committed = is_ready and all(bridge.is_connected and not bridge.flows.dirty for bridge in own)
        if step.is_committed and not self._departures and self._view.release_vlans():
            self._wake()

    async def _sync(self, bridge: Bridge, refused: dict[Key, str]) -> None:
        try:
            if bridge.role is Role.INTEGRATION:
                # They are set while the bundle is filled.
                limiting = asyncio.create_task(self._limit_zones(channel := await bridge.connect()))
                try:
                    await bridge.sync(self.zones.flush_requests(), limiting)
                finally:
                    await limiting
                if again := self.zones.flushed():
                    await channel.exchange(again)
            else:
                await bridge.sync()
            bridge.problem = None
        except ConnectionError as error:
            bridge.problem = explain(error)
        except messages.MALFORMED as error:
            bridge.close()
            bridge.problem = f"the switch's reply can't be read: {explain(error)}"
        except Rejected as rejection:
            culprits = {
                key: why for key, why in rejection.culprits.items() if key and key.kind is not Kind.BASE
            }
            refused.update(culprits)
            bridge.problem = None if culprits else f"the switch refuses the pipeline: {rejection}"

    def limit_all_zones_again(self) -> None:
        self.zones.limits_lost()
        self._wake()

    async def _limit_zones(self, channel: Channel) -> None:
        if channel is not self._limited_on:
            self._limited_on = channel
            self.zones.limits_lost()
        add, drop = self.zones.take_limit_changes()
        switch = self._settings.switch
        if add or drop:
            limits = dict.fromkeys(add, self._settings.max_connections_per_port)
            try:
                await asyncio.to_thread(
                    conntrack.set_limits,
                    switch.rundir,
                    channel.switch_pid,
                    switch.datapath_type,
                    limits,
                    drop,
                )
                self._limit_problem = None
            except (Failure, OSError) as error:
                self._limit_problem = explain(error)
                self.zones.limits_lost()

    async def echo(self) -> None:
        for bridge in self.bridges.values():
            if bridge.channel and bridge.is_connected:
                return await bridge.channel.echo()
        return None

    async def catch_up(self) -> None:
        """Return once every outside change made before this call has been noticed."""
        for bridge in list(self.bridges.values()):
            if bridge.channel:
                with contextlib.suppress(ConnectionError):
                    await bridge.channel.exchange(b"")
