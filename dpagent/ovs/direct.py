"""Requests to ovsdb-server that the replica can't make. Every function blocks."""

import os
from collections.abc import Iterable
from typing import Any

from ovs import jsonrpc, stream

from dpagent.common.errors import Failure
from dpagent.ovs.endpoints import Endpoint
from dpagent.ovs.inventory import MADE_BY_US, MARKS_VERSION

_MILLISECONDS_TO_CONNECT = 5000
MARK = ["map", [[MADE_BY_US, MARKS_VERSION]]]
# Neutron's agent drops this VLAN, and takes a port off it once it has filtered the port.
DEAD_VLAN = 4095


def _call(remote: str, method: str, *parameters: object) -> Any:
    error, opened = stream.Stream.open_block(stream.Stream.open(remote), _MILLISECONDS_TO_CONNECT)
    if not error:
        connection = jsonrpc.Connection(opened)
        error, reply = connection.transact_block(jsonrpc.Message.create_request(method, list(parameters)))
        connection.close()
    if error:
        raise Failure(f"ovsdb-server does not answer at {remote!r}: {os.strerror(abs(error))}")
    return reply


def echo(remote: str) -> None:
    _call(remote, "echo")


def transact(remote: str, *operations: dict[str, Any]) -> list[dict[str, Any]]:
    reply = _call(remote, "transact", "Open_vSwitch", *operations)
    results: list[dict[str, Any]] = reply.result or [{"error": reply.error}]
    if refusal := next((each for each in results if each and "error" in each), None):
        raise Failure(f"a write to OVSDB failed: {refusal.get('details') or refusal['error']}")
    return results


def _managers(remote: str, *condition: object) -> list[dict[str, Any]]:
    query = {"op": "select", "table": "Manager", "where": [condition], "columns": ["_uuid", "target"]}
    return list(transact(remote, query)[0]["rows"])


def _changing_managers(verb: str, row: object) -> dict[str, Any]:
    return {
        "op": "mutate",
        "table": "Open_vSwitch",
        "where": [],
        "mutations": [["manager_options", verb, row]],
    }


def add_listener(remote: str, endpoint: Endpoint) -> None:
    address, port = endpoint
    target = f"ptcp:{port}:[{address}]" if ":" in address else f"ptcp:{port}:{address}"
    if not _managers(remote, "target", "==", target):
        row = {"target": target, "external_ids": MARK}
        insertion = {"op": "insert", "table": "Manager", "row": row, "uuid-name": "new"}
        transact(remote, insertion, _changing_managers("insert", ["named-uuid", "new"]))


def remove_listeners(remote: str) -> list[str]:
    """Only those that `add_listener` made. Returns their targets."""
    rows = _managers(remote, "external_ids", "includes", MARK)
    if rows:
        transact(remote, *(_changing_managers("delete", row["_uuid"]) for row in rows))
    return [row["target"] for row in rows]


def park_ports(remote: str, names: Iterable[str]) -> None:
    """Under plain switching, as Neutron's agent starts with, these ports then pass nothing."""
    row = {"tag": DEAD_VLAN, "vlan_mode": "trunk", "trunks": DEAD_VLAN}
    updates = [
        {"op": "update", "table": "Port", "where": [["name", "==", name]], "row": row} for name in names
    ]
    if updates:
        transact(remote, *updates)
