"""The ports that a mirror holds, with the indexes that spare a change from visiting them all."""

from collections.abc import Iterable

from msgspec import structs

from dpagent.sources.neutron.records import Port


class PortTable(dict[str, Port]):
    """By id. One thread changes it, with `put` and `remove` only, and others may read it meanwhile."""

    def __init__(self, host: str) -> None:
        # Without status and revision, on which the model does not depend.
        self.bare: dict[str, Port] = {}
        self.bound_here: set[str] = set()
        # The ids whose bare form has changed since `take_changed`.
        self.changed: set[str] = set()
        self._host = host
        self._of_services: set[str] = set()

    def put(self, port: Port) -> bool:
        """Says whether more than its status is new."""
        self[port.id], bare = port, structs.replace(port, status=None, revision=-1)
        if self.bare.get(port.id) == bare:
            return False
        self.bare[port.id] = bare
        self.changed.add(port.id)
        (self.bound_here.add if self._host in port.hosts else self.bound_here.discard)(port.id)
        (self._of_services.add if port.is_of_a_service else self._of_services.discard)(port.id)
        return True

    def remove(self, port_id: str) -> None:
        del self[port_id], self.bare[port_id]
        self.changed.add(port_id)
        self.bound_here.discard(port_id)
        self._of_services.discard(port_id)

    def take_changed(self) -> set[str]:
        changed, self.changed = self.changed, set()
        return changed

    def among(self, port_ids: Iterable[str]) -> list[Port]:
        return [port for port in map(self.get, port_ids) if port is not None]

    def owned_by(self, *owners: str) -> list[Port]:
        """Each owner is one of Neutron's own services."""
        return [port for port in self.among(sorted(self._of_services)) if port.device_owner in owners]

    def hosts(self) -> set[str]:
        return {host for port in self.values() for host in port.hosts}
