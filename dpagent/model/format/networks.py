"""Reading networks, with their segments and subnets."""

import itertools
from collections.abc import Callable, Collection
from ipaddress import IPv4Address

from dpagent.common.text import quote
from dpagent.model import values
from dpagent.model.format import keys
from dpagent.model.format.document import Node
from dpagent.model.format.problems import Problems
from dpagent.model.format.record import Claims, Record, reference
from dpagent.model.resources import (
    HIGHEST_SEGMENTATION_ID,
    LOWEST_IPV6_MTU,
    Address,
    Ipv6Mode,
    Network,
    NetworkType,
    Pool,
    Prefix,
    Route,
    Segment,
    Subnet,
    encapsulation_bytes,
)

_ETHERNET_MTU, _TAG_BYTES = 1500, 4
# dnsmasq writes all its leases again for each new one.
MOST_POOLED_ADDRESSES = 16_384


def is_host_address(address: Address, cidr: Prefix) -> bool:
    if address not in cidr:
        return False
    if cidr.max_prefixlen - cidr.prefixlen < 2:
        return True
    return address != cidr.network_address and (cidr.version == 6 or address != cidr.broadcast_address)


def why_pooled(address: Address, network: Network) -> str | None:
    """Words that follow an address which nothing in the model may have, because a pool holds it."""
    for subnet in network.subnets:
        if pool := subnet.pool_of(address):
            return (
                f"is in {pool}, one of the dhcp_pools of subnet {quote(subnet.id)}; "
                "choose another address, or split the pool around it"
            )
    return None


def read_network(
    network_id: str, node: Node, underlay_version: int, claims: Claims, problems: Problems
) -> Network | None:
    record = Record(node, f"network {quote(network_id)}", keys.NETWORK, problems)
    segment_nodes, subnet_nodes = record.entries("segments"), record.entries("subnets")
    if record.sound and not segment_nodes:
        record.fail(record.at("segments"), "segments is missing; a network needs at least one")
    segments = [
        segment for entry in segment_nodes.items() if (segment := _read_segment(*entry, claims, problems))
    ]
    subnets = [
        subnet
        for entry in sorted(subnet_nodes.items())
        if (subnet := _read_subnet(*entry, network_id, segment_nodes, claims, problems))
    ]
    _check_subnets_agree(record, subnets, subnet_nodes)

    lowest_mtu = LOWEST_IPV6_MTU if any(subnet.cidr.version == 6 for subnet in subnets) else 68
    overhead = max((encapsulation_bytes(s.network_type, underlay_version) for s in segments), default=0)
    if is_transparent := bool(record.get("vlan_transparent", values.boolean)):
        overhead += _TAG_BYTES if overhead else 0
        for segment in (each for each in segments if each.physical_network):
            record.fail(
                record.at("vlan_transparent"),
                f"vlan_transparent needs overlays, and segment {quote(segment.id)} is {segment.network_type}",
            )
    network = Network(
        network_id,
        tuple(segments),
        tuple(subnets),
        mtu=record.get("mtu", values.number(lowest_mtu, 65535)) or _ETHERNET_MTU - overhead,
        dns_domain=record.get("dns_domain", values.dns_domain),
        project_id=record.get("project_id", values.printable),
        admin_state_up=record.switch("admin_state_up"),
        vlan_transparent=is_transparent,
    )
    whole = segments and len(segments) == len(segment_nodes) and len(subnets) == len(subnet_nodes)
    return network if whole else None


def _check_subnets_agree(record: Record, subnets: list[Subnet], nodes: dict[str, Node]) -> None:
    if any(subnet.segment for subnet in subnets):
        for subnet in subnets:
            if not subnet.segment:
                record.fail(
                    nodes[subnet.id],
                    f"subnet {quote(subnet.id)} names no segment; on a routed network every subnet needs one",
                )
    in_order = sorted(subnets, key=lambda subnet: (subnet.cidr.version, subnet.cidr))
    for pair in itertools.pairwise(in_order):
        if pair[0].cidr.version == pair[1].cidr.version and pair[0].address_scope != pair[1].address_scope:
            record.fail(
                nodes[pair[1].id],
                f"subnet {quote(pair[1].id)} has another address_scope than {quote(pair[0].id)}; "
                "a network has one for each IP version",
            )
        if pair[1].cidr.network_address in pair[0].cidr:
            first, second = sorted(pair, key=lambda subnet: nodes[subnet.id].line)
            record.fail(
                nodes[second.id],
                f"subnet {quote(second.id)} ({second.cidr}) overlaps {quote(first.id)} ({first.cidr})",
            )


def _read_segment(segment_id: str, node: Node, claims: Claims, problems: Problems) -> Segment | None:
    record = Record(node, f"segment {quote(segment_id)}", keys.SEGMENT, problems)
    claims.claim(("segment", segment_id), record, node, "the id", segment_id)
    kind = record.need("network_type", values.keyword(NetworkType))
    if kind is None:
        return None
    physnet = number = None
    if kind in (NetworkType.FLAT, NetworkType.VLAN):
        physnet = record.need("physical_network", _physnet_name)
    elif record.has("physical_network"):
        record.fail(record.at("physical_network"), f"a {kind} segment has no physical_network; remove it")
    if kind in HIGHEST_SEGMENTATION_ID:
        number = record.need("segmentation_id", values.number(1, HIGHEST_SEGMENTATION_ID[kind]))
    elif record.has("segmentation_id"):
        record.fail(record.at("segmentation_id"), f"a {kind} segment has no segmentation_id; remove it")
    if record.sound and number:
        place = record.at("segmentation_id")
        claims.claim((kind, physnet, number), record, place, f"{kind} segmentation_id", number)
    elif record.sound and physnet:
        claims.claim((kind, physnet), record, record.at("physical_network"), "flat physical_network", physnet)
    return Segment(segment_id, kind, physnet, number)


