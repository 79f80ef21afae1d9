"""`dpagent run`."""

import argparse

from oslo_config import cfg

from dpagent.agent import daemon
from dpagent.agent.config.files import Configuration


def main(arguments: argparse.Namespace) -> int:
    daemon.run(Configuration(cfg.CONF, arguments.config), takeover=arguments.takeover)
