"""What OVSDB says of the host, and the bridges and ports that the agent keeps there."""

import copy
import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING

from dpagent.agent.components.dataplane import Dataplane
from dpagent.agent.config.settings import Settings
from dpagent.agent.interface_ids import InterfaceIds
from dpagent.agent.loop import Component, Loop, Phase, Step
from dpagent.agent.takeover.guard import Guard
from dpagent.model.locality import Locality
from dpagent.model.resources import Port
from dpagent.model.store import Change
from dpagent.model.view import HostView
from dpagent.ovs.rows import Update, Write
from dpagent.ovs.wiring import Wiring

if TYPE_CHECKING:
    from dpagent.sources.neutron.rpc import Rpc


class Switch(Component):
    def __init__(
        self,
        loop: Loop,
        settings: Settings,
        view: HostView,
        wiring: Wiring,
        dataplane: Dataplane,
        own_devices: Callable[[], Mapping[str, str | None]],
        guard: Guard,
        rpc: "Rpc | None",
    ) -> None:
        self._loop = loop
        self._settings = settings
        self._view = view
        self._wiring = wiring
        self._inventory = wiring.inventory
        self._dataplane = dataplane
        self._own_devices = own_devices
        self._guard = guard
        self._rpc = rpc
        self._is_new = False
        # What was wanted when OVSDB, as it is now, needed no write.
        self._satisfied: object = None
        self._interface_ids = InterfaceIds(view.store.ports)

    @property
    def is_idle(self) -> bool:
        return not self._inventory.without_ofport

    @property
    def obstacle(self) -> str | None:
        return self._guard.problem

    def update(self, update: Update) -> tuple[set[str], set[str]]:
        """Returns the names of the interfaces that changed, and the port ids that they carry or carried."""
        rows = self._interface_ids.translate(update.interfaces, is_whole=update.is_whole)
        names, port_ids = self._take_in(dataclasses.replace(update, interfaces=rows))
        self._is_new |= update.is_whole
        if self._loop.phase is Phase.AWAITING_SWITCH:
            self._loop.reach(Phase.AWAITING_MODEL)
            self._view.vlans.restore(self._inventory.stored_vlans)
            self._view.subport_numbers.restore(
                {each.name: number for number, each in self._inventory.subports().items()}
            )
        if update.bridges:
            self._view.confirm_vlans(self._inventory.stored_vlans)
        return names, port_ids

    def ports_changed(self, changes: Iterable[Change[Port]]) -> tuple[set[str], set[str]]:
        """Like `update`, for the interfaces that name a port by its UUID for libvirt."""
        if rows := self._interface_ids.ports_changed(changes):
            return self._take_in(Update(False, {}, rows, self._inventory.interface_types))
        return set(), set()

    def _take_in(self, update: Update) -> tuple[set[str], set[str]]:
        self._satisfied = None
        names, port_ids = self._inventory.apply(update)
        for port_id in port_ids:
            self._view.set_plug(port_id, self._inventory.plug(port_id))
        return names, port_ids

    async def prepare(self, step: Step) -> None:
        settings, wiring = self._settings, self._wiring
        if self._is_new:
            self._is_new = False
            await self._guard.check(self._inventory, self._rpc)
        self._dataplane.set_bridges()
        uplinks = wiring.physnets(), wiring.tunnels()
        self._view.set_locality(
            Locality(
                settings.host,
                settings.switch.local_ip,
                settings.serves_dhcp,
                *uplinks,
                settings.enforces_groups,
                self._inventory.interface_types,
            )
        )
        step.may_commit &= wiring.own_bridges_are_ready()

    def writes(self) -> list[Write]:
        """Planning goes through every device of the agent's own, and most steps change none."""
        vlans, devices, added = self._view.vlans.allocations, self._own_devices(), self._wiring.additions
        wanted = vlans, devices, added.bridges, added.ports, added.ids, added.not_ready
        if wanted == self._satisfied:
            return []
        writes = self._wiring.plan(vlans, devices)
        self._satisfied = None if writes else tuple(map(copy.copy, wanted))
        return writes
