"""Reading routers, and deriving their ports."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterator, Mapping
from ipaddress import get_mixed_type_key
from typing import NamedTuple

from dpagent.common.text import quote
from dpagent.model import values
from dpagent.model.format import ha, keys
from dpagent.model.format.document import Node
from dpagent.model.format.networks import is_host_address, why_pooled
from dpagent.model.format.ports import place_addresses, service_port
from dpagent.model.format.problems import Problems
from dpagent.model.format.record import Claims, Record, reference
from dpagent.model.resources import (
    ANY_HOST,
    DISTRIBUTED_OWNER,
    GATEWAY_OWNER,
    OUTSIDE_OWNER,
    ROUTER_OWNER,
    SNAT_OWNER,
    Distribution,
    FloatingIp,
    Host,
    Network,
    Port,
    Route,
    Router,
    RouterInterface,
    Subnet,
)


class Known(NamedTuple):
    """What a router may name. A resource whose own faults are reported already is None."""

    networks: Mapping[str, Network | None]
    subnets: Mapping[str, tuple[Network, Subnet] | None]
    ports: Mapping[str, Port | None]
    hosts: Mapping[str, Host]


def read_router(
    router_id: str, node: Node, known: Known, claims: Claims, problems: Problems
) -> tuple[Router, list[Port]]:
    record = Record(node, f"router {quote(router_id)}", keys.ROUTER, problems)
    is_distributed = bool(record.get("distributed", values.boolean))
    has_no_place = is_distributed and not any(map(record.has, (*ha.KEYS, "external_gateway")))
    placement = ha.Placement("") if has_no_place else ha.read_placement(record, router_id, known.networks)
    host = placement.host
    inside = _read_subnets(record, known, claims)
    interfaces = list(_interface_ports(router_id, host, inside))

    gateway, enable_snat, outside, by_dhcp = None, True, list[Subnet](), False
    if record.has("external_gateway"):
        part = record.part(record.at("external_gateway"), "external_gateway", keys.GATEWAY)
        if by_dhcp := bool(part.get("dhcp", values.boolean)):
            _refuse_beside_dhcp(record, part, is_distributed)
        gateway = _read_gateway(part, f"gateway:{router_id}", host, by_dhcp, known, claims)
        enable_snat = part.switch("enable_snat")
        record.sound &= part.sound and gateway is not None
        if gateway and (network := known.networks[gateway.network]):
            outside = [subnet for subnet in network.subnets if subnet.segment in (None, gateway.segment)]
    connected = [*(subnet for _, subnet in inside), *outside]
    for first, second in _overlapping(connected):
        record.fail(
            record.at("interfaces"), f"subnets {quote(first.id)} and {quote(second.id)} overlap; keep one"
        )

    # Where a subnet is in doubt, so is every address that would be checked against it.
    is_complete = record.sound
    floating_ips = _read_floating_ips(record, gateway, inside, outside, known, claims) if is_complete else ()
    own, everywhere, distribution = [port for port, _ in interfaces], list[Port](), None
    if is_distributed:
        distribution, everywhere, own = _distribute(router_id, own, gateway)
    ports = everywhere + placement.with_ha_ports([*own, *([gateway] if gateway else [])])
    if is_distributed:
        ports = [dataclasses.replace(port, device_id=router_id) for port in ports]
    if placement.ha:
        ha.check_reach(record, placement.ha, ports, connected, known.networks, known.hosts)
    router = Router(
        router_id,
        host,
        record.get("project_id", values.printable),
        tuple(RouterInterface(port.id, subnet_ids) for port, subnet_ids in interfaces),
        gateway.id if gateway else None,
        enable_snat,
        tuple(sorted(floating_ips, key=floating_ip_order)),
        tuple(sorted(set(_read_routes(record, connected if is_complete else None)), key=route_order)),
        ha=placement.ha,
        scopes=tuple(sorted(set(_scopes(ports, known)))),
        distribution=distribution,
        gateway_dhcp=by_dhcp,
    )
    return router, ports


def floating_ip_order(floating_ip: FloatingIp) -> int:
    return int(floating_ip.address)


def route_order(route: Route) -> tuple[int, ...]:
    destination = route.destination
    return destination.version, int(destination.network_address), destination.prefixlen, int(route.nexthop)


def _overlapping(subnets: list[Subnet]) -> Iterator[tuple[Subnet, Subnet]]:
    """Each pair keeps its order. Of two prefixes that overlap, one holds the other."""
    around: list[int] = []
    for at in sorted(range(len(subnets)), key=lambda at: get_mixed_type_key(subnets[at].cidr)):
        around = [each for each in around if subnets[at].cidr.network_address in subnets[each].cidr]
        yield from ((subnets[min(each, at)], subnets[max(each, at)]) for each in around)
        around.append(at)


def _distribute(
    router_id: str, interfaces: list[Port], gateway: Port | None
) -> tuple[Distribution, list[Port], list[Port]]:
    """Returns the ports that every host has a copy of, and then the SNAT part's, which need no address."""

    def like(port: Port, port_id: str, owner: str) -> Port:
        return service_port(port_id, port.network, port.host, (), port.segment, owner)

    twins = {port.id: like(port, f"snat:{port.id}", SNAT_OWNER) for port in interfaces if gateway}
    outside = gateway and like(gateway, f"outside:{router_id}", OUTSIDE_OWNER)
    copied = [dataclasses.replace(port, device_owner=DISTRIBUTED_OWNER) for port in interfaces]
    return (
        Distribution(tuple((name, twin.id) for name, twin in twins.items()), outside.id if outside else None),
        [
            dataclasses.replace(port, host="", other_hosts=(ANY_HOST,))
            for port in filter(None, [*copied, outside])
        ],
        list(twins.values()),
    )


