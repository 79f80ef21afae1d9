"""A workload in the peers' terms: OVN's northbound database, and Neutron's API."""

from collections.abc import Iterator

from benchmarks.workload import Workload
from dpagent.lab.cloud import PROJECT, Cloud

_PORTS_PER_REQUEST = 50


def allowing(group: str, rule: dict[str, object]) -> list[list[str]]:
    """As Neutron's OVN driver writes a rule."""
    if rule["direction"] == "egress":
        return [
            ["acl-add", group, "from-lport", "1002", f"inport == @{group} && {ip}", "allow-related"]
            for ip in ("ip4", "ip6")
        ]
    source = f"${rule['remote_group']}_ip4" if "remote_group" in rule else rule["remote_ip_prefix"]
    service = f" && tcp && tcp.dst == {rule['port_range_min']}" if "protocol" in rule else ""
    return [
        [
            "acl-add",
            group,
            "to-lport",
            "1002",
            f"outport == @{group} && ip4 && ip4.src == {source}{service}",
            "allow-related",
        ]
    ]


def northbound(workload: Workload) -> Iterator[list[str]]:
    ports = workload.model["ports"]
    yield from (["ls-add", name] for name in workload.model["networks"])
    for name, port in ports.items():
        addresses = " ".join([port["mac_address"], *port["fixed_ips"]])
        yield from (
            ["lsp-add", port["network"], name],
            ["lsp-set-addresses", name, addresses],
            ["lsp-set-port-security", name, addresses],
        )
    yield ["pg-add", "all", *ports]
    for direction, side in (("from-lport", "inport"), ("to-lport", "outport")):
        yield ["acl-add", "all", direction, "1001", f"{side} == @all && ip", "drop"]
    for group, fields in workload.model["security_groups"].items():
        yield ["pg-add", group, *(name for name, port in ports.items() if group in port["security_groups"])]
        for rule in fields["rules"]:
            yield from allowing(group, rule)


def active_ports(cloud: Cloud) -> int:
    return len(cloud.api("GET", "/ports?status=ACTIVE&fields=id")["ports"])


def create_in_neutron(cloud: Cloud, workload: Workload, host: str) -> dict[str, str]:
    """Returns each port's id by its name."""
    model, ids = workload.model, dict[str, str]()
    for name, network in model["networks"].items():
        ids[name] = cloud.create("network")["id"]
        cloud.create(
            "subnet",
            network_id=ids[name],
            cidr=network["subnets"][name]["cidr"],
            ip_version=4,
            enable_dhcp=False,
        )
    for name, group in model["security_groups"].items():
        ids[name] = cloud.create("security_group", name=name)["id"]
        # Neutron has made the egress rules.
        for rule in (dict(rule) for rule in group["rules"] if rule["direction"] == "ingress"):
            rule |= {
                "remote_group_id": ids.get(rule.pop("remote_group", "")),
                "port_range_max": rule.get("port_range_min"),
            }
            cloud.create("security_group_rule", security_group_id=ids[name], **rule)
    ports = [
        {
            "name": name,
            "project_id": PROJECT,
            "network_id": ids[port["network"]],
            "mac_address": port["mac_address"],
            "fixed_ips": [{"ip_address": address} for address in port["fixed_ips"]],
            "security_groups": [ids[group] for group in port["security_groups"]],
            "device_owner": "compute:bench",
            "binding:host_id": host,
        }
        for name, port in model["ports"].items()
    ]
    batches = (
        ports[start : start + _PORTS_PER_REQUEST] for start in range(0, len(ports), _PORTS_PER_REQUEST)
    )
    return {
        port["name"]: port["id"]
        for batch in batches
        for port in cloud.api("POST", "/ports", {"ports": batch})["ports"]
    }
