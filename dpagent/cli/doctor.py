"""`dpagent doctor`."""

import argparse

from oslo_config import cfg
from rich.text import Text

from dpagent.agent import doctor
from dpagent.agent.config.files import Configuration
from dpagent.agent.config.settings import read_settings
from dpagent.cli.asking import print_json
from dpagent.cli.tables import console, table

_STYLES = {doctor.OK: "green", doctor.WARNING: "yellow", doctor.FAILED: "red"}


def main(arguments: argparse.Namespace) -> int:
    config = Configuration(cfg.ConfigOpts(), arguments.config)
    findings = list(doctor.examine(config, read_settings(config)))
    if arguments.json:
        print_json({"checks": [finding._asdict() for finding in findings]})
    else:
        rows = [(check, Text(result, _STYLES[result]), detail) for check, result, detail in findings]
        console().print(table(("Check", "Result", "Detail"), rows))
    return any(finding.result == doctor.FAILED for finding in findings)
