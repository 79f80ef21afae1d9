"""The lab as a whole."""

import os
import shlex
import shutil
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Self

from dpagent.common.errors import Failure
from dpagent.lab.host import UNDERLAY_BRIDGE, Host
from dpagent.lab.sandbox import SYSTEM_PATH, Node, Sandbox

_PACKAGES = {
    "ovs-vswitchd": "openvswitch-switch",
    "dnsmasq": "dnsmasq-base",
    "busybox": "busybox",
    "ethtool": "ethtool",
    "ip": "iproute2",
    "ping": "iputils-ping",
    "nsenter": "util-linux",
}


class Lab:
    """Hosts that share one model file, joined by wires. It changes nothing of the machine's own network."""

    def __init__(self, *, lasting: bool = False) -> None:
        if os.geteuid():
            raise Failure("the lab makes network namespaces, which needs root; run this with sudo")
        if missing := [
            package for name, package in _PACKAGES.items() if not shutil.which(name, path=SYSTEM_PATH)
        ]:
            raise Failure(f"the lab needs more programs; run: apt-get install {' '.join(missing)}")
        self._sandbox = Sandbox(lasting)
        self.folder = Path(tempfile.mkdtemp(prefix="dpagent-lab-"))
        self.model_file = self.folder / "model.yaml"
        self.hosts: dict[str, Host] = {}
        self._wires: dict[str, str] = {}
        self._cabinet: Node | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._sandbox.close()
        shutil.rmtree(self.folder)

    def write_model(self, text: str) -> None:
        draft = self.folder / "draft"
        draft.write_text(text)
        draft.replace(self.model_file)

    def add_host(
        self,
        name: str,
        *,
        tunnel_address: str | None = None,
        physnets: Iterable[str] = (),
        datapath_type: str = "netdev",
    ) -> Host:
        """Each physnet gets the bridge br-<physnet>, on a wire that all hosts with that physnet share."""
        host = self.hosts[name] = Host(
            self._sandbox, name, self.folder / name, self.model_file, datapath_type
        )
        if tunnel_address:
            self.connect(host, UNDERLAY_BRIDGE, "underlay")
            host.enable_tunnels(tunnel_address)
        mappings = {physnet: f"br-{physnet}" for physnet in physnets}
        for physnet, bridge in mappings.items():
            self.connect(host, bridge, physnet)
        host.agent.options["ovs"]["bridge_mappings"] = ",".join(map(":".join, mappings.items()))
        return host

    def connect(self, host: Host, bridge: str, wire: str) -> None:
        if self._cabinet is None:
            self._cabinet = Node(self._sandbox, "wires")
            self._cabinet.sysctl("ipv6/conf/default/disable_ipv6", 1)
        if wire not in self._wires:
            self._wires[wire] = f"wire{len(self._wires)}"
            self._cabinet.ip(f"link add {self._wires[wire]} up type bridge mcast_snooping 0")
        host.add_nic(bridge, self._cabinet, self._wires[wire])

    def write_stop_script(self, path: Path) -> None:
        """For a lasting lab. It ends the first process only while that number still is this lab's."""
        link = f"/proc/{self._sandbox.pid}/ns/pid"
        is_ours = f'[ "$(readlink {link})" = {shlex.quote(os.readlink(link))} ]'
        removal = shlex.join(["rm", "-rf", str(self.folder)])
        path.write_text(f"#!/bin/sh\n{is_ours} && kill -KILL {self._sandbox.pid}\n{removal}\n")
        path.chmod(0o700)
