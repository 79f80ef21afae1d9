"""From the mirror to a Model. What can't be used is skipped, or blocks its port if it bears on security."""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import TypeVar

from dpagent.common.text import quote
from dpagent.model import protocols, values
from dpagent.model.resources import (
    ANY_HOST,
    DHCP_OWNER,
    HIGHEST_SEGMENTATION_ID,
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
    Rule,
    SecurityGroup,
    Segment,
    Service,
    Subnet,
)
from dpagent.sources.neutron import records, routers, unbuilt
from dpagent.sources.neutron.mirror import Mirror
from dpagent.sources.neutron.records import Record

_T = TypeVar("_T")
_Ports = dict[str, tuple[Record, Port]]


_OTHERS_DHCP = "network:dhcp_elsewhere"
# These answer from whichever host has the router at the moment.
_ROAMING_OWNERS = ("network:ha_router_replicated_interface", "network:router_interface_distributed")


def segment(record: Record) -> Segment | None:
    try:
        kind = NetworkType(record["network_type"])
        physnet, highest = record["physical_network"], HIGHEST_SEGMENTATION_ID.get(kind)
        return Segment(
            values.identifier(record["id"]),
            kind,
            values.printable(physnet) if physnet else None,
            _number(record["segmentation_id"], highest) if highest else None,
        )
    except ValueError:
        return None


