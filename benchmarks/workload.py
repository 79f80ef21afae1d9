"""W500 and its multiples: 25 ports to a VXLAN network, and 100 to a security group."""

from typing import Any

import yaml

HOST, OTHER_HOST = "compute-1", "compute-2"
LOCAL_IP = "192.0.2.1"
PORTS_PER_NETWORK, PORTS_PER_GROUP = 25, 100


def _mac(number: int) -> str:
    return "fa:16:3e:" + number.to_bytes(3).hex(":")


class Workload:
    """The model also holds `spares` ports on each of its first networks, for plugging later."""

    def __init__(self, ports: int = 500, *, spares: int = 10) -> None:
        self.plugged = [f"p{number}" for number in range(ports)]
        self.spares = [f"spare{number}" for number in range(spares)]
        self.model: dict[str, Any] = {
            "version": 1,
            "hosts": {HOST: {"tunnel_ip": LOCAL_IP}, OTHER_HOST: {"tunnel_ip": "192.0.2.2"}},
            "networks": {},
            "security_groups": {},
            "ports": {},
        }
        for number in range(ports // PORTS_PER_NETWORK):
            self._add_network(f"n{number}", 1000 + number, f"198.18.{number}.0/24")
        for number in range(ports // PORTS_PER_GROUP):
            self._add_group(f"g{number}")
        for number, name in enumerate(self.plugged):
            network, place = divmod(number, PORTS_PER_NETWORK)
            self.add_port(
                name, f"n{network}", f"198.18.{network}.{10 + place}", f"g{number // PORTS_PER_GROUP}"
            )
        for number, name in enumerate(self.spares):
            self.add_port(name, f"n{number}", f"198.18.{number}.100", "g0")

    def text(self) -> str:
        return yaml.dump(self.model, Dumper=yaml.CSafeDumper, sort_keys=False)

    def _add_network(self, name: str, vni: int, cidr: str) -> None:
        self.model["networks"][name] = {
            "segments": {name: {"network_type": "vxlan", "segmentation_id": vni}},
            "subnets": {name: {"cidr": cidr}},
        }

    def add_port(self, name: str, network: str, address: str, group: str, host: str = HOST) -> None:
        ports = self.model["ports"]
        ports[name] = {
            "network": network,
            "host": host,
            "mac_address": _mac(len(ports)),
            "fixed_ips": [address],
            "security_groups": [group],
        }

    def add_rule(self, group: str, **fields: object) -> None:
        self.model["security_groups"][group]["rules"].append({"direction": "ingress", **fields})

    def add_tcp_rule(self, group: str) -> None:
        number = sum(len(each["rules"]) for each in self.model["security_groups"].values())
        prefix = f"198.19.{number // 16}.{number % 16 * 16}/28"
        self.add_rule(group, protocol="tcp", port_range_min=1000 + number, remote_ip_prefix=prefix)

    def _add_group(self, name: str) -> None:
        self.model["security_groups"][name] = {"rules": [{"direction": "egress"}]}
        self.add_rule(name, ethertype="IPv4", remote_group=name)
        for _ in range(8):
            self.add_tcp_rule(name)
