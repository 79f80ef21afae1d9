"""Which ports have their flows in the switch, and saying so on their interfaces."""

from collections.abc import Iterable

from dpagent.model.share import Filtering, LocalPort
from dpagent.ovs.inventory import INSTALLED, ZONE_OWNER, Inventory
from dpagent.ovs.rows import Write, edit_ids


def zone_of(local: LocalPort | None) -> int | None:
    return local.zone if local and local.filtering is Filtering.STATEFUL else None


def _zone_mark(local: LocalPort) -> str | None:
    return f"{local.zone}:{local.port.id}" if zone_of(local) else None


class Marks:
    def __init__(self, inventory: Inventory) -> None:
        self.committed: dict[str, LocalPort] = {}
        self._inventory = inventory
        self._unchecked: set[str] = set()

    def recheck(self, interfaces: Iterable[str]) -> None:
        self._unchecked.update(interfaces)

    def record(self, port_id: str, local: LocalPort | None) -> None:
        if local:
            self.committed[port_id] = local
        else:
            self.committed.pop(port_id, None)
        self.recheck(self._inventory.carriers(port_id))

    def plan(self) -> list[Write]:
        writes = []
        for name in list(self._unchecked):
            row = self._inventory.interfaces.get(name)
            local = self.committed.get(self._inventory.port_id(row) or "")
            if row and local and row.ofport == local.ofport:
                needed = edit_ids(row, {INSTALLED: "true", ZONE_OWNER: _zone_mark(local)})
            else:
                needed = edit_ids(row, {INSTALLED: None, ZONE_OWNER: None}) if row else []
            writes += needed
            if not needed:
                self._unchecked.remove(name)
        return writes
