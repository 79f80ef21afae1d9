"""A host that has every kind of large resource at once, and a small unrelated one of each kind."""

import json
from collections.abc import Iterator
from ipaddress import IPv4Address
from typing import Any

from benchmarks.workload import HOST, LOCAL_IP

LARGE, SMALL = "large", "small"
# The large network with the remote members is "large", and this one has the DHCP clients and the router.
CLIENTS = "clients"
# A network and a port on it, which have no router and no policy yet.
SPARE = "spare"
OUTSIDE, GATEWAYS = "outside", {LARGE: "198.19.0.2", SMALL: "198.19.0.3"}


def inside(number: int) -> str:
    return str(IPv4Address("198.18.1.0") + number)


def outside(number: int) -> str:
    return str(IPv4Address("198.19.1.0") + number)


def port(network: str, host: str, number: int, *groups: str, **more: object) -> str:
    fields = {"network": network, "host": host, "fixed_ips": [inside(number)], **more}
    return json.dumps(fields | ({"security_groups": groups} if groups else {}))


def network(name: str, vni: int, **subnet: object) -> dict[str, Any]:
    return {
        "segments": {name: {"network_type": "vxlan", "segmentation_id": vni}},
        "subnets": {name: {"cidr": "198.18.0.0/16", "gateway_ip": "198.18.0.1", **subnet}},
    }


def rule(number: int) -> str:
    return json.dumps({"direction": "ingress", "protocol": "tcp", "port_range_min": 1000 + number})


def route(number: int, nexthop: int = 0) -> str:
    return json.dumps({"destination": f"{outside(20_000 + number)}/32", "nexthop": inside(nexthop)})


def forwarding(router: str, port_id: str, number: int, internal_port: int = 22) -> str:
    place = {"router": router, "external_ip": GATEWAYS[router], "external_port": 2000 + number}
    return json.dumps(place | {"protocol": "tcp", "port": port_id, "internal_port": internal_port})


def _lines(value: dict[str, Any], indent: str = "") -> Iterator[str]:
    """Block style, with text as it is. PyYAML would take seconds for each version."""
    for key, each in value.items():
        if not isinstance(each, dict | list) or not each:
            yield f"{indent}{key}: {each}\n"
            continue
        yield f"{indent}{key}:\n"
        if isinstance(each, dict):
            yield from _lines(each, indent + "  ")
        else:
            yield from (f"{indent}  - {item}\n" for item in each)


class Crowd:
    """`tenths` is 10 for the full size."""

    def __init__(self, tenths: int) -> None:
        self.plugged: list[str] = []
        self.hosts: dict[str, Any] = {HOST: {"tunnel_ip": LOCAL_IP}}
        self.networks: dict[str, Any] = {}
        self.groups: dict[str, Any] = {}
        self.ports: dict[str, str] = {}
        self.routers: dict[str, Any] = {}
        self.forwardings: dict[str, str] = {}
        self.policies: dict[str, str] = {}
        self.hosts |= {f"peer{n}": {"tunnel_ip": outside(40_000 + n)} for n in range(50 * tenths)}
        self._add_network(OUTSIDE, cidr="198.19.0.0/16", gateway_ip="198.19.0.1")
        self._add_network(SPARE, cidr="198.51.100.0/24", gateway_ip="198.51.100.1")
        self.ports[SPARE] = port(SPARE, HOST, 0, fixed_ips=["198.51.100.9"])
        self.plugged.append(SPARE)
        self._add_tenant(SMALL, has_services=True)
        self._add_guests(SMALL, 5, 1, SMALL)
        self._add_router(SMALL, SMALL, floating_ips=range(3), others=3)
        self._add_tenant(LARGE, has_services=False)
        self._add_guests(LARGE, 1000 * tenths, 50 * tenths, LARGE)
        self.groups[LARGE]["rules"] += map(rule, range(1, 300 * tenths))
        self._add_network(CLIENTS, dhcp_servers={HOST: "198.18.0.2"})
        self._add_guests(CLIENTS, 1000 * tenths, 50 * tenths)
        self._add_router(LARGE, CLIENTS, floating_ips=range(3, 3 + 100 * tenths), others=200 * tenths)
        for number in range(20 * tenths):
            self._add_tenant(f"tenant{number}", has_services=number < 3 * tenths)

    def text(self) -> str:
        sections = {
            "version": 1,
            "hosts": self.hosts,
            "networks": self.networks,
            "security_groups": self.groups,
            "ports": self.ports,
            "routers": self.routers,
            "extensions": {
                "port_forwarding": {"rules": self.forwardings},
                "qos": {"policies": self.policies},
            },
        }
        return "".join(_lines(sections))

    def _add_network(self, name: str, **subnet: object) -> None:
        self.networks[name] = network(name, 100 + len(self.networks), **subnet)

    def _add_tenant(self, name: str, *, has_services: bool) -> None:
        """A network, a group and a port here that has a policy. The services are DHCP and a router."""
        self._add_network(name, dhcp_servers={HOST: "198.18.0.2"} if has_services else {})
        self.groups[name] = {"rules": [json.dumps({"direction": "ingress", "remote_group": name}), rule(0)]}
        self.ports[name] = port(name, HOST, 30_000, name)
        self.policies[name] = json.dumps({"ports": [name], "egress_kbps": 10_000})
        self.plugged.append(name)
        if has_services:
            self.routers[name] = {"host": HOST, "interfaces": [name]}

    def _add_guests(self, network: str, count: int, hosts: int, *groups: str) -> None:
        self.ports |= {f"{network}{n}": port(network, f"peer{n % hosts}", n, *groups) for n in range(count)}

    def _add_router(self, name: str, network: str, floating_ips: range, others: int) -> None:
        self.routers[name] = {
            "host": HOST,
            "interfaces": [network],
            "external_gateway": json.dumps({"network": OUTSIDE, "fixed_ips": [GATEWAYS[name]]}),
            "floating_ips": {outside(address): f"{network}{n}" for n, address in enumerate(floating_ips)},
            "routes": list(map(route, range(others))),
        }
        self.forwardings |= {f"{name}{n}": forwarding(name, f"{network}0", n) for n in range(others)}