class Translation:
    def __init__(
        self, mirror: Mirror, earlier: "Translation | None" = None, extensions: Collection[str] = ()
    ) -> None:
        self.warnings: list[str] = []
        self._mirror = mirror
        self._networks = {
            each.id: each for each in self._usable("network", mirror.networks.values(), self._network)
        }
        self._address_groups = {
            each.id: each
            for each in self._usable("address group", mirror.address_groups.values(), _address_group)
        }
        self._groups = {
            each.id: each for each in self._usable("security group", mirror.groups.values(), self._group)
        }
        on_known_networks = [port for port in mirror.ports.values() if port["network_id"] in self._networks]
        # All that a port's translation rests on besides its own record. Records are replaced, never edited.
        self._basis: object = (
            dict(mirror.networks),
            dict(mirror.groups),
            set(mirror.dhcp_networks),
            mirror.plugged,
        )
        self._earlier: _Ports = earlier._sound_ports if earlier and earlier._basis == self._basis else {}
        self._sound_ports: _Ports = {}
        ports = {each.id: each for each in self._usable("port", on_known_networks, self._port_once)}
        self._earlier = {}
        peers = [{"id": name, "tunnel_ip": address} for name, address in mirror.tunnel_ips.items() if address]
        hosts = {each.id: each for each in self._usable("host", peers, _host)}
        self._add_members()
        own = self._usable(
            "router", mirror.routers.values(), lambda record: routers.router(record, mirror.host)
        )
        self.has_routers = mirror.knows_routers
        self.model = Model(
            hosts,
            self._with_dhcp_servers(),
            ports,
            self._groups,
            self._address_groups,
            {each.id: each for each in own},
        )
        self.warnings += [
            f"router {each.id}: {each.problem}" for each in self.model.routers.values() if each.problem
        ]
        local = [port for port in on_known_networks if port["id"] in ports and mirror.is_local(port)]
        served = [mirror.routers[each.id] for each in self.model.routers.values() if not each.problem]
        self.gaps = list(unbuilt.gaps(local, mirror.networks, served, extensions))

    def _usable(self, kind: str, items: Iterable[Record], convert: Callable[[Record], _T]) -> Iterator[_T]:
        for item in items:
            try:
                yield convert(item)
            except records.MALFORMED as error:
                self.warnings.append(f"{kind} {item['id']} is skipped: a value {error}")

    def _network(self, record: Record) -> Network:
        segments = tuple(filter(None, map(segment, record["segments"])))
        if not segments:
            raise ValueError("of network_type or segmentation_id is not supported")
        domain = self._usable("the DNS domain of network", [record] if record["dns_domain"] else [], _domain)
        return Network(
            values.identifier(record["id"]),
            segments,
            tuple(self._usable("subnet", record["subnets"], _subnet)),
            _number(record["mtu"] or 1500, 65535),
            next(domain, None),
            record["project_id"],
            wants_dhcp=record["admin_state_up"],
        )

    def _with_dhcp_servers(self) -> dict[str, Network]:
        servers = defaultdict(list)
        for port in self._mirror.ports.values():
            if records.is_held_dhcp_port(port):
                for address, subnet_id in port["fixed_ips"]:
                    servers[subnet_id].append((records.active_host(port), values.address(address)))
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

    def _group(self, record: Record) -> SecurityGroup:
        # Rules only allow, so doing without one opens nothing.
        return SecurityGroup(
            values.identifier(record["id"]),
            frozenset(self._usable("rule", record["rules"], _rule)),
            record["stateful"],
        )

    def _add_members(self) -> None:
        """A remote group becomes a list of addresses, so its members' networks need not be known here."""
        members: dict[str, set[Prefix]] = {
            rule.remote.id: set()
            for group in self._groups.values()
            for rule in group.rules
            if isinstance(rule.remote, RemoteSet) and rule.remote.id not in self._address_groups
        }
        for port in self._mirror.ports.values():
            for group in port["groups"]:
                if group in members:
                    prefixes = (values.prefix(address) for address, _ in port["fixed_ips"] + port["pairs"])
                    members[group].update(prefix for prefix in prefixes if prefix.prefixlen)
        self._address_groups |= {name: AddressGroup(name, frozenset(each)) for name, each in members.items()}

    def _port_once(self, record: Record) -> Port:
        known, warnings = self._earlier.get(record["id"]), len(self.warnings)
        port = known[1] if known and known[0] is record else self._port(record)
        if len(self.warnings) == warnings:
            self._sound_ports[port.id] = record, port
        return port

    def _port(self, record: Record) -> Port:
        mirror, network = self._mirror, self._networks[record["network_id"]]
        host, owner = records.active_host(record), record["device_owner"] or ""
        is_local, is_service = mirror.is_local(record), owner.startswith("network:")
        binding = record["bindings"].get(mirror.host) or record["bindings"].get(host) or {}
        is_own_server = (
            host == mirror.host and network.id in mirror.dhcp_networks and records.is_held_dhcp_port(record)
        )
        if owner == DHCP_OWNER and not is_own_server:
            owner = _OTHERS_DHCP
        subnets = {subnet["id"]: subnet for subnet in mirror.networks[network.id]["subnets"]}
        addresses = [(ip, subnets[subnet]) for ip, subnet in record["fixed_ips"] if subnet in subnets]
        if owner == DHCP_OWNER:
            addresses = [(ip, subnet) for ip, subnet in addresses if subnet["enable_dhcp"]]
        segment_id = binding.get("segment") or next((subnet["segment_id"] for _, subnet in addresses), None)
        if all(each.id != segment_id for each in network.segments):
            segment_id = None

        is_secured = record["is_secured"] and not is_service
        groups = tuple(record["groups"]) if is_local and is_secured else None
        problem = unbuilt.network_problem(mirror.networks[network.id]) if is_local else None
        problem = problem or (self._problem(binding, groups or (), is_service) if is_local else None)
        if problem:
            self.warnings.append(f"port {record['id']}: {problem}")
        names = self._usable("the DNS name of port", [record] if record["dns_name"] else [], _dns_name)
        return Port(
            values.identifier(record["id"]),
            network.id,
            host,
            values.mac(record["mac_address"]),
            tuple(values.address(ip) for ip, _ in addresses),
            is_secured,
            None if problem else groups,
            tuple(
                AddressPair(values.prefix(ip), values.mac(mac))
                for ip, mac in record["pairs"]
                if records.is_unicast(mac)
            ),
            record["admin_state_up"],
            next(names, None),
            tuple(
                DhcpOption(name.lower(), str(value), 6 if str(version) == "6" else 4)
                for name, value, version in record["dhcp_options"]
            ),
            segment_id,
            owner if is_service else "",
            (ANY_HOST,) if owner in _ROAMING_OWNERS else tuple(sorted(records.hosts_of(record) - {host})),
            problem,
            records.qos_policy_id(record, mirror.networks[network.id]),
            record["device_id"] or "",
            record.get("project_id") or "",
        )

    def _problem(self, binding: Record, groups: tuple[str, ...], is_service: bool) -> str | None:
        if binding.get("is_trunk"):
            return "trunk ports are not supported; remove the trunk, or use a host with Neutron's agent"
        if binding.get("vnic_type") not in (None, "normal"):
            return f"vnic_type {quote(binding['vnic_type'])} (hardware offload) is not supported"
        if binding.get("vif_type") == "binding_failed" and not is_service:
            return "Neutron failed to bind it; check that this host reaches a segment of its network"
        if missing := [group for group in groups if group not in self._groups]:
            return f"its security group {missing[0]} could not be fetched"
        if len({self._groups[group].stateful for group in groups}) > 1:
            return "its security groups mix stateful and stateless ones"
        return None


