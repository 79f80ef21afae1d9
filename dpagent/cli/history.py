"""`dpagent history`."""

import argparse
from pathlib import Path
from typing import Any

from dpagent.agent import control
from dpagent.cli.asking import print_json, state_path
from dpagent.common.text import one_line, quote

_SECONDS_TO_ANSWER = 20


def read_history(path: Path, resource: str | None) -> dict[str, Any]:
    """A running agent also has the entries that a full disk could not take."""
    try:
        return control.ask(path, {"command": "history", "resource": resource}, _SECONDS_TO_ANSWER)
    except (control.NotRunning, control.NoAnswer):
        from dpagent.agent.history import journal, selection

        return selection.report(journal.read(path), resource, None)


def line(entry: dict[str, Any]) -> str:
    name = f" ({quote(entry['name'])})" if entry["name"] else ""
    when = entry["time"][:19].replace("T", " ")
    return one_line(f"{when}  {entry['kind']} {entry['resource']}{name}  {entry['event']}: {entry['detail']}")


def main(arguments: argparse.Namespace) -> int:
    report = read_history(state_path(arguments), arguments.resource)
    if arguments.json:
        print_json(report)
    else:
        print("\n".join(map(line, report["history"])) or "Nothing is recorded.")
    return 0
