"""The agent on a lab host, used as an operator would: through the installed command."""

import json
import os
import signal
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dpagent.common.errors import Failure
from dpagent.lab.sandbox import Node, family
from dpagent.lab.waiting import SLOWNESS

_INSTALLED = Path(sys.executable).with_name("dpagent")
COMMAND = [str(_INSTALLED)] if _INSTALLED.exists() else [sys.executable, "-m", "dpagent"]


def write_ini(path: Path, options: Mapping[str, Mapping[str, object]]) -> None:
    with path.open("w") as file:
        for section, settings in options.items():
            file.writelines([f"[{section}]\n", *(f"{name} = {value}\n" for name, value in settings.items())])


class Daemon:
    def __init__(self, node: Node, folder: Path, options: Mapping[str, Mapping[str, object]]) -> None:
        self.options = {section: dict(settings) for section, settings in options.items()}
        self.config_file = folder / "dpagent.conf"
        self.log_file = folder / "dpagent.log"
        self.process: subprocess.Popen[str] | None = None
        # Another installation's command may be put here.
        self.program = COMMAND
        # For every start, such as --eventlet.
        self.arguments: list[str] = []
        # Read before `config_file`, by every command.
        self.earlier_files: list[str] = []
        self._node = node

    @property
    def is_running(self) -> bool:
        return self.process is not None and self.process.poll() is None

    def write_config(self) -> None:
        write_ini(self.config_file, self.options)

    def _files(self) -> list[str]:
        return [f"--config-file={path}" for path in (*self.earlier_files, self.config_file)]

    def start(self, *arguments: object) -> subprocess.Popen[str]:
        self.write_config()
        with self.log_file.open("a") as log:
            self.process = self._node.spawn(
                *self.program, "run", *self.arguments, *arguments, *self._files(), output=log
            )
        return self.process

    def send_signal(self, number: signal.Signals) -> None:
        assert self.process
        self.process.send_signal(number)

    def stop(self, number: signal.Signals = signal.SIGTERM) -> int:
        assert self.process
        self.send_signal(number)
        return self.process.wait(60)

    def processes(self) -> list[Path]:
        """The /proc entries of the agent and of its helper."""
        assert self.process
        return family(self.process)

    def kill_helper(self) -> int:
        """Returns the agent's exit status."""
        assert self.process
        os.kill(int(self.processes()[1].name), signal.SIGKILL)
        return self.process.wait(60)

    def kill_and_restart(self) -> dict[str, Any]:
        self.stop(signal.SIGKILL)
        self.start()
        return self.converge()

    def command(self, name: str, *arguments: object) -> subprocess.CompletedProcess[str]:
        return self._node.attempt(*self.program, name, *self._files(), *arguments)

    def status(self, *arguments: object) -> dict[str, Any]:
        result = self.command("status", "--json", *arguments)
        if result.returncode:
            raise Failure(f"{self._node.name}: {result.stderr}{result.stdout[-3000:]}\n{self.log()[-3000:]}")
        status: dict[str, Any] = json.loads(result.stdout)
        return status

    def converge(self, seconds: float = 60) -> dict[str, Any]:
        return self.status("--wait", seconds * SLOWNESS)

    def log(self) -> str:
        return self.log_file.read_text() if self.log_file.exists() else ""
