"""`dpagent demo`: two hosts, real agents and real guests, in a lab that goes away afterwards."""

import argparse
import contextlib
import json
from typing import Any

from rich.console import Console
from rich.text import Text

from dpagent.cli import tables
from dpagent.cli.demo_neutron import NeutronDemo
from dpagent.cli.demo_nova import NovaDemo
from dpagent.cli.demo_script import Check, Demo
from dpagent.common.errors import Failure
from dpagent.lab.nova_cloud import NovaLab


def main(arguments: argparse.Namespace) -> int:
    progress = Console(stderr=True, markup=False, highlight=False)
    with contextlib.ExitStack() as stack:
        lab = stack.enter_context(NovaLab(lasting=arguments.keep))
        demo = (
            NovaDemo(lab, progress)
            if arguments.nova
            else (NeutronDemo if arguments.neutron else Demo)(lab, progress)
        )
        checks = list(demo.run())
        statuses = [host.agent.converge() for host in lab.hosts.values()]
        if arguments.json:
            print(json.dumps({"checks": [check._asdict() for check in checks], "hosts": statuses}, indent=2))
        else:
            _print(checks, statuses)
        if arguments.keep:
            demo.leave_up()
            stack.pop_all()
    if failed := [check.what for check in checks if not check.as_expected]:
        raise Failure(f"not as expected: {'; '.join(failed)}")
    return 0


def _print(checks: list[Check], statuses: list[dict[str, Any]]) -> None:
    for status in statuses:
        tables.print_status(status)
    verdicts = {True: Text("as expected", "green"), False: Text("WRONG", "red")}
    rows = [(check.what, check.outcome, verdicts[check.as_expected]) for check in checks]
    tables.console().print(tables.table(("What was tried", "Outcome", ""), rows))
