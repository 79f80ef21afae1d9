"""`dpagent trace`."""

import argparse
import shlex

from dpagent.cli.asking import ask, print_json
from dpagent.common.errors import Failure

_STYLES = {"forwarded": "green", "dropped": "red", "unknown": "yellow"}


def main(arguments: argparse.Namespace) -> int:
    protocol = "tcp" if arguments.tcp else "udp" if arguments.udp else "icmp"
    request = {
        "from": arguments.sender,
        "to": arguments.to,
        "protocol": protocol,
        "port": arguments.tcp or arguments.udp or 0,
    }
    options = {name: getattr(arguments, name) for name in ("source", "source_port", "via", "arriving")}
    trace = ask(arguments, **request, **options)
    if "next" not in trace and any(options.values()):
        raise Failure("the running agent is older than this command; restart it")
    if onward := trace.get("next"):
        # Hosts keep their configuration in one place below /etc. Any other path is this host's alone.
        shared = [f"{flag}={path}" for flag, path in arguments.config if path.is_relative_to("/etc")]
        onward["command"] = " ".join([onward["command"], *map(shlex.quote, shared)])
    is_dropped: bool = trace["verdict"] == "dropped"
    if arguments.json:
        print_json(trace)
        return is_dropped
    from dpagent.cli.tables import console, harmless, table

    out = console()
    if trace["packet"]:
        out.print(trace["packet"][0].upper() + trace["packet"][1:], style="bold")
    out.print(table(("Stage", "What happens"), [(step["stage"], step["text"]) for step in trace["steps"]]))
    out.print(harmless(_conclusion(trace["verdict"], onward)), style=_STYLES[trace["verdict"]])
    if onward:
        # Never wrapped, so that it can be copied.
        out.print(f"  {harmless(onward['command'])}", soft_wrap=True)
    if trace["remedy"]:
        out.print(f"To let it through: {trace['remedy']}")
    return is_dropped


def _conclusion(verdict: str, onward: dict[str, str | None] | None) -> str:
    if not onward:
        return "Not known." if verdict == "unknown" else f"{verdict.capitalize()}."
    if verdict == "forwarded":
        return f"Forwarded. To see whether host {onward['host']} delivers it, run there:"
    where = (
        f"host {onward['host']}" if onward["host"] else "the host of the port or router that has the address"
    )
    return f"Not known here. Go on with this command on {where}:"
