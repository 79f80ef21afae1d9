"""libvirt takes only a UUID for an interface's id, so each port with another id also answers to a UUID."""

import re
import uuid
from collections.abc import Iterable, Mapping

from dpagent.model.resources import Port
from dpagent.model.store import Change
from dpagent.ovs.inventory import PORT_ID
from dpagent.ovs.rows import InterfaceRow

# Domains' definitions hold the result, so this may never change.
_NAMESPACE = uuid.UUID("6f1c0d5e-8a0b-4c57-9d3e-da9a6e471d01")
# libvirt rewrites any other spelling to this one. The group is the UUID's version.
_UUID = re.compile(r"[0-9a-f]{8}-[0-9a-f]{4}-([0-9a-f])[0-9a-f]{3}-[0-9a-f]{4}-[0-9a-f]{12}")


def is_uuid(port_id: str) -> bool:
    return bool(_UUID.fullmatch(port_id))


def interface_uuid(port_id: str) -> str:
    return port_id if is_uuid(port_id) else str(uuid.uuid5(_NAMESPACE, port_id))


def _may_be_derived(row: InterfaceRow) -> bool:
    found = _UUID.fullmatch(row.external_ids.get(PORT_ID, ""))
    return bool(found and found[1] == "5")


class InterfaceIds:
    """Puts the port's own id into our copy of a row, so that nothing else need know of the UUID."""

    def __init__(self, ports: Mapping[str, Port]) -> None:
        self._ports = ports
        # As OVSDB has them.
        self._rows: dict[str, InterfaceRow] = {}
        # By UUID. A host on which no interface has such an id never works them out.
        self._port_ids: dict[str, str] | None = None

    def translate(
        self, rows: Mapping[str, InterfaceRow | None], *, is_whole: bool
    ) -> dict[str, InterfaceRow | None]:
        if is_whole:
            self._rows.clear()
        translated = dict(rows)
        for name, row in rows.items():
            self._rows.pop(name, None)
            if row and _may_be_derived(row):
                self._rows[name], translated[name] = row, self._with_port_id(row)
        return translated

    def ports_changed(self, changes: Iterable[Change[Port]]) -> dict[str, InterfaceRow]:
        """Returns the rows that may now belong to another port, or to none."""
        if self._port_ids is None:
            return {}
        affected = set()
        for port_id, old, new in changes:
            if not (old and new):
                affected.add(alias := interface_uuid(port_id))
                if alias != port_id and new:
                    self._port_ids[alias] = port_id
                elif alias != port_id:
                    self._port_ids.pop(alias, None)
        rows = (row for row in self._rows.values() if row.external_ids[PORT_ID] in affected)
        return {row.name: self._with_port_id(row) for row in rows}

    def _with_port_id(self, row: InterfaceRow) -> InterfaceRow:
        if self._port_ids is None:
            self._port_ids = {interface_uuid(name): name for name in self._ports if not is_uuid(name)}
        written = row.external_ids[PORT_ID]
        port_id = written if written in self._ports else self._port_ids.get(written, written)
        return row._replace(external_ids={**row.external_ids, PORT_ID: port_id})
