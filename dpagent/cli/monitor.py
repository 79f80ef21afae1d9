"""`dpagent monitor`."""

import argparse
import json
import sys
from datetime import datetime
from typing import Any

from dpagent.agent import control
from dpagent.cli.asking import state_path
from dpagent.common.errors import Failure

_SECONDS_TO_START = 120


def main(arguments: argparse.Namespace) -> int:
    request = {"command": "monitor", "port": arguments.port, "allowed": arguments.allowed}
    replies = control.replies(state_path(arguments), request, _SECONDS_TO_START)
    port_id = next(replies)["watching"]
    what = "drops and new connections" if arguments.allowed else "drops"
    where = "all ports" if port_id is None else f"port {port_id}"
    print(_printable(f"Watching {what} at {where}. Ctrl-C ends it."), file=sys.stderr, flush=True)
    try:
        while True:
            report = next(replies)
            print(json.dumps(report) if arguments.json else as_text(report), flush=True)
    except control.NotRunning:
        raise Failure("the agent has stopped; run this again once it is back") from None


def as_text(report: dict[str, Any]) -> str:
    clock = datetime.fromisoformat(report["time"]).astimezone().time().isoformat("milliseconds")
    if "skipped" in report:
        return f"{clock} skipped {report['skipped']:,} more, which came too fast to show"
    port = report["port"] + (f" ({report['port_name']})" if report["port_name"] else "")
    way = "to" if report["direction"] == "ingress" else "from"
    packet = f"{report['protocol']} {_end(report, 'source')} > {_end(report, 'destination')}"
    if report["icmp_type"] is not None:
        packet += f" type {report['icmp_type']} code {report['icmp_code']}"
    return _printable(f"{clock} {report['verdict']} {way} {port}: {packet}: {report['reason']}")


def _end(report: dict[str, Any], side: str) -> str:
    address, port = report[side] or report[f"{side}_mac"], report[f"{side}_port"]
    if port is None:
        return str(address)
    return f"[{address}]:{port}" if ":" in address else f"{address}:{port}"


def _printable(text: str) -> str:
    """A tenant names its ports, and must not steer the operator's terminal."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)
