"""From one of Neutron's records to one resource of the model. A value that can't be used raises UNUSABLE."""

import contextlib
import dataclasses
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import TypeVar

from dpagent.common.text import quote
from dpagent.model import protocols, values
from dpagent.model.resources import (
    ANY_HOST,
    DHCP_OWNER,
    DISTRIBUTED_OWNER,
    GATEWAY_OWNER,
    HA_INTERFACE_OWNER,
    HIGHEST_SEGMENTATION_ID,
    SNAT_OWNER,
    AddressPair,
    DhcpOption,
    Direction,
    Host,
    Ipv6Mode,
    Model,
    Network,
    NetworkType,
    Port,
    Prefix,
    RemoteSet,
    Route,
    Rule,
    Segment,
    Service,
    Subnet,
)
from dpagent.sources.neutron import records, unbuilt
from dpagent.sources.neutron.mirror import Mirror

_T = TypeVar("_T")
_R = TypeVar("_R")

UNUSABLE = ValueError, LookupError
# The last two are switchdev representors, which are interfaces like any other.
_VNIC_TYPES = None, "normal", "direct", "vdpa"
_OTHERS_DHCP = "network:dhcp_elsewhere"
# These answer from whichever host has the router at the moment.
_ROAMING_OWNERS = (HA_INTERFACE_OWNER, DISTRIBUTED_OWNER)


def attempt(label: str, item: _R | None, convert: Callable[[_R], _T], warnings: list[str]) -> _T | None:
    """None if there is no item, or with a warning if it is unusable."""
    try:
        return convert(item) if item else None
    except UNUSABLE as error:
        warnings.append(f"{label} is skipped: a value {error}")
        return None


def segment(record: records.Segment) -> Segment | None:
    try:
        kind = NetworkType(record.network_type)
        physnet, highest = record.physical_network, HIGHEST_SEGMENTATION_ID.get(kind)
        return Segment(
            values.identifier(record.id),
            kind,
            values.printable(physnet) if physnet else None,
            _number(record.segmentation_id, highest) if highest else None,
        )
    except ValueError:
        return None


def host(name: str, mirror: Mirror) -> Host | None:
    address, mac = mirror.tunnel_ips.get(name), mirror.routing_macs.get(name)
    if not (address or mac):
        return None
    return Host(name, values.address(address) if address else None, values.mac(mac) if mac else None)


def network(record: records.Network, dhcp_ports: Iterable[records.Port], warnings: list[str]) -> Network:
    segments = tuple(filter(None, map(segment, record.segments)))
    if not segments:
        raise ValueError("of network_type or segmentation_id is not supported")
    servers = defaultdict(list)
    for held in dhcp_ports:
        for address, subnet_id in held.fixed_ips:
            with contextlib.suppress(ValueError):
                servers[subnet_id].append((held.active_host, values.address(address)))
    subnets = filter(None, (attempt(f"subnet {each.id}", each, _subnet, warnings) for each in record.subnets))
    return Network(
        values.identifier(record.id),
        segments,
        tuple(dataclasses.replace(each, dhcp_servers=tuple(sorted(servers[each.id]))) for each in subnets),
        _number(record.mtu or 1500, 65535),
        project_id=record.project_id,
        wants_dhcp=bool(record.admin_state_up),
        vlan_transparent=unbuilt.carries_tags(record),
    )


def port(record: records.Port, mirror: Mirror, model: Model, warnings: list[str]) -> Port:
    """`model` has its network and, if it is a local one, whichever of its groups are usable."""
    network = model.networks[record.network_id]
    host, owner = record.active_host, record.device_owner
    is_local, is_service = mirror.is_local(record), record.is_of_a_service
    binding = record.bindings.get(mirror.host) or record.bindings.get(host) or records.Binding()
    is_own_server = host == mirror.host and network.id in mirror.dhcp_networks and record.is_held_dhcp_port
    if owner == DHCP_OWNER and not is_own_server:
        owner = _OTHERS_DHCP
    subnets = {subnet.id: subnet for subnet in mirror.networks[network.id].subnets}
    addresses = [(ip, subnets[subnet]) for ip, subnet in record.fixed_ips if subnet in subnets]
    if owner == DHCP_OWNER:
        addresses = [(ip, subnet) for ip, subnet in addresses if subnet.enable_dhcp]
    segment_id = binding.segment or next((subnet.segment_id for _, subnet in addresses), None)
    if all(each.id != segment_id for each in network.segments):
        segment_id = None

    is_secured = record.is_secured and not is_service
    groups = record.groups if is_local and is_secured else None
    problem = unbuilt.network_problem(mirror.networks[network.id]) if is_local else None
    problem = problem or (_problem(binding, groups or (), model, is_service) if is_local else None)
    if problem:
        warnings.append(f"port {record.id}: {problem}")
    domain = record.current_dns_domain or mirror.dns_domain
    return Port(
        values.identifier(record.id),
        network.id,
        host,
        values.mac(record.mac_address),
        tuple(values.address(ip) for ip, _ in addresses),
        is_secured,
        None if problem else groups,
        tuple(
            AddressPair(values.prefix(ip), values.mac(mac))
            for ip, mac in record.pairs
            if unbuilt.is_unicast(mac)
        ),
        record.admin_state_up,
        attempt(f"the DNS name of port {record.id}", record.dns_name, values.dns_name, warnings),
        tuple(
            DhcpOption(name.lower(), str(value), 6 if str(version) == "6" else 4)
            for name, value, version in record.dhcp_options
        ),
        segment_id,
        owner if is_service else "",
        (ANY_HOST,) if _may_fail_over(record, mirror) else tuple(sorted(record.hosts - {host})),
        problem,
        record.qos_policy_on(mirror.networks[network.id]),
        record.device_id,
        record.project_id or "",
        attempt(f"the DNS domain of port {record.id}", domain, values.dns_domain, warnings),
        name=record.name or "",
    )


