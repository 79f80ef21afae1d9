"""Refusing a start that would harm the host, before anything is changed."""

import asyncio
import copy
import logging
from collections.abc import Callable
from typing import TYPE_CHECKING

from dpagent.agent.config.settings import Settings
from dpagent.agent.findings import FAILED, Finding, refuse
from dpagent.agent.takeover import obstacles, other_agents
from dpagent.common.backoff import Backoff
from dpagent.common.errors import Failure
from dpagent.ovs.inventory import Inventory

if TYPE_CHECKING:
    from dpagent.sources.neutron.rpc import Rpc

LOG = logging.getLogger(__name__)

# A host that is ours already must be able to start without its control plane.
_SECONDS_FOR_AN_OPTIONAL_CHECK = 20


class Guard:
    """The checks that need the switch or the server. `in_the_files` has those made of the files alone."""

    def __init__(
        self, settings: Settings, lock: other_agents.SwitchLock, in_the_files: list[Finding]
    ) -> None:
        # Why the start has to wait.
        self.problem: str | None = None
        self._settings = settings
        self._lock = lock
        self._has_passed = False
        self._in_the_files = in_the_files

    async def check(self, inventory: Inventory, rpc: "Rpc | None") -> None:
        """Call each time that the switch is met anew, before anything is written. Raises Failure."""
        self._lock.take()
        if not self._has_passed:
            await self._check_the_start(inventory, rpc)
            self._has_passed = True

    async def _check_the_start(self, inventory: Inventory, rpc: "Rpc | None") -> None:
        settings = self._settings
        refuse(other_agents.listening_controllers(settings, inventory))
        if not settings.takeover and obstacles.needs_takeover(settings, inventory):
            refuse([Finding("switch", FAILED, f"Neutron's agent has wired it; {obstacles.TAKE_OVER}")])
        takes_l2 = settings.takeover and (
            obstacles.has_stock_controller(settings, inventory)
            or not obstacles.is_wired_by_us(settings, inventory)
        )
        if not (takes_l2 or obstacles.has_stock_namespaces(settings)):
            return
        if takes_l2:
            refuse([*self._in_the_files, *obstacles.on_the_switch(settings, inventory)])
        if settings.takeover:
            refuse(obstacles.ha_routers(settings, inventory))
        if rpc is None:
            return

        # The loop goes on updating the original, while a thread reads this.
        snapshot = copy.deepcopy(inventory)

        def ask() -> list[Finding]:
            found = list(obstacles.agents_at_the_broker(settings, rpc))
            if settings.takeover:
                found += obstacles.in_the_cloud(settings, snapshot, rpc, takes_l2=takes_l2)
            return found

        try:
            # Neutron's flows carry the traffic while a takeover waits.
            async with asyncio.timeout(None if takes_l2 else _SECONDS_FOR_AN_OPTIONAL_CHECK):
                refuse(await self._until_answered(ask))
        except TimeoutError:
            LOG.warning("neutron-server does not answer, so other agents of this host were not looked for")
        self.problem = None

    async def _until_answered(self, ask: Callable[[], list[Finding]]) -> list[Finding]:
        backoff = Backoff(0.5, 15)
        self.problem = "the start waits for neutron-server, to check that it harms nothing"
        while True:
            try:
                return await asyncio.to_thread(ask)
            except Failure as error:
                LOG.warning("%s: %s", self.problem, error)
            await asyncio.sleep(backoff.next_pause())
