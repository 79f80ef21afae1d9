"""What only ovs-vswitchd's control socket, or its own tools, can do. Every function blocks."""

import contextlib
import os
import subprocess
from collections.abc import Callable, Iterator
from pathlib import Path

from ovs.unixctl.client import UnixctlClient

from dpagent.common.errors import Failure, explain
from dpagent.common.files import socket_address

_SECONDS = 60


class Refused(Failure):
    pass


@contextlib.contextmanager
def connected(rundir: Path, pid: int | None) -> Iterator[Callable[..., str]]:
    """Gives a function that runs a command with its arguments."""
    path = _control_socket(rundir, pid)
    with socket_address(path) as address:
        error, client = UnixctlClient.create(address)
    if error:
        raise Failure(f"can't connect to {path}: {os.strerror(error)}")

    def run(command: str, *arguments: str) -> str:
        error, refusal, answer = client.transact(command, list(arguments))
        if error:
            raise Failure(os.strerror(error))
        if refusal:
            raise Refused(" ".join(refusal.split()))
        return str(answer)

    try:
        yield run
    finally:
        client.close()


def _control_socket(rundir: Path, pid: int | None) -> Path:
    usual = rundir / f"ovs-vswitchd.{pid or 'PID'}.ctl"
    if usual.exists():
        return usual
    try:
        arguments = Path(f"/proc/{pid}/cmdline").read_text(errors="replace").replace("=", "\0").split("\0")
        return rundir / arguments[arguments.index("--unixctl") + 1]
    except (OSError, ValueError):
        # From another PID namespace, its number means nothing.
        return max(rundir.glob("ovs-vswitchd.*.ctl"), key=os.path.getmtime, default=usual)


def flows_as_text(rundir: Path, bridge: str) -> list[str]:
    command = [
        "ovs-ofctl",
        "--protocols=OpenFlow14",
        "--no-names",
        "dump-flows",
        f"unix:{rundir / bridge}.mgmt",
    ]
    try:
        result = subprocess.run(
            command, capture_output=True, text=True, errors="replace", timeout=_SECONDS, check=False
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise Failure(f"can't run ovs-ofctl: {explain(error)}") from None
    if result.returncode:
        raise Failure(" ".join(result.stderr.split()))
    return [line.strip() for line in result.stdout.splitlines() if " cookie=" in line]
