"""`dpagent completion`."""

import argparse

import shtab

from dpagent.cli.parser import make_parser


def script(shell: str) -> str:
    return str(shtab.complete(make_parser(), shell))


def main(arguments: argparse.Namespace) -> int:
    print(script(arguments.shell))
    return 0
