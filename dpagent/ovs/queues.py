"""Queues with guaranteed rates on NICs, as rows of OVSDB. The switch makes HTB classes of them."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from dpagent.ovs.direct import MARK, transact
from dpagent.ovs.inventory import MADE_BY_US

_BITS_PER_KILOBIT = 1000
# Frames with no guarantee get what is left.
_DEFAULT_QUEUE = 0
_Row = dict[str, Any]


class Queues(NamedTuple):
    """In kilobits a second. With no `link_kbps`, the switch takes the NIC's speed."""

    link_kbps: int | None
    minimums: tuple[tuple[int, int], ...]


def _rates(**kbps: int | None) -> list[Any]:
    pairs = ([name.replace("_", "-"), str(rate * _BITS_PER_KILOBIT)] for name, rate in kbps.items() if rate)
    return ["map", sorted(pairs)]


def _select(table: str, *columns: str, where: object = None) -> _Row:
    return {"op": "select", "table": table, "where": [where] if where else [], "columns": ["_uuid", *columns]}


def _is(row: _Row) -> list[Any]:
    return [["_uuid", "==", row["_uuid"]]]


def _is_replaceable(qos: _Row) -> bool:
    """Neutron's agent marks its own with `_type`."""
    marks = dict(qos["external_ids"][1])
    return MADE_BY_US in marks or marks.get("_type") == "minimum_bandwidth"


def _build(port: _Row, wanted: Queues, label: str) -> Iterator[_Row]:
    minimums = {_DEFAULT_QUEUE: None, **dict(wanted.minimums)}
    row: _Row
    for number, kbps in minimums.items():
        row = {"other_config": _rates(min_rate=kbps), "external_ids": MARK}
        yield {"op": "insert", "table": "Queue", "row": row, "uuid-name": f"{label}_{number}"}
    queues = ["map", [[number, ["named-uuid", f"{label}_{number}"]] for number in minimums]]
    row = {
        "type": "linux-htb",
        "other_config": _rates(max_rate=wanted.link_kbps),
        "queues": queues,
        "external_ids": MARK,
    }
    yield {"op": "insert", "table": "QoS", "row": row, "uuid-name": label}
    yield {"op": "update", "table": "Port", "where": _is(port), "row": {"qos": ["named-uuid", label]}}


def set_queues(remote: str, wanted: Mapping[str, Queues]) -> list[str]:
    """Blocks. Leaves our queues on exactly these ports. Returns those that keep someone else's."""
    questions = (
        _select("Port", "name", "qos"),
        _select("QoS", "other_config", "queues", "external_ids"),
        _select("Queue", "other_config", where=["external_ids", "includes", MARK]),
    )
    ports, policies, queues = (
        {each["_uuid"][1]: each for each in result["rows"]} for result in transact(remote, *questions)
    )

    def is_as_wanted(qos: _Row, own: Queues) -> bool:
        found = {number: queues.get(uuid, {}).get("other_config") for number, (_, uuid) in qos["queues"][1]}
        rates = {number: _rates(min_rate=kbps) for number, kbps in (*own.minimums, (_DEFAULT_QUEUE, None))}
        return (qos["other_config"], found) == (_rates(max_rate=own.link_kbps), rates)

    operations, taken, kept = list[_Row](), [], []
    for number, port in enumerate(ports.values()):
        own, qos = wanted.get(port["name"]), policies[port["qos"][1]] if port["qos"][0] == "uuid" else None
        if qos and not _is_replaceable(qos):
            taken += [port["name"]] if own else []
        elif own and qos and is_as_wanted(qos, own):
            kept.append(qos)
        elif own:
            operations += _build(port, own, f"qos{number}")
        elif qos and MADE_BY_US in dict(qos["external_ids"][1]):
            operations.append(
                {"op": "update", "table": "Port", "where": _is(port), "row": {"qos": ["set", []]}}
            )
    in_use = {uuid for qos in kept for _, (_, uuid) in qos["queues"][1]}
    ours = (qos for qos in policies.values() if MADE_BY_US in dict(qos["external_ids"][1]))
    operations += ({"op": "delete", "table": "QoS", "where": _is(qos)} for qos in ours if qos not in kept)
    operations += (
        {"op": "delete", "table": "Queue", "where": _is(queues[uuid])} for uuid in queues.keys() - in_use
    )
    if operations:
        transact(remote, *operations)
    return taken
