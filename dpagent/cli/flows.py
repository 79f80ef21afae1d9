"""`dpagent flows`."""

import argparse
import itertools

from dpagent.cli.asking import ask, print_json


def main(arguments: argparse.Namespace) -> int:
    flows = ask(arguments, resource=arguments.resource)["flows"]
    flows.sort(key=lambda flow: (flow["bridge"], flow["table"], -flow["priority"], flow["match"]))
    if arguments.json:
        print_json({"flows": flows})
        return 0
    # Plain lines, since there may be many thousands, and they are for grep.
    for (bridge, number, name), group in itertools.groupby(
        flows, lambda flow: (flow["bridge"], flow["table"], flow["table_name"])
    ):
        print(f"{bridge}, table {number} ({name})")
        for flow in group:
            whose = ascii(", ".join(flow["resources"]) or "-")[1:-1]
            rule = f"[{flow['priority']}] {flow['match'] or 'any'} -> {flow['actions']}"
            print(f"  {flow['packets']:>8} packets  {flow['owner']}: {whose}  {rule}")
    return 0
