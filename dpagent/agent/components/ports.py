"""Which ports have their flows in the switch, and saying so on their interfaces."""

import logging
import time
from collections import defaultdict
from collections.abc import Callable, Iterable

from dpagent.agent.loop import Component, Loop, Phase, Step
from dpagent.model.share import Filtering, Kind, LocalPort, Verdict
from dpagent.model.view import HostView
from dpagent.ovs.conntrack import ZoneOwner, Zones
from dpagent.ovs.inventory import INSTALLED, RESERVED_OFPORTS, SUBPORT, ZONE_NETWORK, ZONE_OWNER, Inventory
from dpagent.ovs.rows import Edit, InterfaceRow, Write, edit_ids

LOG = logging.getLogger(__name__)


def _zone_of(local: LocalPort | None) -> int | None:
    return local.zone if local and local.filtering is Filtering.STATEFUL else None


class WiredPorts(Component):
    def __init__(
        self,
        loop: Loop,
        view: HostView,
        inventory: Inventory,
        zones: Zones,
        verdict_of: Callable[[str], Verdict | None],
    ) -> None:
        self.committed: dict[str, LocalPort] = {}
        self.pending: dict[str, LocalPort | None] = {}
        # Called with the seconds that a port has waited for its flows.
        self.on_wired: Callable[[float], None] | None = None
        self._loop = loop
        self._view = view
        self._inventory = inventory
        self._zones = zones
        self._verdict_of = verdict_of
        self._waiting_since: dict[str, float] = {}
        self._unchecked: set[str] = set()
        # Those that are committed, by their parents.
        self._subports: defaultdict[str, dict[str, LocalPort]] = defaultdict(dict)

    @property
    def is_idle(self) -> bool:
        return not (self.pending or self._view.vlans.waiting)

    @property
    def awaits_switch(self) -> bool:
        """Whether a port lacks its VLAN or its uplink, which only OVSDB can bring."""
        ports = filter(None, self.pending.values())
        return bool(self._view.vlans.waiting) or any(map(self._view.awaits_uplink, ports))

    def switch_changed(self, interfaces: Iterable[str], port_ids: set[str]) -> None:
        self._unchecked.update(interfaces)
        self.start_clocks(port_ids - self._waiting_since.keys())

    def start_clocks(self, port_ids: Iterable[str]) -> None:
        if self.on_wired:
            waiting = self._waiting_since | dict.fromkeys(port_ids, time.monotonic())
            self._waiting_since = {
                name: since
                for name, since in waiting.items()
                if name in self._view.plugs and name not in self.committed
            }

    async def prepare(self, step: Step) -> None:
        for (kind, port_id), local in step.changes.items():
            if kind is Kind.PORT:
                self.pending[port_id] = local
                owner = ZoneOwner(port_id, local.port.network, local.plug_id) if local else ZoneOwner(port_id)
                self._zones.assign(owner, _zone_of(local))
        if step.has_model and self._loop.phase < Phase.INSTALLING:
            self._zones.restore(self._inventory.zone_owners())

    async def commit(self, step: Step) -> None:
        for port_id, local in list(self.pending.items()) if step.is_committed else ():
            if local and self._view.awaits_uplink(local):
                continue
            del self.pending[port_id]
            was_wired = self.committed.pop(port_id, None)
            for name in (
                port_id,
                *(each.parent_id for each in (was_wired, local) if each and each.parent_id),
            ):
                self._unchecked.update(self._inventory.carriers(name))
            if was_wired and was_wired.parent_id:
                self._subports[was_wired.parent_id].pop(port_id)
            if local and local.parent_id:
                self._subports[local.parent_id][port_id] = local
            if local:
                self.committed[port_id] = local
            if local and self.on_wired and port_id in self._waiting_since:
                self.on_wired(time.monotonic() - self._waiting_since.pop(port_id))
            if local and not was_wired:
                step.newly_wired.append(port_id)
            if bool(was_wired) != bool(local):
                verdict = self._verdict_of(port_id)
                LOG.info("port %s: %s", port_id, ": ".join(filter(None, verdict)) if verdict else "gone")
        step.is_wiring |= not self.is_idle

    def writes(self) -> list[Write]:
        return self._reservations() + self._marks() if self._loop.phase >= Phase.COMMITTED else []

    def _marks(self) -> list[Write]:
        writes = []
        for name in list(self._unchecked):
            row = self._inventory.interfaces.get(name)
            local = self.committed.get(self._inventory.port_id(row) or "")
            marks: dict[str, str | None] = dict.fromkeys((INSTALLED, ZONE_OWNER, ZONE_NETWORK))
            if row:
                marks |= self._subport_marks(row)
            if (
                row
                and local
                and row.uuid == local.plug_id
                and row.valid_ofport
                and self._ofport(local) == local.ofport
            ):
                marks[INSTALLED] = "true"
                if _zone_of(local):
                    marks |= {ZONE_OWNER: f"{local.zone}:{local.port.id}", ZONE_NETWORK: local.port.network}
            needed = edit_ids(row, marks) if row else []
            writes += needed
            if not needed:
                self._unchecked.remove(name)
        return writes

    def _ofport(self, local: LocalPort) -> int | None:
        return plug.ofport if (plug := self._inventory.plug(local.port.id)) else None

    def _subport_marks(self, row: InterfaceRow) -> dict[str, str | None]:
        parent_id = self._inventory.port_id(row) or ""
        if not (subports := self._subports.get(parent_id)):
            self._subports.pop(parent_id, None)
        own = (each for each in (subports or {}).values() if each.plug_id == row.uuid)
        earlier = dict.fromkeys(key for key in row.external_ids if key.startswith(SUBPORT))
        return earlier | {f"{SUBPORT}{each.number}": f"{each.port.id}:{each.port.network}" for each in own}

    def _reservations(self) -> list[Write]:
        """An arriving guest's interface gets its ofport before its device, so that its flows come first."""
        inventory, view = self._inventory, self._view
        arriving = [
            row
            for row in map(
                inventory.interfaces.__getitem__, sorted(inventory.without_device - inventory.on_trunks)
            )
            if (port := view.store.ports.get(inventory.port_id(row) or ""))
            and port.is_arriving_at(view.locality.host)
            and (plug := inventory.plug(port.id))
            and (plug.name, plug.reserved_ofport) == (row.name, None)
        ]
        if not arriving:
            return []
        taken = {
            number for row in inventory.interfaces.values() for number in (row.ofport, row.ofport_request)
        }
        free = (number for number in RESERVED_OFPORTS if number not in taken)
        return [Edit(row, {"ofport_request": number}) for row, number in zip(arriving, free, strict=False)]
