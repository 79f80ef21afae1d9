"""A PID namespace that every lab process lives in, and the network namespaces inside it."""

import contextlib
import os
import secrets
import shlex
import socket
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any

from dpagent.common import linux
from dpagent.common.errors import Failure
from dpagent.common.programs import SEARCH_PATH
from dpagent.lab.waiting import SLOWNESS

CLONE_NEWPID = 0x2000_0000

_PRIVATE_MOUNTS = " && ".join(
    f"mount -t {kind} {kind} {path}"
    for kind, path in (("proc", "/proc"), ("sysfs", "/sys"), ("tmpfs", "/run"), ("tmpfs", "/dev/shm"))
)
_COMMAND_SECONDS = 120 * SLOWNESS


def family(process: subprocess.Popen[str]) -> list[Path]:
    """The /proc entries of a process and then of its children, such as the agent's helper."""
    children = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()
    return [Path(f"/proc/{pid}") for pid in (process.pid, *children)]


class Sandbox:
    """All its processes end with the first. Unless it is `lasting`, that one ends with us."""

    def __init__(self, lasting: bool) -> None:
        # With SIGCHLD ignored, orphans are reaped.
        command = ["env", "--ignore-signal=CHLD", *(["sleep", "infinity"] if lasting else ["cat"])]
        with linux.returning_to_own("pid"):
            linux.unshare(CLONE_NEWPID)
            self._first = subprocess.Popen(
                command,
                text=True,
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
        self.pid = self._first.pid
        self._children: list[subprocess.Popen[str]] = []

    def spawn(self, command: Sequence[str], **options: Any) -> subprocess.Popen[str]:
        options.setdefault("stdin", subprocess.DEVNULL)
        with linux.entered("pid", f"/proc/{self.pid}/ns/pid"):
            child = subprocess.Popen(command, text=True, start_new_session=True, **options)
        self._children = [*(other for other in self._children if other.poll() is None), child]
        return child

    def close(self) -> None:
        self._first.kill()
        # The namespace can't end until we have reaped our own children in it.
        for child in [*self._children, self._first]:
            child.wait()
            for stream in filter(None, (child.stdin, child.stdout, child.stderr)):
                stream.close()


class Node:
    """A network namespace with no route out. A `machine` also has its own /proc, /sys and /run."""

    def __init__(self, sandbox: Sandbox, name: str, *, machine: bool = False) -> None:
        self.name = name
        self.environment = {"PATH": SEARCH_PATH, "LC_ALL": "C.UTF-8"}
        self._sandbox = sandbox
        setup = (
            f"{_PRIVATE_MOUNTS if machine else 'true'} && ip link set lo up && echo && exec sleep infinity"
        )
        self._holder = sandbox.spawn(
            ["unshare", "--net", *(["--mount"] if machine else []), "sh", "-c", setup],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=self.environment,
        )
        assert self._holder.stdout
        if (complaint := self._holder.stdout.readline()) != "\n":
            raise Failure(f"can't make a namespace for {name}: {complaint.strip()}")
        self.netns = f"/proc/{self._holder.pid}/ns/net"
        self._enter = ["nsenter", f"--net={self.netns}"]
        if machine:
            self._enter.append(f"--mount=/proc/{self._holder.pid}/ns/mnt")

    def path(self, inside: str) -> Path:
        """One of the node's own files, as we can reach it."""
        return Path(f"/proc/{self._holder.pid}/root{inside}")

    def spawn(self, *command: object, output: IO[str] | int = subprocess.PIPE) -> subprocess.Popen[str]:
        return self._sandbox.spawn(
            [*self._enter, *map(str, command)], stdout=output, stderr=subprocess.STDOUT, env=self.environment
        )

    def attempt(self, *command: object, feed: str = "") -> subprocess.CompletedProcess[str]:
        arguments = [*self._enter, *map(str, command)]
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        child = self._sandbox.spawn(arguments, env=self.environment, **pipes)
        try:
            output, errors = child.communicate(feed, _COMMAND_SECONDS)
        finally:
            child.kill()
        return subprocess.CompletedProcess(arguments, child.returncode, output, errors)

    def run(self, *command: object, feed: str = "") -> str:
        result = self.attempt(*command, feed=feed)
        if result.returncode:
            raise Failure(
                f"{self.name}: {shlex.join(map(str, command))} failed: {result.stderr or result.stdout}"
            )
        return result.stdout

    def ip(self, *commands: str) -> None:
        self.run("ip", "-batch", "-", feed="\n".join(commands) + "\n")

    def entered(self) -> contextlib.AbstractContextManager[None]:
        return linux.entered("net", self.netns)

    def open_socket(self, family: int, kind: int, protocol: int = 0) -> socket.socket:
        with self.entered():
            return socket.socket(family, kind, protocol)

    def sysctl(self, name: str, value: object) -> None:
        with self.entered():
            Path("/proc/sys/net", name).write_text(str(value))

    def cable(self, device: str, other: "Node", other_device: str, mtu: int = 1500) -> None:
        """A veth pair. Checksums are computed, since the userspace datapath would not fill them in."""
        with self.entered():
            ends = [
                device,
                "mtu",
                str(mtu),
                "type",
                "veth",
                "peer",
                other_device,
                "mtu",
                str(mtu),
                "netns",
                other.netns,
            ]
            subprocess.run(["ip", "link", "add", *ends], check=True, env=self.environment)
        for node, name in ((self, device), (other, other_device)):
            node.run("ethtool", "--offload", name, "tx", "off")

    def cable_to_wire(self, device: str, wires: "Node", wire: str) -> None:
        far_end = f"w{secrets.token_hex(6)}"
        self.cable(device, wires, far_end, mtu=1600)
        wires.ip(f"link set {far_end} master {wire} up")

    def write_entrance(self, path: Path) -> None:
        """A script that runs its arguments, or a shell, in this node."""
        settings = [f"{name}={value}" for name, value in self.environment.items()]
        command = shlex.join([*self._enter, f"--pid=/proc/{self._sandbox.pid}/ns/pid", "env", *settings])
        path.write_text(f'#!/bin/sh\n[ $# -gt 0 ] || set -- sh\nexec {command} "$@"\n')
        os.chmod(path, 0o700)
