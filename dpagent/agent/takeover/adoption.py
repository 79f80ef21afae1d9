"""Adopting a host that Neutron's own agents have been running."""

import asyncio
import logging

from dpagent.agent.components.dataplane import Dataplane
from dpagent.agent.components.namespaces import Namespaces
from dpagent.agent.components.ports import WiredPorts
from dpagent.agent.config.settings import Settings
from dpagent.agent.loop import Component, Loop, Phase, Step
from dpagent.agent.takeover.other_agents import controllers
from dpagent.host.worker import Worker
from dpagent.model.resources import AGENT_GATEWAY_OWNER
from dpagent.model.view import HostView
from dpagent.ovs import trunks
from dpagent.ovs.inventory import MADE_BY_US, Inventory
from dpagent.ovs.rows import DeletePort, Edit, InterfaceRow, Write
from dpagent.privileged import takeover as verbs

LOG = logging.getLogger(__name__)

_TUNNEL_PORT_TYPES = ("vxlan", "geneve", "gre", "ip6gre")


class Takeover(Component):
    """The flows are swapped by the first commit. This does what comes after."""

    def __init__(
        self,
        loop: Loop,
        settings: Settings,
        view: HostView,
        inventory: Inventory,
        dataplane: Dataplane,
        ports: WiredPorts,
        namespaces: Namespaces,
    ) -> None:
        self._loop = loop
        self._view = view
        self._dataplane = dataplane
        self._ports = ports
        self._namespaces = namespaces
        self._settings = settings.switch
        self._serves_routers = bool(settings.routing)
        self._inventory = inventory
        self._displaced: list[InterfaceRow] = []
        self._evicted: set[str] = set()
        self._evictor = Worker("takeover of DHCP", self._evict, loop.wake)
        self._floating_evictor = Worker("takeover of floating IPs", self._evict_floating, loop.wake)
        self._agent_gateways: set[str] | None = None
        self._no_controller = f"unix:{settings.switch.rundir}/no-controller"

    @property
    def is_idle(self) -> bool:
        return self._evictor.is_idle and self._floating_evictor.is_idle

    def _replaced(self, devices: dict[str, str | None]) -> list[InterfaceRow]:
        winners = {port_id: self._inventory.winner(port_id) for port_id in devices}
        return [
            row
            for port_id, winner in winners.items()
            if winner and winner.name == devices[port_id]
            for name in self._inventory.carriers(port_id)
            if MADE_BY_US not in (row := self._inventory.interfaces[name]).external_ids
        ]

    def _awaits_trunks(self) -> bool:
        guests = map(self._inventory.interfaces.__getitem__, self._inventory.on_trunks)
        patches = (self._inventory.interfaces.get(trunks.patch_names(row.bridge)[0]) for row in guests)
        return any(patch is None or patch.ofport is None for patch in patches)

    async def prepare(self, step: Step) -> None:
        # The old flows carry the traffic until ours can carry all of it.
        is_ready = not (self._ports.awaits_switch or self._awaits_trunks())
        step.may_commit &= self._loop.phase >= Phase.COMMITTED or is_ready

    async def follow(self, step: Step) -> None:
        """Once a device of ours is the one that gets its port's traffic, the stock one can go."""
        if not step.is_committed:
            return
        # A router's namespace was emptied when it was adopted.
        self._evicted.update(row.name for row in self._replaced(self._namespaces.l3.devices()))
        self._displaced = self._replaced(self._namespaces.dhcp.devices())
        if (
            self._evictor.is_idle
            and not self._evictor.error
            and any(row.name not in self._evicted for row in self._displaced)
        ):
            self._evictor.request()
        routers = self._namespaces.l3
        if self._agent_gateways is None and routers.is_informed and routers.is_idle and self._serves_routers:
            ports = filter(None, map(self._view.store.ports.get, self._view.plugs))
            own = (port.id for port in ports if port.device_owner == AGENT_GATEWAY_OWNER)
            self._agent_gateways = {name for port_id in own for name in self._inventory.carriers(port_id)}
            self._floating_evictor.request()
        if not self.writes():
            self._dataplane.stop_evicting()

    async def _evict(self) -> None:
        for name in {row.name for row in self._displaced} - self._evicted:
            await asyncio.to_thread(verbs.evict_stock_server, name)
            self._evicted.add(name)
            LOG.info("takeover: the DHCP server on %s is replaced", name)

    async def _evict_floating(self) -> None:
        if self._agent_gateways:
            await asyncio.to_thread(verbs.evict_floating_namespaces)
            self._evicted |= self._agent_gateways

    def writes(self) -> list[Write]:
        if self._loop.phase < Phase.COMMITTED:
            return []
        # A tunnel port for one peer would capture that peer's traffic ahead of ours.
        writes: list[Write] = [
            DeletePort(row)
            for row in self._inventory.interfaces.values()
            if row.name in self._evicted
            or trunks.is_stock_patch(row)
            or (
                row.bridge == self._settings.tunnel_bridge
                and row.type in _TUNNEL_PORT_TYPES
                and MADE_BY_US not in row.external_ids
            )
        ]
        # Removing a bridge's last controller would empty its flow table. Aiming it at nothing does not.
        stale = (
            each
            for each in controllers(self._settings, self._inventory)
            if each.target != self._no_controller
        )
        return writes + [Edit(controller, {"target": self._no_controller}) for controller in stale]
