"""Deleting the trunks' bridges that have lost their guests, where os-vif has not."""

import time

from dpagent.agent.loop import Component, Loop, Step
from dpagent.ovs import trunks
from dpagent.ovs.inventory import Inventory
from dpagent.ovs.rows import DeleteBridge, Write

# os-vif makes the bridge before libvirt plugs the guest into it.
SECONDS_EMPTY = 60.0


class TrunkBridges(Component):
    def __init__(self, loop: Loop, inventory: Inventory) -> None:
        self._wake = loop.wake
        self._inventory = inventory
        self._deadlines: dict[str, float] = {}

    def _empty(self) -> set[str]:
        inventory = self._inventory
        names = {name for name in inventory.bridges if name.startswith(trunks.BRIDGE_PREFIX)}
        if names := names - {inventory.interfaces[name].bridge for name in inventory.on_trunks}:
            names -= {row.bridge for row in inventory.interfaces.values() if row.name != row.bridge}
        return names

    async def follow(self, step: Step) -> None:
        now = time.monotonic()
        self._deadlines = {name: self._deadlines.get(name, now + SECONDS_EMPTY) for name in self._empty()}
        if later := [deadline - now for deadline in self._deadlines.values() if deadline > now]:
            self._wake(min(later))

    def writes(self) -> list[Write]:
        due = {name for name, deadline in self._deadlines.items() if deadline <= time.monotonic()}
        return [DeleteBridge(self._inventory.bridges[name]) for name in sorted(due and due & self._empty())]
