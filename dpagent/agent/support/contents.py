"""Gathering the bundle's files. What can't be had is named in a file, and stops nothing else."""

import functools
import itertools
import json
import os
import platform
import shlex
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

from oslo_config import cfg

from dpagent.agent import control
from dpagent.agent.config.files import Configuration, config_files
from dpagent.agent.config.ini import Setting, read_ini
from dpagent.agent.config.settings import read_log_file, read_switch_settings
from dpagent.agent.history import journal, selection
from dpagent.agent.ovsdb_listener import reachable_connection
from dpagent.agent.support.redaction import shown_value
from dpagent.common.errors import BadInput, Failure, explain
from dpagent.common.names import DHCP_NAMESPACE, ROUTER_NAMESPACE, SNAT_NAMESPACE
from dpagent.common.programs import SEARCH_PATH

# Gives text, or data for JSON.
Gatherer = Callable[[], object]

_SECONDS = 20
_LOG_BYTES = 2 * 1024 * 1024
_LOG_LINES = 10_000
_NETWORK = (
    "ip -details -statistics address",
    "ip -4 route show table all",
    "ip -6 route show table all",
    "ip neighbour",
)
_VERSIONS = (
    "ovs-vswitchd --version",
    "dnsmasq --version",
    "keepalived --version",
    "radvd --version",
    "nft --version",
)
_OF_A_BRIDGE = "show", "dump-flows", "dump-groups", "dump-meters", "dump-ports"


class Contents:
    def __init__(self, paths: Sequence[tuple[str, Path]]) -> None:
        self.settings: list[Setting] = []
        self._files: dict[Path, list[Setting] | None] = {}
        for file in config_files(paths):
            try:
                self.settings += (settings := read_ini(file))
                self._files[file] = settings
            except BadInput:
                # Its message may quote a secret. A broken file is one reason to ask for support.
                if not file.is_file():
                    raise
                self._files[file] = None
        readable = [("--config-file", file) for file, settings in self._files.items() if settings is not None]
        self._config = Configuration(cfg.ConfigOpts(), readable or [("--config-file", Path(os.devnull))])
        self._switch = read_switch_settings(self._config)

    def gatherers(self) -> Iterator[tuple[str, Gatherer]]:
        status = functools.cache(lambda: self._ask("status"))
        yield "status.json", status
        yield "health.json", lambda: {"health": status().get("health")}
        yield "history.json", self._history
        yield "flows.json", lambda: self._ask("flows")
        yield "topology.json", lambda: self._ask("topology")
        yield "configuration.ini", lambda: "\n".join(self._configuration())
        yield "versions.txt", self._versions
        yield "log.txt", self._log
        if model_file := self._config.raw("DEFAULT", "model_file"):
            yield "model.json", lambda: self._model(model_file)
        yield (
            "ovsdb.txt",
            lambda: self._run("ovsdb-client", "--format=list", "dump", reachable_connection(self._switch)),
        )
        for socket in sorted(self._switch.rundir.glob("*.mgmt")):
            commands = [
                f"ovs-ofctl -O OpenFlow14 {verb} {shlex.quote(f'unix:{socket}')}" for verb in _OF_A_BRIDGE
            ]
            yield f"flows/{socket.stem}.txt", functools.partial(self._transcript, commands)
        yield (
            "datapath.txt",
            lambda: self._transcript(["ovs-appctl dpctl/show -s", "ovs-appctl coverage/show"]),
        )
        yield "namespaces/host.txt", lambda: self._transcript([*_NETWORK, "ip netns list"])
        for path in sorted(Path("/run/netns").glob("*")):
            if path.name.startswith((DHCP_NAMESPACE, ROUTER_NAMESPACE, SNAT_NAMESPACE)):
                commands = [
                    f"nsenter --net={shlex.quote(str(path))} {each}"
                    for each in (*_NETWORK, "nft list ruleset")
                ]
                yield f"namespaces/{path.name}.txt", functools.partial(self._transcript, commands)

    def _ask(self, command: str) -> dict[str, Any]:
        return control.ask(self._config.state_path, {"command": command}, _SECONDS)

    def _history(self) -> object:
        try:
            return self._ask("history")
        except Failure:
            return selection.report(journal.read(self._config.state_path), None, None)

    def _configuration(self) -> Iterator[str]:
        """Without comments, which often hold an old password."""
        for file, settings in self._files.items():
            yield f"# {file}" + (": it can't be read; 'dpagent doctor' says why" if settings is None else "")
            for section, own in itertools.groupby(settings or (), lambda each: each.section):
                yield f"[{section}]"
                yield from (f"{each.name} = {shown_value(each)}" for each in own)
            yield ""

    def _model(self, path: str) -> object:
        """Without the extensions' sections, since nothing tells which of their values are secret."""
        try:
            model = json.loads(
                self._run(sys.executable, "-m", "dpagent", "check", "--json", *self._config.arguments, path)
            )
        except Failure:
            raise Failure(f"the model is refused; 'dpagent check {path}' says why") from None
        return model | {"extensions": sorted(model["extensions"])}

    def _versions(self) -> str:
        packages = sorted(f"{each.name} {each.version}" for each in metadata.distributions())
        system = [
            f"dpagent {metadata.version('dpagent')}",
            f"Python {platform.python_version()}",
            platform.platform(),
        ]
        return "\n".join([*system, "", self._transcript(_VERSIONS), *packages, ""])

    def _log(self) -> str:
        if not (path := read_log_file(self._config)):
            return self._run("journalctl", "--no-pager", "--unit=dpagent", f"--lines={_LOG_LINES}")
        with path.open("rb") as file:
            file.seek(max(path.stat().st_size - _LOG_BYTES, 0))
            return file.read().decode(errors="replace")

    def _run(self, *command: str, errors: int = subprocess.PIPE) -> str:
        environment = os.environ | {"PATH": SEARCH_PATH, "OVS_RUNDIR": str(self._switch.rundir)}
        try:
            result = subprocess.run(
                command,
                stdout=subprocess.PIPE,
                stderr=errors,
                text=True,
                errors="replace",
                timeout=_SECONDS,
                env=environment,
                check=False,
            )
        except OSError as error:
            raise Failure(explain(error)) from None
        if result.returncode and result.stderr is not None:
            raise Failure(f"{command[0]}: {' '.join(result.stderr.split())}")
        return result.stdout

    def _transcript(self, commands: Sequence[str]) -> str:
        """Each command with its output. After one that hangs, the others would too."""
        parts = []
        for command in commands:
            try:
                parts.append(f"$ {command}\n{self._run(*shlex.split(command), errors=subprocess.STDOUT)}")
            except Failure as error:
                parts.append(f"$ {command}\n{error}\n")
        return "\n".join(parts)
