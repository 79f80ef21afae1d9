"""`dpagent verify`."""

import argparse

from dpagent.cli.asking import ask, print_json


def main(arguments: argparse.Namespace) -> int:
    report = ask(arguments, repair=arguments.repair)
    if arguments.json:
        print_json(report)
    else:
        for key, prefix in (("repaired", "repaired: "), ("differences", "")):
            for each in report[key]:
                print(f"{prefix}{each['resource']}: {each['difference']}")
        if not report["differences"]:
            print("The switch and the namespaces are as wanted.")
        elif not arguments.repair:
            print("'dpagent verify --repair' mends what it can.")
    return bool(report["differences"])
