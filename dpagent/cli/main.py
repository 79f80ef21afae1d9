"""The `dpagent` command. Each subcommand imports only what it needs, so that the quick ones stay quick."""

import argparse
import importlib
import math
import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

from dpagent.common.errors import Failure, explain


def _seconds(text: str) -> float:
    try:
        if 0 <= float(text) < math.inf:
            return min(float(text), 10**8)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds")


def _parser() -> argparse.ArgumentParser:
    configured = argparse.ArgumentParser(add_help=False)
    for flag, metavar, meaning in (
        (
            "--config-file",
            "FILE",
            "an ini file; repeat it, and later files win (default: /etc/dpagent/dpagent.conf)",
        ),
        ("--config-dir", "FOLDER", "a folder whose *.conf files are read in alphabetical order"),
    ):
        configured.add_argument(
            flag,
            metavar=metavar,
            dest="config",
            action="append",
            default=[],
            type=lambda text, flag=flag: (flag, Path(text)),  # type: ignore[misc]
            help=meaning,
        )
    reporting = argparse.ArgumentParser(add_help=False)
    reporting.add_argument("--json", action="store_true", help="print JSON")

    parser = argparse.ArgumentParser(prog="dpagent", description="The Open vSwitch and DHCP agent of a host.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str, *parents: argparse.ArgumentParser) -> argparse.ArgumentParser:
        return commands.add_parser(
            name, help=summary, description=summary, parents=parents, allow_abbrev=False
        )

    run = command("run", "run the daemon in the foreground", configured)
    run.add_argument("--takeover", action="store_true", help="adopt this host from Neutron's stopped agents")
    check = command("check", "validate a model, without root or Open vSwitch", configured, reporting)
    check.add_argument("model", metavar="MODEL", type=Path, help="a YAML or JSON file, or a folder of them")
    status = command(
        "status", "show what this host serves and, for all it does not, why", configured, reporting
    )
    status.add_argument(
        "--wait",
        metavar="SECONDS",
        type=_seconds,
        help="first wait until the model and the plugged ports are applied",
    )
    demo = command("demo", "show two hosts and their guests in a throw-away lab", reporting)
    demo.add_argument("--keep", action="store_true", help="leave the lab up to explore")
    demo.add_argument("--neutron", action="store_true", help="run the hosts under a real neutron-server")
    command("cleanup", "remove all that the agent made, and nothing else", configured, reporting)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    if arguments.command == "run":
        # Until the daemon listens for these, there is nothing to reread and nothing to finish.
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        signal.signal(signal.SIGTERM, lambda number, frame: os._exit(0))
    try:
        status: int = importlib.import_module(f"dpagent.cli.{arguments.command}").main(arguments)
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except Failure as error:
        print(error, file=sys.stderr)
        return error.exit_status
    except OSError as error:
        print(explain(error), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return status
