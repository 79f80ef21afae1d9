"""From the mirror to a Model. What can't be used is skipped, or blocks its port if it bears on security."""

import contextlib
import dataclasses
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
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
    AddressGroup,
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
    Router,
    Rule,
    SecurityGroup,
    Segment,
    Service,
    Subnet,
    SubPort,
)
from dpagent.sources.neutron import distribution, records, routers, unbuilt
from dpagent.sources.neutron.ha_reports import ha_ports
from dpagent.sources.neutron.mirror import Mirror

_T = TypeVar("_T")
_R = TypeVar("_R", bound=records.Record)
_Ports = dict[str, tuple[records.Port, Port, bool]]
_Members = dict[str, tuple[records.Port, frozenset[Prefix]]]


# The last two are switchdev representors, which are interfaces like any other.
_VNIC_TYPES = None, "normal", "direct", "vdpa"
_OTHERS_DHCP = "network:dhcp_elsewhere"
# These answer from whichever host has the router at the moment.
_ROAMING_OWNERS = (HA_INTERFACE_OWNER, DISTRIBUTED_OWNER)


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


class Translation:
    def __init__(
        self, mirror: Mirror, earlier: "Translation | None" = None, extensions: Collection[str] = ()
    ) -> None:
        holders: list[Mirror | records.Network | records.SecurityGroup]
        holders = [mirror, *mirror.networks.values(), *mirror.groups.values()]
        self.warnings = [warning for each in holders for warning in each.skipped.values()]
        self._mirror = mirror
        self._networks = self._by_id("network", mirror.networks.values(), self._network)
        self._address_groups = self._by_id("address group", mirror.address_groups.values(), _address_group)
        self._groups = self._by_id("security group", mirror.groups.values(), self._group)
        on_known_networks = [port for port in mirror.ports.values() if port.network_id in self._networks]
        # All that a port's translation rests on besides its own record. Records are replaced, never edited.
        self._basis: object = (
            dict(mirror.networks),
            dict(mirror.groups),
            set(mirror.dhcp_networks),
            mirror.plugged,
            mirror.dns_domain,
            set(mirror.routers),
            {
                name: (each.is_ha, each.port_ids)
                for name, each in mirror.routers.items()
                if each.is_ha or each.distribution
            },
        )
        self._earlier: _Ports = earlier._sound_ports if earlier and earlier._basis == self._basis else {}
        self._sound_ports: _Ports = {}
        ports = self._by_id("port", on_known_networks, self._port_once)
        self._earlier = {}
        self._add_trunks(ports)
        reachable = {name for name, address in mirror.tunnel_ips.items() if address}
        peers = map(records.Record, sorted(reachable.union(mirror.routing_macs)))
        hosts = self._by_id("host", peers, self._host)
        self._members: _Members = {}
        self._add_members(earlier._members if earlier else {})
        of_ha = ha_ports(mirror)

        def router(record: records.Router) -> Router:
            members = [ports[name] for name in of_ha.get(record.id, ()) if name in ports]
            group = routers.ha_group(record.ha, mirror.host, members, self._networks) if record.ha else None
            return routers.router(record, mirror.host, group)

        own = self._by_id("router", mirror.routers.values(), router)
        outside = (distribution.outside_port(mirror.routers[name], ports) for name in own)
        ports |= {port.id: port for port in list(outside) if port}
        self.has_routers = mirror.knows_routers
        self.model = Model(hosts, self._with_dhcp_servers(), ports, self._groups, self._address_groups, own)
        self.warnings += [f"router {each.id}: {each.problem}" for each in own.values() if each.problem]
        local = [port for port in on_known_networks if port.id in ports and mirror.is_local(port)]
        served = [mirror.routers[each.id] for each in own.values() if not each.problem]
        self.gaps = list(unbuilt.gaps(local, mirror.networks, served, extensions))

    def _by_id(self, kind: str, items: Iterable[_R], convert: Callable[[_R], _T]) -> dict[str, _T]:
        usable = {}
        for item in items:
            try:
                usable[item.id] = convert(item)
            except (ValueError, LookupError) as error:
                self.warnings.append(f"{kind} {item.id} is skipped: a value {error}")
        return usable

    def _host(self, record: records.Record) -> Host:
        address, mac = self._mirror.tunnel_ips.get(record.id), self._mirror.routing_macs.get(record.id)
        return Host(record.id, values.address(address) if address else None, values.mac(mac) if mac else None)

    def _network(self, record: records.Network) -> Network:
        segments = tuple(filter(None, map(segment, record.segments)))
        if not segments:
            raise ValueError("of network_type or segmentation_id is not supported")
        return Network(
            values.identifier(record.id),
            segments,
            tuple(self._by_id("subnet", record.subnets, _subnet).values()),
            _number(record.mtu or 1500, 65535),
            project_id=record.project_id,
            wants_dhcp=bool(record.admin_state_up),
            vlan_transparent=unbuilt.carries_tags(record),
        )

    def _with_dhcp_servers(self) -> dict[str, Network]:
        servers = defaultdict(list)
        for port in self._mirror.ports.values():
            if port.is_held_dhcp_port:
                for address, subnet_id in port.fixed_ips:
                    with contextlib.suppress(ValueError):
                        servers[subnet_id].append((port.active_host, values.address(address)))
        return {
            name: dataclasses.replace(
                network,
                subnets=tuple(
                    dataclasses.replace(subnet, dhcp_servers=tuple(sorted(servers[subnet.id])))
                    for subnet in network.subnets
                ),
            )
            if name in self._mirror.dhcp_networks
            else network
            for name, network in self._networks.items()
        }

    def _group(self, record: records.SecurityGroup) -> SecurityGroup:
        # Rules only allow, so doing without one opens nothing.
        return SecurityGroup(
            values.identifier(record.id),
            frozenset(self._by_id("rule", record.rules, _rule).values()),
            record.stateful,
        )

    def _add_members(self, earlier: _Members) -> None:
        """A remote group becomes a list of addresses, so its members' networks need not be known here."""
        members: dict[str, set[Prefix]] = {
            rule.remote.id: set()
            for group in self._groups.values()
            for rule in group.rules
            if isinstance(rule.remote, RemoteSet) and rule.remote.id not in self._address_groups
        }
        ports = (port for port in self._mirror.ports.values() if not members.keys().isdisjoint(port.groups))

        def with_prefixes(record: records.Port) -> tuple[records.Port, frozenset[Prefix]]:
            known = earlier.get(record.id)
            return known if known and known[0] is record else (record, _member_prefixes(record))

        self._members = self._by_id("group member", ports, with_prefixes)
        for record, prefixes in self._members.values():
            for group in members.keys() & record.groups:
                members[group] |= prefixes
        self._address_groups |= {
            name: AddressGroup(name, frozenset(each), is_security_group=True)
            for name, each in members.items()
        }

    def _add_trunks(self, ports: dict[str, Port]) -> None:
        """A subport is where its parent is, even before Neutron has bound it there."""
        for trunk in self._mirror.trunks.values():
            if not (parent := ports.get(trunk.id)):
                continue
            subports = tuple(
                SubPort(name, tag) for name, tag in trunk.sub_ports if name in ports and 0 < tag < 4095
            )
            ports[trunk.id] = dataclasses.replace(parent, sub_ports=subports)
            for name, _ in subports:
                if (ports[name].host, ports[name].other_hosts) != (parent.host, parent.other_hosts):
                    ports[name] = dataclasses.replace(
                        ports[name], host=parent.host, other_hosts=parent.other_hosts
                    )

    def _port_once(self, record: records.Port) -> Port:
        known, warnings = self._earlier.get(record.id), len(self.warnings)
        is_subport = record.id in self._mirror.parents
        port = known[1] if known and known[0] is record and known[2] == is_subport else self._port(record)
        if len(self.warnings) == warnings:
            self._sound_ports[port.id] = record, port, is_subport
        return port

    def _port(self, record: records.Port) -> Port:
        mirror, network = self._mirror, self._networks[record.network_id]
        host, owner = record.active_host, record.device_owner
        is_local, is_service = mirror.is_local(record), owner.startswith("network:")
        binding = record.bindings.get(mirror.host) or record.bindings.get(host) or records.Binding()
        is_own_server = (
            host == mirror.host and network.id in mirror.dhcp_networks and record.is_held_dhcp_port
        )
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
        problem = problem or (self._problem(binding, groups or (), is_service) if is_local else None)
        if problem:
            self.warnings.append(f"port {record.id}: {problem}")
        names = self._by_id("the DNS name of port", [record], _dns_name)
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
            names.get(record.id),
            tuple(
                DhcpOption(name.lower(), str(value), 6 if str(version) == "6" else 4)
                for name, value, version in record.dhcp_options
            ),
            segment_id,
            owner if is_service else "",
            (ANY_HOST,) if self._may_fail_over(record) else tuple(sorted(record.hosts - {host})),
            problem,
            record.qos_policy_on(mirror.networks[network.id]),
            record.device_id,
            record.project_id or "",
            self._by_id("the DNS domain of port", [record], self._domain).get(record.id),
            name=record.name or "",
        )

    def _domain(self, record: records.Port) -> str | None:
        domain = record.current_dns_domain or self._mirror.dns_domain
        return values.dns_domain(domain) if domain else None

    def _may_fail_over(self, record: records.Port) -> bool:
        if record.device_owner in (GATEWAY_OWNER, SNAT_OWNER):
            # The port does not say whether its router is an HA one. Ours are plain until they are fetched.
            if router := self._mirror.routers.get(record.device_id):
                return router.is_ha
            return record.active_host != self._mirror.host
        return record.device_owner in _ROAMING_OWNERS

    def _problem(self, binding: records.Binding, groups: tuple[str, ...], is_service: bool) -> str | None:
        if binding.vnic_type not in _VNIC_TYPES:
            return f"vnic_type {quote(binding.vnic_type)} is not supported"
        if binding.vif_type == "binding_failed" and not is_service:
            return "Neutron failed to bind it; check that this host reaches a segment of its network"
        if missing := [group for group in groups if group not in self._groups]:
            return f"its security group {missing[0]} could not be fetched"
        if len({self._groups[group].stateful for group in groups}) > 1:
            return "its security groups mix stateful and stateless ones"
        return None


def _number(value: object, highest: int) -> int:
    return values.number(0, highest)(str(value))


def _member_prefixes(record: records.Port) -> frozenset[Prefix]:
    prefixes = (values.prefix(address) for address, _ in record.fixed_ips + record.pairs)
    return frozenset(prefix for prefix in prefixes if prefix.prefixlen)


def _dns_name(record: records.Port) -> str | None:
    return values.dns_name(record.dns_name) if record.dns_name else None


def _address_group(record: records.AddressGroup) -> AddressGroup:
    return AddressGroup(record.id, frozenset(map(values.prefix, record.addresses)))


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


def _rule(record: records.Rule) -> Rule:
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
