"""What security groups mean, read straight off the model's dicts. It shares no code with the agent."""

from ipaddress import ip_address, ip_network
from typing import NamedTuple

NUMBERS = {"icmp": 1, "tcp": 6, "udp": 17, "gre": 47, "ipv6-icmp": 58, "sctp": 132}


class Packet(NamedTuple):
    """For ICMP, `port` is the type."""

    source: str
    destination: str
    protocol: int
    port: int = 0
    code: int = 0


def passes(model, sender, receiver, packet):
    return allows(model, sender, "egress", packet) and allows(model, receiver, "ingress", packet)


def allows(model, port_id, direction, packet):
    groups = model["ports"][port_id].get("security_groups")
    if groups is None:
        return True
    remote = ip_address(packet.source if direction == "ingress" else packet.destination)
    return any(
        rule["direction"] == direction
        and rule.get("ethertype", f"IPv{remote.version}") == f"IPv{remote.version}"
        and _covers_remote(model, rule, remote)
        and _covers_service(rule, packet, remote.version)
        for group in groups
        for rule in model["security_groups"][group]["rules"]
    )


def _covers_remote(model, rule, remote):
    if "remote_ip_prefix" in rule:
        prefixes = [rule["remote_ip_prefix"]]
    elif "remote_address_group" in rule:
        prefixes = model["address_groups"][rule["remote_address_group"]]["addresses"]
    elif "remote_group" in rule:
        members = [
            port
            for port in model["ports"].values()
            if rule["remote_group"] in (port.get("security_groups") or ())
        ]
        prefixes = [address for port in members for address in port["fixed_ips"]]
        pairs = [pair["ip_address"] for port in members for pair in port.get("allowed_address_pairs", ())]
        prefixes += [prefix for prefix in pairs if not prefix.endswith("/0")]
    else:
        return True
    return any(remote in ip_network(prefix) for prefix in prefixes)


def _covers_service(rule, packet, version):
    if "protocol" not in rule:
        return True
    protocol = NUMBERS.get(rule["protocol"]) or int(rule["protocol"])
    if protocol == 1 and version == 6:
        protocol = 58
    low, high = rule.get("port_range_min"), rule.get("port_range_max")
    if protocol != packet.protocol or (protocol == 58 and version == 4):
        return False
    if protocol in (1, 58):
        return low in (None, packet.port) and high in (None, packet.code)
    return low is None or low <= packet.port <= (high or low)