def _scopes(ports: list[Port], known: Known) -> Iterator[tuple[str, int, str]]:
    for port in ports:
        for subnet in network.subnets if (network := known.networks[port.network]) else ():
            if subnet.address_scope:
                yield port.id, subnet.cidr.version, subnet.address_scope


def _read_subnets(record: Record, known: Known, claims: Claims) -> list[tuple[Network, Subnet]]:
    found = []
    for subnet_id, node in sorted(
        dict(record.each("interfaces", reference("subnet", known.subnets))).items()
    ):
        if not (pair := known.subnets[subnet_id]):
            record.sound = False
        elif pair[1].gateway_ip is None:
            record.fail(
                node, f"subnet {quote(subnet_id)} has no gateway_ip for the router to take; give it one"
            )
        else:
            # Several subnets of a network may share a link-local gateway.
            scope = subnet_id if pair[1].gateway_ip.is_link_local else pair[0].id
            claims.claim((scope, pair[1].gateway_ip), record, node, "the address", pair[1].gateway_ip)
            found.append(pair)
    return found


def _interface_ports(
    router_id: str, host: str, subnets: list[tuple[Network, Subnet]]
) -> Iterator[tuple[Port, tuple[str, ...]]]:
    by_link: defaultdict[tuple[str, str | None], list[Subnet]] = defaultdict(list)
    for network, subnet in subnets:
        by_link[network.id, subnet.segment].append(subnet)
    for (network_id, segment), own in by_link.items():
        port_id = ":".join(filter(None, ("router", router_id, network_id, segment)))
        addresses = dict.fromkeys(subnet.gateway_ip for subnet in own if subnet.gateway_ip)
        yield (
            service_port(port_id, network_id, host, addresses, segment, ROUTER_OWNER),
            tuple(each.id for each in own),
        )


def _refuse_beside_dhcp(router: Record, gateway: Record, is_distributed: bool) -> None:
    unbuilt = {
        "hosts": (router.has("hosts"), "run the router on one host"),
        "distributed": (is_distributed, "run the router on one host"),
        "floating_ips": (router.entries("floating_ips"), "use port_forwarding"),
    }
    for key, (is_given, remedy) in unbuilt.items():
        if is_given:
            gateway.fail(
                router.at(key), f"dhcp is not supported with {key}; {remedy}, or give the gateway fixed_ips"
            )


