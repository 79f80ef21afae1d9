"""`dpagent doctor`."""

import argparse

from oslo_config import cfg
from rich.text import Text

from dpagent.agent import doctor
from dpagent.agent.config.files import Configuration
from dpagent.agent.config.settings import draft_settings
from dpagent.agent.findings import FAILED, OK, WARNING, Finding
from dpagent.cli.asking import print_json
from dpagent.cli.tables import console, table

_STYLES = {OK: "green", WARNING: "yellow", FAILED: "red"}


def main(arguments: argparse.Namespace) -> int:
    config = Configuration(cfg.ConfigOpts(), arguments.config)
    settings = draft_settings(config, takeover=arguments.takeover)
    if not arguments.takeover:
        config.raise_if_wrong()
    # Before a takeover, a setting that is refused is one more obstacle.
    findings = [Finding("configuration", FAILED, error) for error in config.errors]
    findings += doctor.examine(config, settings)
    if arguments.json:
        print_json({"checks": [finding._asdict() for finding in findings]})
    else:
        rows = [(check, Text(result, _STYLES[result]), detail) for check, result, detail in findings]
        console().print(table(("Check", "Result", "Detail"), rows))
    return any(finding.result == FAILED for finding in findings)
