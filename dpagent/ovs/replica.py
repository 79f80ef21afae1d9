"""python-ovs's copy of the database, turned into frozen updates. It runs on ovsdbapp's thread."""

from collections.abc import Callable
from typing import Any
from uuid import UUID

from ovs.db import idl

from dpagent.ovs.rows import BridgeRow, ControllerRow, InterfaceRow, Update

# Only what we read: every further column slows each start, and `statistics` never stops changing.
COLUMNS = {
    "Open_vSwitch": ["bridges", "iface_types", "other_config"],
    "Bridge": [
        "name",
        "ports",
        "datapath_type",
        "fail_mode",
        "protocols",
        "controller",
        "other_config",
        "external_ids",
    ],
    "Controller": ["target"],
    "Port": ["name", "interfaces", "tag"],
    "Interface": ["name", "type", "ofport", "ofport_request", "error", "options", "external_ids"],
}
_RECONNECT_MILLISECONDS = 100, 400


def _atoms(row: Any, column: str) -> dict[Any, Any]:
    # Reading `row.ports` would convert every port of the bridge each time that one is added.
    return row._data[column].values  # type: ignore[no-any-return]


def _map(row: Any, column: str) -> dict[str, str]:
    return {key.value: value.value for key, value in _atoms(row, column).items()}


def _optional(row: Any, column: str) -> Any:
    return next((atom.value for atom in _atoms(row, column)), None)


class Replica(idl.Idl):  # type: ignore[misc]
    """Calls `publish` with each update, and with None when the connection is lost."""

    def __init__(self, remote: str, schema: Any, publish: Callable[[Update | None], None]) -> None:
        for table, columns in COLUMNS.items():
            schema.register_columns(table, columns)
        # A Unix socket reports its peer's death by itself, with no probes to wake us.
        super().__init__(remote, schema, probe_interval=0 if remote.startswith("unix:") else None)
        reconnect = self._session.reconnect
        reconnect.min_backoff, reconnect.max_backoff = _RECONNECT_MILLISECONDS
        self._publish = publish
        self._is_live = False
        self._forget()

    def _forget(self) -> None:
        self._bridge_of_port: dict[UUID, str] = {}
        self._port_of_interface: dict[UUID, UUID] = {}
        self._bridges: dict[str, BridgeRow | None] = {}
        self._gone: set[str] = set()
        self._touched_ports: set[UUID] = set()
        self._touched_interfaces: set[UUID] = set()

    def restart_fsm(self) -> None:
        """A new session sends every row again, and tells nothing of those deleted meanwhile."""
        self._lost()
        super().restart_fsm()

    def _lost(self) -> None:
        self._forget()
        if self._is_live:
            self._is_live = False
            self._publish(None)

    def notify(self, event: str, row: Any, updates: Any = None) -> None:
        table = row._table.name
        if table == "Bridge":
            self._bridge_changed(event, row, updates)
        elif table == "Controller":
            for bridge in self.tables["Bridge"].rows.values():
                self._freeze_bridge(bridge)
        elif table == "Port" and event != idl.ROW_DELETE:
            self._touched_ports.add(row.uuid)
        elif table == "Port":
            self._bridge_of_port.pop(row.uuid, None)
        elif table == "Interface" and event != idl.ROW_DELETE:
            self._touched_interfaces.add(row.uuid)
        elif table == "Interface":
            self._port_of_interface.pop(row.uuid, None)
            self._gone.add(_optional(row, "name"))

    def _bridge_changed(self, event: str, row: Any, old: Any) -> None:
        name = _optional(row, "name")
        if event == idl.ROW_DELETE:
            self._bridges.setdefault(name, None)
            return
        if old is None or "ports" in old._data:
            for atom in set(_atoms(row, "ports")).difference(() if old is None else _atoms(old, "ports")):
                self._bridge_of_port[atom.value] = name
                self._touched_ports.add(atom.value)
        if old is None or old._data.keys() != {"ports"}:
            self._freeze_bridge(row)

    def _freeze_bridge(self, row: Any) -> None:
        self._bridges[row.name] = BridgeRow(
            row.name,
            row.uuid,
            row.datapath_type or "system",
            row.fail_mode == ["secure"],
            tuple(row.protocols),
            tuple(ControllerRow(controller.uuid, controller.target) for controller in row.controller),
            _map(row, "other_config"),
            _map(row, "external_ids"),
        )

    def run(self) -> bool:
        changed: bool = super().run()
        if not self._session.is_connected():
            self._lost()
        elif self.state == self.IDL_S_MONITORING and changed:
            roots = self.tables["Open_vSwitch"].rows.values()
            types = tuple(sorted(atom.value for row in roots for atom in _atoms(row, "iface_types")))
            offloads = any(_map(row, "other_config").get("hw-offload", "").lower() == "true" for row in roots)
            self._publish(
                Update(not self._is_live, self._bridges, self._changed_interfaces(), types, offloads)
            )
            self._is_live, self._bridges = True, {}
        return changed

    def _changed_interfaces(self) -> dict[str, InterfaceRow | None]:
        ports, interfaces = self.tables["Port"].rows, self.tables["Interface"].rows
        for port_uuid in self._touched_ports:
            for atom in _atoms(ports[port_uuid], "interfaces") if port_uuid in ports else ():
                self._port_of_interface[atom.value] = port_uuid
                self._touched_interfaces.add(atom.value)
        changed: dict[str, InterfaceRow | None] = dict.fromkeys(self._gone)
        for uuid in self._touched_interfaces:
            if (row := interfaces.get(uuid)) is not None:
                name, port_uuid = _optional(row, "name"), self._port_of_interface[uuid]
                changed[name] = InterfaceRow(
                    name,
                    uuid,
                    port_uuid,
                    self._bridge_of_port[port_uuid],
                    _optional(row, "type"),
                    _optional(row, "ofport"),
                    _optional(row, "error"),
                    _map(row, "options"),
                    _map(row, "external_ids"),
                    _optional(row, "ofport_request"),
                )
        self._gone, self._touched_ports, self._touched_interfaces = set(), set(), set()
        return changed
