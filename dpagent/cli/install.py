"""`dpagent install`."""

import argparse
import os
import re
import stat
import subprocess
import sys
from pathlib import Path

import dpagent
from dpagent.agent.config.sample import sample
from dpagent.cli import completion
from dpagent.common.errors import Failure, explain
from dpagent.common.files import replace_file

_USUAL_PROGRAMS = "/opt/dpagent/bin"
_CONFIGURATION = "etc/dpagent/dpagent.conf"
# Where each shipped file goes, and its mode.
_FILES = {
    "dpagent.service": ("etc/systemd/system/dpagent.service", 0o644),
    "sysusers.conf": ("etc/sysusers.d/dpagent.conf", 0o644),
    "sudoers": ("etc/sudoers.d/dpagent", 0o440),
    "rootwrap.conf": ("etc/dpagent/rootwrap.conf", 0o644),
    "rootwrap.d/dpagent.filters": ("etc/dpagent/rootwrap.d/dpagent.filters", 0o644),
}


def _shipped(name: str) -> str:
    checkout = Path(dpagent.__file__).parents[1]
    for path in (checkout / "etc" / name, checkout / name, Path(sys.prefix, "share/dpagent", name)):
        if path.is_file():
            return path.read_text()
    raise Failure(f"the package lacks share/dpagent/{name}; install dpagent again")


def _refuse_if_unsafe(programs: Path) -> None:
    """sudo will run this code as root."""
    if not re.fullmatch(r"[\w/.+-]+", str(programs), re.ASCII):
        raise Failure(
            f"{str(programs)!r} can't be written in a unit or in sudoers; install dpagent in /opt/dpagent"
        )
    for start in (programs.resolve(), Path(dpagent.__file__).resolve().parent):
        for path in (start, *start.parents):
            status = path.stat()
            if status.st_uid or (
                status.st_mode & (stat.S_IWGRP | stat.S_IWOTH) and not status.st_mode & stat.S_ISVTX
            ):
                raise Failure(
                    f"others than root can write to {str(path)!r}, "
                    "and so could become root; install dpagent in /opt/dpagent"
                )


def _run(*command: object) -> None:
    try:
        subprocess.run(list(map(str, command)), check=True, capture_output=True, text=True)
    except FileNotFoundError:
        raise Failure(f"{command[0]} is missing; the service needs systemd") from None
    except subprocess.CalledProcessError as error:
        raise Failure(f"{command[0]} failed: {explain(Exception(error.stderr))}") from None


def main(arguments: argparse.Namespace) -> int:
    root, programs = arguments.root.absolute(), Path(sys.executable).parent
    if os.geteuid():
        raise Failure("installing the service needs root; run this with sudo")
    _refuse_if_unsafe(programs)
    files = {target: (_shipped(name), mode) for name, (target, mode) in _FILES.items()}
    files["etc/bash_completion.d/dpagent"] = completion.script("bash"), 0o644
    if is_new := not (root / _CONFIGURATION).exists():
        files[_CONFIGURATION] = sample(), 0o640
    os.umask(0o022)
    for target, (text, mode) in files.items():
        (root / target).parent.mkdir(parents=True, exist_ok=True)
        replace_file(root / target, text.replace(_USUAL_PROGRAMS, str(programs)), mode=mode)
        print(f"installed /{target}")
    (root / "etc/dpagent/conf.d").mkdir(exist_ok=True)
    _run("systemd-sysusers", f"--root={root}", root / _FILES["sysusers.conf"][0])
    if is_new:
        # It may come to hold the broker's password.
        groups = dict(line.split(":")[0:3:2] for line in (root / "etc/group").read_text().splitlines())
        if "dpagent" in groups:
            os.chown(root / _CONFIGURATION, 0, int(groups["dpagent"]))
    if root == Path("/") and Path("/run/systemd/system").exists():
        _run("systemctl", "daemon-reload")
    print(f"{'Edit' if is_new else 'Kept'} /{_CONFIGURATION}. Then: systemctl enable --now dpagent")
    return 0