def _physnet_name(text: str) -> str:
    if not values.printable(text) or text != text.strip() or ":" in text or "," in text:
        raise ValueError("can't be written in bridge_mappings; use a name with no ':', ',' or outer spaces")
    return text


def _read_subnet(
    subnet_id: str, node: Node, network_id: str, segments: Collection[str], claims: Claims, problems: Problems
) -> Subnet | None:
    record = Record(node, f"subnet {quote(subnet_id)}", keys.SUBNET, problems)
    claims.claim(("subnet", subnet_id), record, node, "the id", subnet_id)
    cidr = record.need("cidr", values.cidr)
    segment = record.get("segment", reference("segment of this network", segments))
    if cidr is None:
        return None

    def same_family(text: str) -> Address:
        address = values.address(text)
        if address.version != cidr.version:
            raise ValueError(f"is not an IPv{cidr.version} address, as {cidr} needs")
        return address

    def inside(text: str) -> Address:
        address = values.unicast_address(text)
        if not is_host_address(address, cidr):
            raise ValueError(f"is not a host address in {cidr}")
        return address

    def gateway(text: str) -> Address:
        address = same_family(text)
        return address if address.version == 6 and address.is_link_local else inside(text)

    gateway_ip = record.get("gateway_ip", gateway)
    servers = []
    for host, entry in sorted(record.entries("dhcp_servers").items()):
        if address := record.convert(entry, "the DHCP server's address", inside):
            if address == gateway_ip:
                record.fail(entry, f"the DHCP server's address {quote(address)} is the gateway's")
            claims.claim((network_id, address), record, entry, "the address", address)
            servers.append((host, address))

    routes = []
    for route in record.records("host_routes", keys.ROUTE):
        destination, nexthop = route.need("destination", values.cidr), route.need("nexthop", same_family)
        if destination and destination.version != cidr.version:
            route.fail(route.at("destination"), f"destination {quote(destination)} is not IPv{cidr.version}")
        elif destination and nexthop:
            routes.append(Route(destination, nexthop))

    mode = record.get("ipv6_address_mode", values.keyword(Ipv6Mode))
    if mode and cidr.version == 4:
        record.fail(record.at("ipv6_address_mode"), f"ipv6_address_mode {quote(mode)} needs an IPv6 cidr")
    subnet = Subnet(
        subnet_id,
        cidr,
        gateway_ip,
        segment,
        tuple(servers),
        tuple(dict.fromkeys(address for address, _ in record.each("dns_nameservers", same_family))),
        tuple(dict.fromkeys(routes)),
        mode,
        (mode or Ipv6Mode.STATEFUL) if cidr.version == 6 else None,
        record.get("address_scope", values.identifier),
        _read_pools(record, cidr, inside, gateway_ip, servers),
    )
    return None if record.has("segment") and not segment else subnet


def _read_pools(
    record: Record,
    cidr: Prefix,
    inside: Callable[[str], Address],
    gateway_ip: Address | None,
    servers: list[tuple[str, Address]],
) -> tuple[Pool, ...]:
    if not record.items("dhcp_pools"):
        return ()
    place = record.at("dhcp_pools")
    if cidr.version == 6:
        record.fail(place, "dhcp_pools are for IPv4 only; for unlisted devices, use ipv6_address_mode slaac")
        return ()
    if not record.entries("dhcp_servers"):
        record.fail(place, "dhcp_pools needs dhcp_servers; name a host that is to lease the addresses")
    taken = {address: f"the address of the DHCP server on {quote(host)}" for host, address in servers}
    taken |= {gateway_ip: "the gateway_ip"} if gateway_ip else {}
    found: list[tuple[Pool, Record]] = []
    for entry in record.records("dhcp_pools", keys.POOL):
        start, end = entry.need("start", inside), entry.need("end", inside)
        if not (isinstance(start, IPv4Address) and isinstance(end, IPv4Address)):
            continue
        if end < start:
            entry.fail(entry.at("end"), f"end {quote(end)} is below start {quote(start)}")
            continue
        found.append((pool := Pool(start, end), entry))
        for address in filter(pool.holds, taken):
            entry.fail(entry.node, f"{pool} holds {address}, {taken[address]}; leave that out of the pool")
    found.sort(key=lambda pair: pair[0])
    for (first, _), (second, entry) in itertools.pairwise(found):
        if second.start <= first.end:
            entry.fail(entry.node, f"{second} overlaps {first}")
    if (size := sum(pool.size for pool, _ in found)) > MOST_POOLED_ADDRESSES:
        record.fail(place, f"dhcp_pools hold {size} addresses, and the limit is {MOST_POOLED_ADDRESSES}")
    return tuple(pool for pool, _ in found)
