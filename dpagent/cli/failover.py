"""`dpagent failover`."""

import argparse

from dpagent.cli.asking import ask, print_json
from dpagent.common.errors import Failure


def main(arguments: argparse.Namespace) -> int:
    report = ask(arguments, router=arguments.router)
    routers = report["routers"]
    if arguments.json:
        print_json(report)
    elif not routers:
        print("This host is the master of no HA router.")
    else:
        for each in routers:
            if each["handed_over"]:
                print(f"router {each['id']}: handed over")
    if refusals := [f"router {each['id']}: {each['reason']}" for each in routers if not each["handed_over"]]:
        raise Failure("\n".join(refusals))
    return 0
