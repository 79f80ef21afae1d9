"""What Neutron asks for and this agent does not do. None of it is dropped without a word.

What bears on security blocks its port or router. Anything else is a gap, which `status` shows.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from dpagent.sources.neutron.records import Fields, Network, Port, Router


class Gap(NamedTuple):
    text: str
    # Whether traffic that passes under Neutron's own agents would not pass here.
    cuts_traffic: bool


# By Neutron's name for the field: what is missing, and whether that cuts traffic.
_NETWORK_GAPS = {
    "vlan_transparent": ("guests' tagged frames are dropped", True),
    "qinq": ("guests' tagged frames are dropped", True),
}
_ROUTER_GAPS = {
    "external_gateways": ("only the first gateway is used", True),
    "prefix_delegation": ("its subnet gets no prefix", True),
    "enable_default_route_ecmp": ("it has one default route", False),
    "enable_default_route_bfd": ("its gateway is not watched", False),
}
_ROUTER_BLOCKS = {
    "enable_ndp_proxy": "enable_ndp_proxy is not supported, and all its IPv6 addresses would be reachable "
    "from outside; switch that off, or move the router to Neutron's L3 agent",
}


def asked_of_router(fields: Fields) -> list[str]:
    """From an answer to `sync_routers`, the keys of the tables above that apply."""
    gateway, interfaces = fields.get("gw_port") or {}, fields.get("_interfaces") or []
    subnets = [subnet for port in interfaces for subnet in port.get("subnets") or ()]
    facts = fields | {
        "enable_ndp_proxy": fields.get("enable_ndp_proxy") and gateway,
        "external_gateways": len(fields.get("external_gateways") or ()) > 1,
        "prefix_delegation": any(subnet.get("subnetpool_id") == "prefix_delegation" for subnet in subnets),
    }
    return [name for name in (*_ROUTER_BLOCKS, *_ROUTER_GAPS) if facts.get(name)]


def is_unicast(mac: str) -> bool:
    return not int(mac[:2], 16) & 1


def router_problem(router: Router) -> str | None:
    return next((_ROUTER_BLOCKS[name] for name in router.unbuilt if name in _ROUTER_BLOCKS), None)


def network_problem(network: Network) -> str | None:
    if "pvlan" in network.unbuilt:
        return "its network is a private VLAN (pvlan), which is not supported; switch that off"
    return None


def carries_tags(network: Network) -> bool:
    return "vlan_transparent" in network.unbuilt and not any(
        each.physical_network for each in network.segments
    )


def gaps(
    local_ports: Collection[Port],
    networks: Mapping[str, Network],
    routers: Collection[Router],
    extensions: Collection[str],
) -> Iterator[Gap]:
    for name in sorted({port.network_id for port in local_ports} & networks.keys()):
        if not carries_tags(networks[name]):
            yield from _listed("network", networks[name], _NETWORK_GAPS)
    for port in local_ports:
        if "hints" in port.unbuilt:
            yield Gap(f"port {port.id}: hints is not supported, and has no effect", False)
        for address, mac in port.pairs:
            if not is_unicast(mac):
                text = f"its address pair for {address} is skipped: {mac} is a multicast MAC"
                yield Gap(f"port {port.id}: {text}", True)
    if "qos" not in extensions:
        yield from _idle_policies(local_ports, networks)
    for router in routers:
        yield from _listed("router", router, _ROUTER_GAPS)
        # By extension: what needs it, Neutron's name for that, and whether doing without cuts traffic.
        needs = {
            "port_forwarding": (any(not each[3] for each in router.floating_ips), "port_forwardings", True),
            "conntrack_helper": (router.conntrack_helpers, "conntrack_helpers", True),
            "fip_qos": (router.floating_ip_policies, "floating IPs' qos_policy_ids", False),
            "gateway_ip_qos": (router.qos_policy_id, "gateway's qos_policy_id rules", False),
        }
        for extension, (is_needed, what, cuts_traffic) in needs.items():
            if is_needed and extension not in extensions:
                text = f"its {what} have no effect; add {extension} to [agent] extensions"
                yield Gap(f"router {router.id}: {text}", cuts_traffic)


def _listed(kind: str, record: Network | Router, table: Mapping[str, tuple[str, bool]]) -> Iterator[Gap]:
    for name in record.unbuilt:
        if name in table:
            consequence, cuts_traffic = table[name]
            yield Gap(f"{kind} {record.id}: {name} is not supported: {consequence}", cuts_traffic)


def _idle_policies(ports: Collection[Port], networks: Mapping[str, Network]) -> Iterator[Gap]:
    holders = defaultdict(list)
    for port in ports:
        if policy := port.qos_policy_on(networks[port.network_id]):
            holders[policy].append(port.id)
    for policy, names in sorted(holders.items()):
        others = f" and {len(names) - 1} more" if len(names) > 1 else ""
        text = f"qos_policy_id {policy} has no effect; add qos to [agent] extensions"
        yield Gap(f"port {min(names)}{others}: {text}", False)
