"""Reports for people. Users' text is never read as markup."""

import sys
from collections.abc import Iterable, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.segment import Segment, Segments
from rich.style import Style
from rich.table import Table
from rich.text import Text

from dpagent.cli import health
from dpagent.cli.leases import lease_tables
from dpagent.cli.placement import placement

_STATE_STYLES = {"active": "green", "waiting": "yellow", "error": "red", "unknown": "red"}
_WIDTH_IN_A_PIPE = 240
_LONGEST_NAME = 40


def console() -> Console:
    return Console(
        markup=False, highlight=False, emoji=False, width=None if sys.stdout.isatty() else _WIDTH_IN_A_PIPE
    )


def table(headings: Sequence[str], rows: Iterable[Sequence[str | Text | None]]) -> Table:
    result = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for heading in headings:
        result.add_column(heading, overflow="fold")
    for row in rows:
        result.add_row(*(cell if isinstance(cell, Text) else Text(harmless(cell or "")) for cell in row))
    return result


def harmless(text: str) -> str:
    return text if text.isprintable() else repr(text)


def state(state: str) -> Text:
    return Text(state, _STATE_STYLES.get(state, ""))


def yes_or_no(answer: bool) -> Text:
    return Text("yes", "green") if answer else Text("no", "dim")


def _cell(key: str, text: str) -> str:
    """One tenant's long name must not widen every row."""
    return harmless(f"{text[:_LONGEST_NAME]}..." if key == "name" and len(text) > _LONGEST_NAME else text)


def _port_lines(ports: Sequence[dict[str, Any]]) -> Segments:
    """Laid out here, because a Table is slow with hundreds of rows. The terminal wraps the reason."""
    keys = [
        "id",
        *(["name"] if any(port.get("name") for port in ports) else []),
        "state",
        "interface",
        "reason",
    ]
    rows = [["Port", *map(str.title, keys[1:])]]
    rows += ([_cell(key, port[key] or "") for key in keys] for port in ports)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for row in rows:
        for key, text, width in zip(keys, row, widths, strict=True):
            style = "bold" if row is rows[0] else _STATE_STYLES.get(text) if key == "state" else None
            cell = f" {text}\n" if key == "reason" else f" {text:{width}}  "
            lines.append(Segment(cell, Style.parse(style) if style else None))
    return Segments([Segment("\n"), *lines])


def print_status(status: dict[str, Any]) -> None:
    out = console()
    progress = "converged" if status["converged"] else "not converged"
    out.print(
        f"Host {status['host']}: {progress}, {status['flow_mods_sent']} flow changes sent", style="bold"
    )
    for line, style in health.lines(status.get("health", ())):
        out.print(harmless(line), style=style, soft_wrap=True)
    if not status["source"]["connected"]:
        age = status["source"]["age_seconds"]
        model = "there is no model yet" if age is None else f"the model is {age:.0f} seconds old"
        out.print(f"Offline: {model}", style="yellow")
    if (lag := status["source"].get("lag_seconds", 0)) >= 1:
        out.print(f"Behind: the oldest change has waited {lag:.0f} seconds", style="yellow")
    if error := status["source"]["error"]:
        out.print(f"The newest model is refused:\n{error}", style="red")
    out.print(
        _port_lines(status["ports"]) if status["ports"] else "No port is bound or plugged here.", crop=False
    )
    segments = [
        (
            each["id"],
            each["network"],
            each["network_type"],
            *map(yes_or_no, (each["served"], each["dhcp"])),
            each["reason"],
        )
        for each in status["segments"]
    ]
    if segments:
        out.print(table(("Segment", "Network", "Type", "Served", "DHCP", "Reason"), segments))
    if routers := [
        (each["id"], state(each["state"]), each.get("ha_state"), each["reason"]) for each in status["routers"]
    ]:
        out.print(table(("Router", "State", "HA", "Reason"), routers))
    if distributed := [(each["id"], placement(each)) for each in status["routers"] if "parts" in each]:
        out.print(table(("Distributed router", "Parts"), distributed))
    for headings, rows in lease_tables(status):
        out.print(table(headings, rows))
    extensions = [
        (
            each["name"],
            state(each["state"]),
            each["reason"],
            Text("\n".join(map(harmless, each["details"]))),
        )
        for each in status["extensions"]
    ]
    if extensions:
        out.print(table(("Extension", "State", "Reason", "Details"), extensions))
    for warning in status["warnings"]:
        out.print(f"Warning: {harmless(warning)}", style="yellow")


def print_port(port: dict[str, Any], health_rows: Sequence[dict[str, str]]) -> None:
    out = console()
    out.print(Text.assemble((f"Port {harmless(port['id'])}: ", "bold"), state(port["state"])))
    for line, style in health.lines_of_port(health_rows, port["id"]):
        out.print(harmless(line), style=style, soft_wrap=True)
    rows = []
    for name, value in port.items():
        if name not in ("id", "state") and value is not None and (value != [] or name == "security_groups"):
            rows.append((name, _fact(value)))
    out.print(table(("Fact", "Value"), rows))


def _fact(value: object) -> str:
    match value:
        case list():
            return ", ".join(value) or "none"
        case dict():
            return ", ".join(f"{count:,} {direction}" for direction, count in value.items())
        case bool():
            return str(value).lower()
    return str(value)
