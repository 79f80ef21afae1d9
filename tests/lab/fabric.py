"""A leaf of an EVPN fabric: FRR, with a Linux bridge and VXLAN device for each VNI."""

import json
import shutil
import signal
import subprocess
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from dpagent.common.errors import Failure
from dpagent.lab.lab import Lab
from dpagent.lab.sandbox import Node
from dpagent.lab.waiting import wait_for

_DAEMONS = Path("/usr/lib/frr")
_RUNDIR = "/run/frr"


class Leaf(Node):
    """It learns from BGP alone, and never from the frames that it gets."""

    def __init__(
        self, lab: Lab, name: str, address: str, as_number: int, *, host: Node | None = None
    ) -> None:
        """It is on the underlay, or with `host` at the far end of that node's device `fabric`."""
        if not shutil.which("bgpd", path=_DAEMONS):
            raise Failure("the lab needs more programs; run: apt-get install frr")
        super().__init__(lab._sandbox, name, machine=True)
        self.address = address
        self.as_number = as_number
        self._processes: dict[str, subprocess.Popen[str]] = {}
        self.sysctl("ipv6/conf/default/disable_ipv6", 1)
        if host:
            self.cable("uplink", host, "fabric")
        else:
            self.cable_to_wire("uplink", *lab._wire("underlay"))
        self.ip(f"address add {address}/24 dev uplink", "link set uplink up")
        self.run("install", "-d", "-o", "frr", "-g", "frr", _RUNDIR)

    def add_vni(self, vni: int) -> None:
        self.ip(
            f"link add br{vni} up type bridge mcast_snooping 0",
            f"link add vx{vni} type vxlan id {vni} local {self.address} dstport 4789 nolearning",
            f"link set vx{vni} master br{vni} up",
            f"link set vx{vni} type bridge_slave learning off",
        )

    def add_machine(self, name: str, vni: int, mac: str, address: str) -> Node:
        machine = Node(self._sandbox, name)
        machine.sysctl("ipv6/conf/default/disable_ipv6", 1)
        self.cable(name, machine, "eth0", mtu=1450)
        self.ip(f"link set {name} master br{vni} up")
        machine.ip(f"link set eth0 address {mac} up", f"address add {address} dev eth0")
        return machine

    def start(self, neighbours: Mapping[str, int], targets: Mapping[int, str]) -> None:
        """`neighbours` has the AS of each address, and `targets` the route target of each VNI."""
        lines = [f"router bgp {self.as_number}", f"bgp router-id {self.address}"]
        lines += ["no bgp ebgp-requires-policy", "no bgp default ipv4-unicast", "coalesce-time 0"]
        for address, number in neighbours.items():
            lines += [f"neighbor {address} remote-as {number}", f"neighbor {address} passive"]
        lines += ["address-family l2vpn evpn", *(f"neighbor {each} activate" for each in neighbours)]
        lines.append("advertise-all-vni")
        for vni, target in targets.items():
            lines += [f"vni {vni}", f"route-target both {target}", "exit-vni"]
        for daemon, settings in (("zebra", []), ("bgpd", lines)):
            self.run("tee", f"{_RUNDIR}/{daemon}.conf", feed="\n".join([*settings, ""]))
            self.start_daemon(daemon)

    def start_daemon(self, daemon: str) -> None:
        options = [
            "-f",
            f"{_RUNDIR}/{daemon}.conf",
            "--vty_port=0",
            *(["-s", 1 << 24] if daemon == "zebra" else []),
        ]
        self._processes[daemon] = self.spawn(_DAEMONS / daemon, *options, output=subprocess.DEVNULL)
        wait_for(daemon, lambda: self.attempt("vtysh", "-d", daemon, "-c", "show version").returncode == 0)

    def kill_daemon(self, daemon: str) -> None:
        self._processes[daemon].send_signal(signal.SIGKILL)
        self._processes[daemon].wait()

    def remove(self) -> None:
        """Free its address, in a lab that goes on."""
        for daemon in self._processes:
            self.kill_daemon(daemon)
        self.ip("link delete uplink")

    def vtysh(self, *commands: str) -> str:
        return self.run("vtysh", *(word for command in commands for word in ("-c", command)))

    def show(self, what: str) -> Any:
        return json.loads(self.vtysh(f"show {what} json") or "{}")

    def remote_macs(self, vni: int) -> dict[str, str]:
        """The VTEP that the kernel has for each. The flood list is under the MAC of zeros."""
        entries = json.loads(self.run("bridge", "-json", "fdb", "show", "dev", f"vx{vni}"))
        return {each["mac"]: each["dst"] for each in entries if "dst" in each}

    def add_macs(self, device: str, macs: Iterable[str]) -> None:
        """As if the bridge had learnt them on a port."""
        self.run(
            "bridge",
            "-batch",
            "-",
            feed="".join(f"fdb replace {mac} dev {device} master dynamic\n" for mac in macs),
        )