def _may_fail_over(record: records.Port, mirror: Mirror) -> bool:
    if record.device_owner in (GATEWAY_OWNER, SNAT_OWNER):
        # The port does not say whether its router is an HA one. Ours are plain until they are fetched.
        if router := mirror.routers.get(record.device_id):
            return router.is_ha
        return record.active_host != mirror.host
    return record.device_owner in _ROAMING_OWNERS


def _problem(binding: records.Binding, groups: tuple[str, ...], model: Model, is_service: bool) -> str | None:
    if binding.vnic_type not in _VNIC_TYPES:
        return f"vnic_type {quote(binding.vnic_type)} is not supported"
    if binding.vif_type == "binding_failed" and not is_service:
        return "Neutron failed to bind it; check that this host reaches a segment of its network"
    if missing := [group for group in groups if group not in model.security_groups]:
        return f"its security group {missing[0]} could not be fetched"
    if len({model.security_groups[group].stateful for group in groups}) > 1:
        return "its security groups mix stateful and stateless ones"
    return None


def _number(value: object, highest: int) -> int:
    return values.number(0, highest)(str(value))


def member_prefixes(record: records.Port) -> frozenset[Prefix]:
    prefixes = (values.prefix(address) for address, _ in record.fixed_ips + record.pairs)
    return frozenset(prefix for prefix in prefixes if prefix.prefixlen)


def _subnet(record: records.Subnet) -> Subnet:
    cidr = values.prefix(record.cidr)
    routes = (Route(values.prefix(to), values.address(via)) for to, via in record.host_routes)
    return Subnet(
        record.id,
        cidr,
        values.address(record.gateway_ip) if record.gateway_ip else None,
        record.segment_id,
        (),
        tuple(
            server for server in map(values.address, record.dns_nameservers) if server.version == cidr.version
        ),
        tuple(
            route for route in routes if route.destination.version == route.nexthop.version == cidr.version
        ),
        Ipv6Mode(record.ipv6_address_mode) if record.ipv6_address_mode else None,
        Ipv6Mode(record.ipv6_ra_mode) if record.ipv6_ra_mode else None,
        enable_dhcp=bool(record.enable_dhcp),
    )


def rule(record: records.Rule) -> Rule:
    version = {"IPv4": 4, "IPv6": 6}[record.ethertype]
    protocol = protocols.parse(str(record.protocol or "any"))
    if protocol == protocols.ICMP:
        protocol = protocols.ICMP_OF_VERSION[version]
    highest = 65535 if protocol in protocols.WITH_PORTS else 255
    low, high = (
        None if end is None else _number(end, highest)
        for end in (record.port_range_min, record.port_range_max)
    )
    if low is None and high is not None:
        raise ValueError("of port_range_max has no port_range_min")
    if protocol in protocols.WITH_PORTS and low is not None:
        low, high = (None, None) if (low, high) == (1, 65535) else (low, high or low)
    elif low is not None and protocol != protocols.ICMP_OF_VERSION[version]:
        raise ValueError(f"of port_range_min is not supported with protocol {record.protocol}")

    remote: Prefix | RemoteSet | None = None
    if remote_id := record.remote_group_id or record.remote_address_group_id:
        remote = RemoteSet(True, values.identifier(remote_id))
    elif record.remote_ip_prefix:
        prefix = values.prefix(record.remote_ip_prefix)
        if prefix.version != version:
            raise ValueError("of remote_ip_prefix is of the other family")
        remote = prefix if prefix.prefixlen else None
    return Rule(
        Direction(record.direction), version, Service(protocol, low, high) if protocol else None, remote
    )
