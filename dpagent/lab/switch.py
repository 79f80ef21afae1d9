"""A private Open vSwitch on a lab host."""

import signal
import subprocess
import time
from pathlib import Path

from dpagent.lab.sandbox import Node
from dpagent.lab.waiting import wait_for

DATABASE, FORWARDER = "ovsdb-server", "ovs-vswitchd"


class Switch:
    def __init__(self, node: Node, folder: Path, datapath_type: str) -> None:
        self.folder = folder
        self.datapath_type = datapath_type
        self.processes: dict[str, subprocess.Popen[str]] = {}
        self._node = node
        folder.mkdir()
        node.environment |= dict.fromkeys(
            ("OVS_RUNDIR", "OVS_LOGDIR", "OVS_DBDIR", "OVS_SYSCONFDIR"), str(folder)
        )
        node.run("ovsdb-tool", "create", folder / "conf.db")
        self.start(DATABASE)
        self.vsctl("--no-wait", "init")
        self.start(FORWARDER)

    def start(self, daemon: str) -> None:
        if daemon == DATABASE:
            arguments = [str(self.folder / "conf.db"), f"--remote=punix:{self.folder}/db.sock"]
            arguments.append("--remote=db:Open_vSwitch,Open_vSwitch,manager_options")
        else:
            arguments = [] if self.datapath_type == "system" else ["--disable-system"]
            arguments += ["--enable-dummy=override"] if self.datapath_type == "dummy" else []
        self.processes[daemon] = self._node.spawn(
            daemon,
            *arguments,
            "--pidfile",
            "--log-file",
            "-vconsole:off",
            "-vsyslog:off",
            output=subprocess.DEVNULL,
        )
        wait_for(
            daemon,
            lambda: self._node.attempt("ovs-appctl", "-t", daemon, "version").returncode == 0,
            pause=0.005,
        )

    def restart(self, daemon: str) -> None:
        """Returns once ovs-vswitchd has made its bridges again."""
        self.kill(daemon)
        self.start(daemon)
        self.vsctl("set", "Open_vSwitch", ".", f"external_ids:restarted={time.time_ns()}")

    def kill(self, daemon: str) -> None:
        self.processes[daemon].send_signal(signal.SIGKILL)
        self.processes[daemon].wait()

    def vsctl(self, *arguments: object) -> str:
        return self._node.run("ovs-vsctl", "--timeout=100", *arguments).strip()

    def ofctl(self, *arguments: object) -> str:
        return self._node.run("ovs-ofctl", "-O", "OpenFlow14", *arguments)

    def appctl(self, *arguments: object) -> str:
        return self._node.run("ovs-appctl", *arguments)

    def add_bridge(self, name: str, *settings: str) -> None:
        self.vsctl(
            "add-br", name, "--", "set", "Bridge", name, f"datapath_type={self.datapath_type}", *settings
        )

    def bridges(self) -> list[str]:
        return self.vsctl("list-br").split()

    def flows(self, bridge: str, *, learnt: bool = False) -> list[str]:
        lines = self.ofctl("--no-stats", "--no-names", "dump-flows", bridge).splitlines()
        return sorted(
            line.strip() for line in lines if ("hard_timeout" in line.partition("actions")[0]) == learnt
        )

    def all_flows(self) -> dict[str, list[str]]:
        return {bridge: self.flows(bridge) for bridge in self.bridges()}

    def drop_cached_flows(self) -> None:
        """The datapath's cache follows a commit a moment later. This makes it follow now."""
        self.appctl("revalidator/purge")
