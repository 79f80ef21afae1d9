"""`dpagent cleanup`."""

import argparse
import json

from oslo_config import cfg

from dpagent.agent.cleanup import cleanup
from dpagent.agent.config.files import Configuration


def main(arguments: argparse.Namespace) -> int:
    removed = cleanup(Configuration(cfg.CONF, arguments.config))
    if arguments.json:
        print(json.dumps({"removed": removed}, indent=2))
    else:
        print("\n".join(f"removed {thing}" for thing in removed) or "nothing to remove")
    return 0
