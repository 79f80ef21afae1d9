"""`dpagent cleanup`."""

import argparse

from oslo_config import cfg

from dpagent.agent.cleanup import cleanup
from dpagent.agent.config.files import Configuration
from dpagent.cli.asking import print_json


def main(arguments: argparse.Namespace) -> int:
    removed = cleanup(Configuration(cfg.CONF, arguments.config))
    if arguments.json:
        print_json({"removed": removed})
    else:
        print("\n".join(f"removed {thing}" for thing in removed) or "nothing to remove")
    return 0
