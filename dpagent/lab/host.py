"""A lab host: its own namespaces, Open vSwitch and agent."""

import itertools
import json
from collections.abc import Sequence
from ipaddress import ip_interface
from pathlib import Path

from dpagent.lab.daemon import Daemon
from dpagent.lab.guest import Guest
from dpagent.lab.sandbox import Node, Sandbox
from dpagent.lab.switch import Switch

UNDERLAY_BRIDGE = "br-underlay"
_PORTS_PER_COMMAND = 2500


def plugging(device: str, port_id: str, mac: str | None = None) -> list[str]:
    """ovs-vsctl's arguments. Neutron's agent ignores an interface with no MAC named."""
    ids = {"iface-id": port_id} | ({"attached-mac": mac} if mac else {})
    settings = [f"external_ids:{key}={json.dumps(value)}" for key, value in ids.items()]
    return ["--", "add-port", "br-int", device, "--", "set", "Interface", device, *settings]


class Host(Node):
    def __init__(
        self, sandbox: Sandbox, name: str, folder: Path, model_file: Path, datapath_type: str
    ) -> None:
        super().__init__(sandbox, name, machine=True)
        folder.mkdir()
        self.folder = folder
        self.state_path = folder / "state"
        self.management_address = ""
        self.switch = Switch(self, folder / "ovs", datapath_type)
        options: dict[str, dict[str, object]] = {
            "DEFAULT": {"host": name, "state_path": self.state_path, "model_file": model_file},
            "ovs": {"datapath_type": datapath_type},
            "agent": {},
            "securitygroup": {},
        }
        self.agent = Daemon(self, folder, options)
        self._numbers = itertools.count(1)

    def make_silent(self, device: str) -> None:
        """Bring up a device of the switch. Under the userspace datapath, the host's stack hears it too."""
        self.sysctl(f"ipv6/conf/{device}/disable_ipv6", 1)
        self.sysctl(f"ipv4/conf/{device}/rp_filter", 1)
        self.ip(f"link set {device} arp off up")

    def add_nic(self, bridge: str, wires: Node, wire: str) -> None:
        """Make a bridge with a NIC on one of the lab's wires, as an operator would."""
        nic = f"nic{next(self._numbers)}"
        self.cable_to_wire(nic, wires, wire)
        self.make_silent(nic)
        self.switch.add_bridge(bridge)
        self.switch.vsctl("add-port", bridge, nic)

    def add_address(self, bridge: str, address: str) -> None:
        self.sysctl(f"ipv6/conf/{bridge}/accept_dad", 0)
        self.switch.vsctl("set", "Interface", bridge, "mtu_request=1500")
        self.ip(f"address replace {address} dev {bridge}", f"link set {bridge} up")

    def enable_tunnels(self, address: str) -> None:
        self.add_address(UNDERLAY_BRIDGE, address)
        self.agent.options["ovs"]["local_ip"] = ip_interface(address).ip
        self.agent.options["agent"]["tunnel_types"] = "vxlan,geneve,gre"

    def add_guest(self, name: str, mac: str) -> Guest:
        """A guest whose cable is not in any bridge yet."""
        return Guest(self._sandbox, name, self, f"tap{next(self._numbers)}", mac, self.folder)

    def plug(self, device: str, port_id: str, mac: str | None = None) -> None:
        """As os-vif does it."""
        self.switch.vsctl(*plugging(device, port_id, mac))

    def plug_many(self, port_ids: Sequence[str]) -> None:
        """Dummy devices named after their ports."""
        for start in range(0, len(port_ids), _PORTS_PER_COMMAND):
            batch = port_ids[start : start + _PORTS_PER_COMMAND]
            self.switch.vsctl(*(word for name in batch for word in plugging(name, name)))

    def unplug(self, device: str) -> None:
        self.switch.vsctl("del-port", device)

    def namespaces(self) -> list[str]:
        return sorted(path.name for path in self.path("/run/netns").glob("*"))

    def dnsmasq_pids(self) -> dict[str, list[int]]:
        """The live servers that this host's agent started, by segment, as the host numbers them."""
        found: dict[str, list[int]] = {}
        prefix = f"--dhcp-leasefile={self.state_path}/dhcp-segments/"
        for process in self.path("/proc").glob("[0-9]*"):
            try:
                arguments = (process / "cmdline").read_text().split("\0")
            except OSError:
                continue
            for argument in arguments:
                if argument.startswith(prefix):
                    found.setdefault(Path(argument).parent.name, []).append(int(process.name))
        return found
