"""Hybrid-plugged ports: once our flows filter one, Neutron's iptables rules for it go."""

import asyncio
import logging
from collections.abc import Iterable

from dpagent.agent.loop import Component, Loop, Step
from dpagent.host.worker import Worker
from dpagent.ovs.inventory import Inventory
from dpagent.privileged import hybrid as verbs

LOG = logging.getLogger(__name__)


class HybridPorts(Component):
    def __init__(self, loop: Loop, inventory: Inventory) -> None:
        self._inventory = inventory
        self._pending: set[str] = set()
        self._worker = Worker("iptables rules of hybrid ports", self._release, loop.wake)

    @property
    def is_idle(self) -> bool:
        return self._worker.is_idle

    def warnings(self) -> Iterable[str | None]:
        error = self._worker.error
        return [error and f"Neutron's iptables rules may still filter hybrid ports: {error}"]

    async def follow(self, step: Step) -> None:
        interfaces = (name for port_id in step.newly_wired for name in self._inventory.carriers(port_id))
        if new := {name for name in interfaces if verbs.DEVICE.fullmatch(name)}:
            self._pending |= new
            self._worker.request()

    async def _release(self) -> None:
        batch = sorted(self._pending)
        if removed := await asyncio.to_thread(verbs.release_ports, batch):
            LOG.info("takeover: %d of Neutron's iptables rules are removed", removed)
        self._pending.difference_update(batch)