def _read_gateway(
    record: Record, port_id: str, host: str, by_dhcp: bool, known: Known, claims: Claims
) -> Port | None:
    network_id = record.need("network", reference("network", known.networks))
    addresses = dict(record.each("fixed_ips", values.unicast_address))
    if record.sound and not (addresses or by_dhcp):
        record.fail(
            record.at("fixed_ips"),
            "fixed_ips is missing; give the router an address on that network, or write dhcp: true",
        )
    if (mac := record.get("mac_address", values.mac)) and not by_dhcp:
        record.fail(record.at("mac_address"), "mac_address is only for a gateway with dhcp: true; remove it")
    if not (network := known.networks[network_id] if network_id else None) or not (addresses or by_dhcp):
        return None
    for address, node in addresses.items():
        if by_dhcp and address.version == 4:
            record.fail(node, f"fixed_ips {quote(address)} is IPv4, which dhcp provides; keep one")
        elif (subnet := network.subnet_of(address)) and address == subnet.gateway_ip:
            record.fail(
                node,
                f"fixed_ips {quote(address)} is the gateway of subnet {quote(subnet.id)}; choose another",
            )
    if by_dhcp and network.is_routed and len(network.segments) > 1:
        record.fail(record.at("dhcp"), f"dhcp is not supported on {quote(network.id)}, a routed network")
        return None
    segment = place_addresses(record, network, addresses, claims)
    port = service_port(port_id, network.id, host, addresses, segment, GATEWAY_OWNER)
    if not mac:
        return port
    claims.claim((network.id, mac), record, record.at("mac_address"), "mac_address", mac)
    return dataclasses.replace(port, mac_address=mac)


def _read_floating_ips(
    record: Record,
    gateway: Port | None,
    inside: list[tuple[Network, Subnet]],
    outside: list[Subnet],
    known: Known,
    claims: Claims,
) -> Iterator[FloatingIp]:
    external = known.networks[gateway.network] if gateway else None
    for text, node in record.entries("floating_ips").items():
        address = record.convert(Node(text, node.file, node.line), "floating IP", values.unicast_address)
        port_id = record.convert(node, f"floating IP {text}: port", reference("port", known.ports))
        if not address or not (port := known.ports[port_id] if port_id else None):
            continue
        reached = [subnet.cidr for network, subnet in inside if network.id == port.network]
        fixed = next(
            (ip for ip in port.fixed_ips if ip.version == 4 and any(ip in cidr for cidr in reached)), None
        )
        if gateway is None:
            record.fail(node, f"floating IP {quote(address)} needs an external_gateway")
        elif not any(is_host_address(address, each.cidr) and address != each.gateway_ip for each in outside):
            record.fail(
                node,
                f"floating IP {quote(address)} is not a free address of network {quote(gateway.network)}",
            )
        elif pooled := external and why_pooled(address, external):
            record.fail(node, f"floating IP {quote(address)} {pooled}")
        elif fixed is None:
            record.fail(
                node, f"port {quote(port.id)} has no IPv4 address on a subnet in the router's interfaces"
            )
        else:
            claims.claim((gateway.network, address), record, node, "the address", address)
            claims.claim((gateway.id, port.id), record, node, "port", port.id)
            yield FloatingIp(str(address), address, port.id, fixed)


def _read_routes(record: Record, connected: list[Subnet] | None) -> Iterator[Route]:
    for route in record.records("routes", keys.ROUTE):
        destination = route.need("destination", values.cidr)
        nexthop = route.need("nexthop", values.unicast_address)
        if not destination or not nexthop or connected is None:
            continue
        if destination.version != nexthop.version:
            route.fail(route.at("nexthop"), f"nexthop {quote(nexthop)} is not IPv{destination.version}")
        elif not any(is_host_address(nexthop, subnet.cidr) for subnet in connected):
            route.fail(route.at("nexthop"), f"nexthop {quote(nexthop)} is on none of the router's subnets")
        elif any(destination == subnet.cidr for subnet in connected):
            route.fail(
                route.at("destination"), f"destination {quote(destination)} is connected; remove the route"
            )
        else:
            yield Route(destination, nexthop)
