"""`dpagent status`."""

import argparse
import json
import time
from pathlib import Path
from typing import Any

from oslo_config import cfg

from dpagent.agent import control
from dpagent.agent.config.files import Configuration
from dpagent.common.errors import Failure

_SECONDS_TO_ANSWER = 10
_SECONDS_OF_GRACE = 2
_SECONDS_BETWEEN_TRIES = 0.02


def main(arguments: argparse.Namespace) -> int:
    config = Configuration(cfg.ConfigOpts(), arguments.config)
    config.raise_if_wrong()
    if arguments.wait is None:
        status = control.ask(config.state_path, {"command": "status"}, _SECONDS_TO_ANSWER)
    else:
        status = _wait(config.state_path, arguments.wait)
    if arguments.json:
        print(json.dumps(status, indent=2))
    else:
        from dpagent.cli.tables import print_status

        print_status(status)
    if arguments.wait is not None and status["source"]["error"]:
        raise Failure(f"the model is refused:\n{status['source']['error']}")
    if arguments.wait is not None and not status["converged"]:
        raise Failure(
            "\n".join([f"the agent has not converged within {arguments.wait:g} seconds", *status["warnings"]])
        )
    return 0


def _wait(state_path: Path, seconds: float) -> dict[str, Any]:
    deadline = time.monotonic() + seconds
    while True:
        left = max(deadline - time.monotonic(), 0)
        try:
            return control.ask(state_path, {"command": "status", "wait": left}, left + _SECONDS_OF_GRACE)
        except control.NotRunning:
            if not left:
                raise
            time.sleep(_SECONDS_BETWEEN_TRIES)
