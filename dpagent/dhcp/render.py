"""What a segment's dnsmasq is told. Pure."""

import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv4Network, ip_network

from dpagent.dhcp.clients import Clients, Terms
from dpagent.dhcp.pools import Pooling, shares_of
from dpagent.dhcp.syntax import option_line, text_of
from dpagent.host.daemon import DaemonSpec
from dpagent.host.metadata_settings import MetadataSettings
from dpagent.host.namespace import Device, NamespaceSpec
from dpagent.model import dhcp_options
from dpagent.model.dhcp_options import DomainName
from dpagent.model.resources import Address, Ipv6Mode, Prefix, Route, Subnet
from dpagent.model.share import DhcpSegment
from dpagent.privileged import probes
from dpagent.privileged.dhcp import HOSTS, LOCAL_NAMES, MTU_IS_FORCED, NAMES, OPTIONS, subnet_tag
from dpagent.privileged.links import INNER_DEVICE

_ROUTER, _DNS, _MTU, _ROUTES, _WINDOWS_ROUTES = 3, 6, 26, 121, 249
_DNS_V6, _SEARCH_V6 = 23, 24
_EVERYWHERE = IPv4Network("0.0.0.0/0")
_ON_LINK = IPv4Address(0)
_SHORTEST_DHCPV6_PREFIX = 64


@dataclass(frozen=True, slots=True)
class Rendering:
    network: NamespaceSpec
    dnsmasq: DaemonSpec
    # The MAC that each address is reserved for.
    owners: Mapping[str, str]
    # The same, as `parse_owners` reads it.
    owners_text: str
    problems: tuple[str, ...]
    metadata_versions: frozenset[int]
    serves_ipv6: bool
    pooling: Pooling
    has_tags: bool
    # Of the files.
    digest: str


def render(
    wanted: DhcpSegment,
    default_domain: str,
    metadata: MetadataSettings | None = None,
    clients: Clients | None = None,
) -> Rendering:
    """Given the `clients` of the last call, it renders only the ports that have changed."""
    network, problems = wanted.network, list[str]()
    domain = network.dns_domain or default_domain
    own = {subnet: address for address in wanted.server.fixed_ips if (subnet := network.subnet_of(address))}
    served = [subnet for subnet in own if _has_range(subnet, problems)]
    leasing = [subnet for subnet in served if subnet.ipv6_address_mode is not Ipv6Mode.STATELESS]

    ways = {subnet: _metadata_route(wanted, subnet, own[subnet], metadata) for subnet in served}
    proxied = {str(to) for subnet, way in ways.items() for to, via in way.items() if via == own[subnet]}
    options = [
        line for subnet in served for line in _subnet_options(wanted, subnet, ways[subnet], domain, problems)
    ]
    shares = tuple(share for subnet in served for share in shares_of(subnet, wanted.server.host))
    clients, cidrs_leased = clients or Clients(), tuple(subnet.cidr for subnet in leasing)
    clients.update(wanted.ports, Terms(wanted.only_segment, cidrs_leased, domain, bool(shares)))
    lines, subnet_options = clients.lines(), text_of(options, problems)

    ipv6 = [subnet for subnet in own if subnet.cidr.version == 6]
    if metadata and metadata.address_v6 and any(_proxies(wanted, subnet, metadata) for subnet in ipv6):
        proxied.add(str(ip_network(metadata.address_v6)))
    addresses = [*(f"{address}/{subnet.cidr.prefixlen}" for subnet, address in own.items()), *sorted(proxied)]
    # The first gateway of each family.
    gateways = [subnet.gateway_ip for subnet in reversed(own) if subnet.gateway_ip]
    namespace = NamespaceSpec(
        (Device(INNER_DEVICE, wanted.server.mac_address, network.mtu),),
        {INNER_DEVICE: addresses},
        {str(ip_network((via, 0), strict=False)): [(str(via), INNER_DEVICE)] for via in gateways},
    )
    files = {
        HOSTS: lines.texts.hosts,
        OPTIONS: subnet_options + lines.texts.options,
        NAMES: lines.texts.names,
        LOCAL_NAMES: lines.texts.local_names,
    }
    versions = {subnet.cidr.version for subnet in served}
    cidrs = tuple(sorted(str(subnet.cidr) for subnet in served))
    ranges = tuple((str(subnet.cidr), str(pool.start), str(pool.end)) for subnet, pool in shares)
    probe = probes.DHCP if 4 in versions else probes.DHCPV6 if versions else probes.DNS
    dnsmasq = DaemonSpec(
        files,
        (cidrs, domain, network.mtu, lines.tells_ipxe_apart, ranges),
        # While dnsmasq pings a pool's address to see whether it is free, it reads only DNS.
        probes.DNS if shares else probe,
    )
    return Rendering(
        namespace,
        dnsmasq,
        clients.owners,
        lines.texts.owners,
        (*problems, *sorted(lines.problems)),
        frozenset(ip_network(each).version for each in proxied),
        6 in versions,
        Pooling(shares, frozenset(lines.barred)),
        lines.has_tags,
        hashlib.blake2s(subnet_options.encode() + clients.digest()).hexdigest(),
    )


