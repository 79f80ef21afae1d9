"""`dpagent plan`."""

import argparse

from dpagent.cli.asking import ask, print_json
from dpagent.cli.check import checked_model
from dpagent.cli.placement import placement
from dpagent.model.format.canonical import canonical

_SIGNS = {"add": "+", "modify": "~", "remove": "-"}


def main(arguments: argparse.Namespace) -> int:
    plan = ask(arguments, model=canonical(checked_model(arguments, uses_default_config=True)))
    if arguments.json:
        print_json(plan)
        return 0
    for each in plan["changes"]:
        outcome = ": ".join(filter(None, (each.get("state"), each.get("reason"))))
        details = (outcome and f" will be {outcome}") + (f" ({placement(each)})" if "parts" in each else "")
        print(f"{_SIGNS[each['change']]} {each['kind']} {each['id']}{details}")
    for resource, counts in plan["flows_by_resource"].items():
        print(
            f"~ flows of {resource}:",
            *(f"{_SIGNS[change]}{count}" for change, count in sorted(counts.items())),
        )
    if plan["changes"] or plan["flows_by_resource"]:
        print(
            (
                "Flows, without those of extensions: {add} to add, {modify} to modify, {remove} to remove."
            ).format(**plan["flows"])
        )
    else:
        print("No changes on this host.")
    return 0
