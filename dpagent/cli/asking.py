"""What the commands that ask the running agent share."""

import argparse
import json
from pathlib import Path
from typing import Any

from oslo_config import cfg

from dpagent.agent import control
from dpagent.agent.config.files import Configuration

_SECONDS_TO_ANSWER = 120


def state_path(arguments: argparse.Namespace) -> Path:
    config = Configuration(cfg.ConfigOpts(), arguments.config)
    config.raise_if_wrong()
    return config.state_path


def ask(arguments: argparse.Namespace, **request: object) -> dict[str, Any]:
    return control.ask(state_path(arguments), {"command": arguments.command, **request}, _SECONDS_TO_ANSWER)


def print_json(report: object) -> None:
    print(json.dumps(report, indent=2))