def _proxies(wanted: DhcpSegment, subnet: Subnet, metadata: MetadataSettings) -> bool:
    is_isolated = metadata.on_isolated_subnets and subnet.gateway_ip not in wanted.routers
    return metadata.on_all_subnets or is_isolated or metadata.is_metadata_network(wanted.network)


def _metadata_route(
    wanted: DhcpSegment, subnet: Subnet, own: Address, metadata: MetadataSettings | None
) -> dict[Prefix, Address]:
    if metadata is None or subnet.cidr.version != 4:
        return {}
    router = subnet.gateway_ip if subnet.gateway_ip in wanted.routers else None
    via = own if _proxies(wanted, subnet, metadata) else router
    return {ip_network(metadata.address): via} if via else {}


def _has_range(subnet: Subnet, problems: list[str]) -> bool:
    if subnet.cidr.version == 6 and subnet.cidr.prefixlen < _SHORTEST_DHCPV6_PREFIX:
        problems.append(
            f"subnet {subnet.id} ({subnet.cidr}) is skipped: DHCPv6 needs a /64 or a longer prefix"
        )
        return False
    return subnet.ipv6_address_mode is not Ipv6Mode.SLAAC


def _subnet_options(
    wanted: DhcpSegment, subnet: Subnet, first_routes: dict[Prefix, Address], domain: str, problems: list[str]
) -> Iterator[str]:
    tag, version = subnet_tag(subnet.cidr), subnet.cidr.version
    servers = subnet.dns_nameservers or [address for _, address in subnet.dhcp_servers]
    yield option_line(
        tag, version, _DNS if version == 4 else _DNS_V6, [ip for ip in servers if not ip.is_unspecified]
    )
    if version == 6:
        if domain:
            yield option_line(tag, 6, _SEARCH_V6, [DomainName(domain)])
        return
    # Only for a server that release 20a255e started. Later ones have the MTU on their command line.
    yield option_line(f"{tag},tag:!{MTU_IS_FORCED}", 4, _MTU, [wanted.network.mtu])
    explicit = first_routes | {route.destination: route.nexthop for route in subnet.host_routes}
    gateway = explicit.pop(_EVERYWHERE, subnet.gateway_ip)
    yield option_line(tag, 4, _ROUTER, [gateway] if gateway else [])

    others = [other for other in wanted.network.subnets if other is not subnet and other.cidr.version == 4]
    on_link = {other.cidr: _ON_LINK for other in others if other.segment == subnet.segment}
    remote = {other.cidr: subnet.gateway_ip for other in others if other.cidr not in on_link}
    # If not all fit, those that the default route covers anyway are the first to go.
    chosen = explicit | {to: via for to, via in (on_link | remote).items() if via and to not in explicit}
    routes = [Route(*route) for route in chosen.items()]
    if not routes:
        return
    # A client that gets routes ignores the router option.
    default = [Route(_EVERYWHERE, gateway)] if gateway else []
    while (
        sum(5 + (route.destination.prefixlen + 7) // 8 for route in routes + default)
        > dhcp_options.LONGEST_VALUE
    ):
        if (dropped := routes.pop()).nexthop != gateway:
            problems.append(
                f"subnet {subnet.id}: the route to {dropped.destination} does not fit DHCP's option"
            )
    # A client adds them in order, and a next hop may be on another subnet of the link.
    routes.sort(key=lambda route: route.nexthop != _ON_LINK)
    for code in (_ROUTES, _WINDOWS_ROUTES):
        yield option_line(tag, 4, code, [item for route in routes + default for item in route])
