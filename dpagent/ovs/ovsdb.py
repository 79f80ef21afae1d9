"""The connection to ovsdb-server. Live rows stay on its thread: frozen ones come out, and writes go in."""

import logging
import queue
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ovsdbapp.backend.ovs_idl import command, connection, idlutils, transaction

from dpagent.common.errors import Failure, explain
from dpagent.ovs import json_stream
from dpagent.ovs.replica import Replica
from dpagent.ovs.rows import (
    AddBridge,
    AddPort,
    BridgeRow,
    ControllerRow,
    DeleteBridge,
    DeletePort,
    Edit,
    InterfaceRow,
    Update,
    Write,
)

_TIMEOUT_SECONDS = 30
_TABLES = {BridgeRow: "Bridge", InterfaceRow: "Interface", ControllerRow: "Controller"}


class Ovsdb:
    """The constructor and `write` block, and raise Failure."""

    def __init__(self, remote: str, publish: Callable[[Update | None], None]) -> None:
        json_stream.install()
        # Each failure reaches us as an exception, and is logged once.
        logging.getLogger("ovsdbapp").setLevel(logging.CRITICAL)
        try:
            self.idl = Replica(remote, idlutils.get_schema_helper(remote, "Open_vSwitch"), publish)
            self._connection = connection.Connection(self.idl, _TIMEOUT_SECONDS)
            self._connection.start()
        except Exception:
            raise Failure(
                f"ovsdb-server does not answer at {remote!r}; "
                "start Open vSwitch, or check [ovs] ovsdb_connection and the socket's permissions"
            ) from None

    def write(self, writes: Sequence[Write]) -> None:
        """One transaction. Every update from before it, and its own, is published before this returns."""
        # Not the Open_vSwitch flavour of transaction, which would also wait for ovs-vswitchd.
        batch = transaction.Transaction(self, self._connection, check_error=True, log_errors=False)
        batch.add(_Apply(self, writes))
        try:
            batch.commit()
        except Exception as error:
            raise Failure(f"a write to OVSDB failed: {explain(error)}") from None


def read_once(remote: str) -> tuple[Ovsdb, Update]:
    """For a command that looks once. Blocks, and raises Failure."""
    updates: queue.SimpleQueue[Update | None] = queue.SimpleQueue()
    ovsdb = Ovsdb(remote, updates.put)
    return ovsdb, next(filter(None, iter(updates.get, False)))


class _Apply(command.BaseCommand):  # type: ignore[misc]
    """A write to a row that has gone meanwhile is skipped: the update that says so leads to a new plan."""

    def __init__(self, api: Ovsdb, writes: Sequence[Write]) -> None:
        super().__init__(api)
        self._tables = api.idl.tables
        self._writes = writes

    def run_idl(self, txn: Any) -> None:
        # This also makes an empty list of writes a round trip to the server.
        txn.add_op({"op": "comment", "comment": "dpagent"})
        bridges = {row.name: row for row in self._tables["Bridge"].rows.values()}
        for write in self._writes:
            match write:
                case AddBridge(name, columns) if name not in bridges:
                    bridges[name] = self._insert(txn, "Bridge", name=name, **columns)
                    bridges[name].ports = []
                    bridges[name].addvalue("ports", self._insert_port(txn, name, type="internal"))
                    self._root().addvalue("bridges", bridges[name])
                case DeleteBridge(bridge) if bridge.name in bridges:
                    self._root().delvalue("bridges", bridges.pop(bridge.name))
                case AddPort(bridge_name, name, kind, options, ids, ofport, tag) if bridge_name in bridges:
                    asked = {"ofport_request": ofport} if ofport else {}
                    port = self._insert_port(
                        txn, name, type=kind, options=dict(options), external_ids=dict(ids), **asked
                    )
                    if tag:
                        port.tag = tag
                    bridges[bridge_name].addvalue("ports", port)
                case DeletePort(interface) if interface.bridge in bridges:
                    if (port := self._tables["Port"].rows.get(interface.port_uuid)) is not None:
                        bridges[interface.bridge].delvalue("ports", port)
                case Edit():
                    self._edit(txn, write)

    def _root(self) -> Any:
        for row in self._tables["Open_vSwitch"].rows.values():
            return row
        raise Failure("the database is not initialised; run 'ovs-vsctl --no-wait init'")

    def _insert(self, txn: Any, table: str, **columns: object) -> Any:
        row = txn.insert(self._tables[table])
        for column, value in columns.items():
            setattr(row, column, value)
        return row

    def _insert_port(self, txn: Any, name: str, **columns: object) -> Any:
        interface = self._insert(txn, "Interface", name=name, **columns)
        return self._insert(txn, "Port", name=name, interfaces=[interface])

    def _edit(self, txn: Any, edit: Edit) -> None:
        table = _TABLES[type(edit.row)]
        if (row := self._tables[table].rows.get(edit.row.uuid)) is None:
            return
        for column, setting in edit.columns.items():
            setattr(row, column, setting)
        # python-ovs's `setkey` converts and checks each pair, which slows a start that marks many ports.
        if mutations := [each for column in edit.keys.items() for each in _mutations(*column)]:
            where = [["_uuid", "==", ["uuid", str(edit.row.uuid)]]]
            txn.add_op({"op": "mutate", "table": table, "where": where, "mutations": mutations})


def _mutations(column: str, keys: Mapping[str, str | None]) -> list[list[object]]:
    """An insertion leaves a key that exists as it is."""
    pairs = [[key, value] for key, value in keys.items() if value is not None]
    return [[column, "delete", ["set", list(keys)]], [column, "insert", ["map", pairs]]]