def _number(value: object, highest: int) -> int:
    return values.number(0, highest)(str(value))


def _host(record: Record) -> Host:
    return Host(record["id"], values.address(record["tunnel_ip"]))


def _domain(record: Record) -> str:
    return values.dns_domain(record["dns_domain"])


def _dns_name(record: Record) -> str:
    return values.dns_name(record["dns_name"])


def _address_group(record: Record) -> AddressGroup:
    return AddressGroup(record["id"], frozenset(map(values.prefix, record["addresses"])))


def _subnet(record: Record) -> Subnet:
    cidr = values.prefix(record["cidr"])
    routes = (Route(values.prefix(to), values.address(via)) for to, via in record["host_routes"])
    return Subnet(
        record["id"],
        cidr,
        values.address(record["gateway_ip"]) if record["gateway_ip"] else None,
        record["segment_id"],
        (),
        tuple(
            server
            for server in map(values.address, record["dns_nameservers"])
            if server.version == cidr.version
        ),
        tuple(
            route for route in routes if route.destination.version == route.nexthop.version == cidr.version
        ),
        Ipv6Mode(record["ipv6_address_mode"]) if record["ipv6_address_mode"] else None,
        Ipv6Mode(record["ipv6_ra_mode"]) if record.get("ipv6_ra_mode") else None,
    )


def _rule(record: Record) -> Rule:
    version = {"IPv4": 4, "IPv6": 6}[record["ethertype"]]
    protocol = protocols.parse(str(record["protocol"] or "any"))
    if protocol == protocols.ICMP:
        protocol = protocols.ICMP_OF_VERSION[version]
    highest = 65535 if protocol in protocols.WITH_PORTS else 255
    low, high = (
        None if record[end] is None else _number(record[end], highest)
        for end in ("port_range_min", "port_range_max")
    )
    if low is None and high is not None:
        raise ValueError("of port_range_max has no port_range_min")
    if protocol in protocols.WITH_PORTS and low is not None:
        low, high = (None, None) if (low, high) == (1, 65535) else (low, high or low)
    elif low is not None and protocol != protocols.ICMP_OF_VERSION[version]:
        raise ValueError(f"of port_range_min is not supported with protocol {record['protocol']}")

    remote: Prefix | RemoteSet | None = None
    if remote_id := record["remote_group_id"] or record["remote_address_group_id"]:
        remote = RemoteSet(True, values.identifier(remote_id))
    elif record["remote_ip_prefix"]:
        prefix = values.prefix(record["remote_ip_prefix"])
        if prefix.version != version:
            raise ValueError("of remote_ip_prefix is of the other family")
        remote = prefix if prefix.prefixlen else None
    return Rule(
        Direction(record["direction"]), version, Service(protocol, low, high) if protocol else None, remote
    )
