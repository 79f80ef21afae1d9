"""The devstack plugin, run in a throw-away folder."""

import configparser
import os
import subprocess
from pathlib import Path

STACK = ("stack pre-install", "stack install", "stack post-config", "stack extra", "stack test-config")


class Stack:
    def __init__(self, folder, **variables):
        self.folder = folder
        self.agent_file = folder / "etc/dpagent.conf"
        self._environment = {"PATH": os.environ["PATH"], "DEST": str(folder)} | variables

    def run(self, *phases):
        """Returns the calls that would have changed the machine."""
        calls = self.folder / "calls"
        calls.unlink(missing_ok=True)
        subprocess.run(
            ["bash", Path(__file__).with_name("stand_in.sh"), *phases], env=self._environment, check=True
        )
        return calls.read_text().splitlines()

    def options(self, name):
        parser = configparser.ConfigParser(strict=False, interpolation=None, default_section="")
        parser.read(self.folder / name)
        return {section: dict(parser[section]) for section in parser.sections()}
