"""The lab as a whole."""

import json
import os
import shlex
import shutil
import signal
import tempfile
from collections.abc import Iterable
from ipaddress import ip_address
from pathlib import Path
from typing import Self

from dpagent.common.errors import Failure
from dpagent.common.programs import SEARCH_PATH
from dpagent.lab import cloud
from dpagent.lab.cloud import Cloud
from dpagent.lab.host import UNDERLAY_BRIDGE, Host
from dpagent.lab.sandbox import Node, Sandbox

MANAGEMENT_DEVICE = "management"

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
            package for name, package in _PACKAGES.items() if not shutil.which(name, path=SEARCH_PATH)
        ]:
            raise Failure(f"the lab needs more programs; run: apt-get install {' '.join(missing)}")
        self._sandbox = Sandbox(lasting)
        self.folder = Path(tempfile.mkdtemp(prefix="dpagent-lab-"))
        self.model_file = self.folder / "model.yaml"
        self.hosts: dict[str, Host] = {}
        self.cloud: Cloud | None = None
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
        host = self.hosts[name] = self._make_host(name, datapath_type)
        if tunnel_address:
            self.connect(host, UNDERLAY_BRIDGE, "underlay")
            host.enable_tunnels(tunnel_address)
        mappings = {physnet: f"br-{physnet}" for physnet in physnets}
        for physnet, bridge in mappings.items():
            self.connect(host, bridge, physnet)
        host.agent.options["ovs"]["bridge_mappings"] = ",".join(map(":".join, mappings.items()))
        if self.cloud:
            host.management_address = self._join_management(host, len(self.hosts))
            defaults = host.agent.options["DEFAULT"]
            del defaults["model_file"]
            defaults |= {
                "transport_url": cloud.TRANSPORT_URL,
                "services": "l2,dhcp",
                "metadata_address": cloud.METADATA_ADDRESS,
            }
        return host

    def _make_host(self, name: str, datapath_type: str) -> Host:
        return Host(self._sandbox, name, self.folder / name, self.model_file, datapath_type)

    def remove_host(self, name: str) -> None:
        """Stop a host's daemons and pull its cables, so that its addresses can be used again."""
        host = self.hosts.pop(name)
        if host.agent.is_running:
            host.agent.stop(signal.SIGKILL)
        for daemon in host.switch.processes:
            host.switch.kill(daemon)
        devices = (link["ifname"] for link in json.loads(host.run("ip", "-json", "link")))
        host.ip(
            *(f"link delete {device}" for device in devices if device.startswith(("nic", MANAGEMENT_DEVICE)))
        )

    def connect(self, host: Host, bridge: str, wire: str) -> None:
        host.add_nic(bridge, *self._wire(wire))

    def _wire(self, name: str) -> tuple[Node, str]:
        if self._cabinet is None:
            self._cabinet = Node(self._sandbox, "wires")
            self._cabinet.sysctl("ipv6/conf/default/disable_ipv6", 1)
        if name not in self._wires:
            self._wires[name] = f"wire{len(self._wires)}"
            self._cabinet.ip(f"link add {self._wires[name]} up type bridge mcast_snooping 0")
        return self._cabinet, self._wires[name]

    def add_cloud(self) -> Cloud:
        """Hosts that are added from now on follow it, not the model file."""
        self.cloud = Cloud(self._sandbox, self.folder / "cloud")
        self._join_management(self.cloud, 0)
        self.cloud.boot()
        return self.cloud

    def _join_management(self, node: Node, number: int) -> str:
        node.cable_to_wire(MANAGEMENT_DEVICE, *self._wire("management"))
        address = ip_address(cloud.ADDRESS) + number
        node.ip(f"address add {address}/24 dev {MANAGEMENT_DEVICE}", f"link set {MANAGEMENT_DEVICE} up")
        return str(address)

    def write_stop_script(self, path: Path) -> None:
        """For a lasting lab. It ends the first process only while that number still is this lab's."""
        link = f"/proc/{self._sandbox.pid}/ns/pid"
        is_ours = f'[ "$(readlink {link})" = {shlex.quote(os.readlink(link))} ]'
        removal = shlex.join(["rm", "-rf", str(self.folder)])
        path.write_text(f"#!/bin/sh\n{is_ours} && kill -KILL {self._sandbox.pid}\n{removal}\n")
        path.chmod(0o700)
