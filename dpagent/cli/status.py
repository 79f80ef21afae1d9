"""`dpagent status`."""

import argparse
import time
from pathlib import Path
from typing import Any

from dpagent.agent import control
from dpagent.cli.asking import print_json, state_path
from dpagent.common.errors import Failure

_SECONDS_TO_ANSWER = 10
_SECONDS_OF_GRACE = 2
_SECONDS_BETWEEN_TRIES = 0.02


def main(arguments: argparse.Namespace) -> int:
    path, request = state_path(arguments), {"command": "status", "port": arguments.port}
    status = (
        control.ask(path, request, _SECONDS_TO_ANSWER)
        if arguments.wait is None
        else _wait(path, request, arguments.wait)
    )
    if arguments.json:
        print_json(status)
    else:
        from dpagent.cli import tables

        if arguments.port is None:
            tables.print_status(status)
        else:
            tables.print_port(status["ports"][0], status.get("health", ()))
    if arguments.wait is not None and status["source"]["error"]:
        raise Failure(f"the model is refused:\n{status['source']['error']}")
    if arguments.wait is not None and not status["converged"]:
        raise Failure(
            "\n".join([f"the agent has not converged within {arguments.wait:g} seconds", *status["warnings"]])
        )
    return 0


def _wait(path: Path, request: dict[str, Any], seconds: float) -> dict[str, Any]:
    deadline = time.monotonic() + seconds
    while True:
        left = max(deadline - time.monotonic(), 0)
        try:
            return control.ask(path, request | {"wait": left}, left + _SECONDS_OF_GRACE)
        except control.NotRunning:
            if not left:
                raise
            time.sleep(_SECONDS_BETWEEN_TRIES)
