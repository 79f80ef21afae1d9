"""`dpagent trace`."""

import argparse

from dpagent.cli.asking import ask, print_json


def main(arguments: argparse.Namespace) -> int:
    protocol = "tcp" if arguments.tcp else "udp" if arguments.udp else "icmp"
    request = {
        "from": arguments.sender,
        "to": arguments.to,
        "protocol": protocol,
        "port": arguments.tcp or arguments.udp or 0,
    }
    trace = ask(arguments, **request)
    is_dropped: bool = trace["verdict"] == "dropped"
    if arguments.json:
        print_json(trace)
        return is_dropped
    from dpagent.cli.tables import console, table

    out = console()
    if trace["packet"]:
        out.print(trace["packet"][0].upper() + trace["packet"][1:], style="bold")
    out.print(table(("Stage", "What happens"), [(step["stage"], step["text"]) for step in trace["steps"]]))
    out.print(trace["verdict"].capitalize() + ".", style="red" if is_dropped else "green")
    if trace["remedy"]:
        out.print(f"To let it through: {trace['remedy']}")
    return is_dropped
