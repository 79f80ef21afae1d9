"""`dpagent capture`. The process becomes tcpdump, so there is nothing to leave behind."""

import argparse
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from typing import Any, NoReturn

from dpagent.cli.asking import ask
from dpagent.common.errors import Failure
from dpagent.common.programs import SEARCH_PATH
from dpagent.common.text import quote
from dpagent.host import devices


def _expression(place: dict[str, Any], words: list[str]) -> str:
    """What follows the word `vlan` looks behind a tag, so the order matters."""
    own = [f"({text})"] if (text := " ".join(words).strip()) else []
    if place["vlan"]:
        return " and ".join([f"vlan {place['vlan']}", *own])
    return " and ".join([*own, *(["not vlan"] if place["is_parent"] else [])])


def _program(name: str) -> str:
    if not (path := shutil.which(name) or shutil.which(name, path=SEARCH_PATH)):
        raise Failure(f"{name} is not installed; install it to capture")
    return path


def _way_to(device: str) -> list[str]:
    """Neutron's own DHCP and L3 agents move a port's only device into their namespace."""
    if devices.exists(device):
        return []
    for path in Path("/run/netns").glob("*"):
        way = [_program("nsenter"), f"--net={path}"]
        look = [*way, _program("ip"), "link", "show", "dev", device]
        if not subprocess.run(look, capture_output=True, check=False).returncode:
            return way
    raise Failure(
        f"this host has no device {quote(device)}; for a DPDK or vhost-user interface, use ovs-tcpdump"
    )


def main(arguments: argparse.Namespace) -> NoReturn:
    place = ask(arguments, port=arguments.port)
    command = _way_to(place["interface"])
    command += [_program("tcpdump"), "-n", "-e", "--no-promiscuous-mode", "--immediate-mode"]
    command += ["-i", place["interface"], *(["-c", str(arguments.count)] if arguments.count else [])]
    command += ["-U", "-w", "-"] if arguments.write else ["-l"]
    if arguments.write and str(arguments.write) != "-":
        # tcpdump would open it as its own user. It holds tenants' traffic, so it is private.
        os.dup2(os.open(arguments.write, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), sys.stdout.fileno())
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    os.execv(command[0], [*command, "--", _expression(place, arguments.filter)])
