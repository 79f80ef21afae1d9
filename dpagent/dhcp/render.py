"""What a segment's dnsmasq is told. Pure."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv4Network, IPv6Address, ip_network
from typing import NamedTuple

from dpagent.common.memo import Memo
from dpagent.dhcp.pools import Pooling, shares_of
from dpagent.host.daemon import DaemonSpec
from dpagent.host.metadata_settings import MetadataSettings
from dpagent.host.namespace import Device, NamespaceSpec
from dpagent.model import dhcp_options
from dpagent.model.dhcp_options import DomainName, Item
from dpagent.model.resources import Address, Ipv6Mode, Port, Prefix, Route, Subnet
from dpagent.model.share import DhcpSegment
from dpagent.privileged import probes
from dpagent.privileged.dhcp import HOSTS, LOCAL_NAMES, MTU_IS_FORCED, NAMES, OPTIONS, subnet_tag
from dpagent.privileged.links import INNER_DEVICE

_ROUTER, _DNS, _MTU, _ROUTES, _WINDOWS_ROUTES = 3, 6, 26, 121, 249
_DNS_V6, _SEARCH_V6 = 23, 24
_EVERYWHERE = IPv4Network("0.0.0.0/0")
_ON_LINK = IPv4Address(0)
_SHORTEST_DHCPV6_PREFIX = 64
# dnsmasq reads lines of about 1,000 characters, and would take the rest of one for a line of its own.
_LONGEST_LINE = 1000
_MOST_IPV6_ADDRESSES = 12


@dataclass(frozen=True, slots=True)
class Rendering:
    network: NamespaceSpec
    dnsmasq: DaemonSpec
    # The MAC that each address is reserved for.
    owners: dict[str, str]
    problems: tuple[str, ...]
    metadata_versions: frozenset[int]
    serves_ipv6: bool
    pooling: Pooling

    @property
    def has_tags(self) -> bool:
        return ",set:" in self.dnsmasq.files[HOSTS]

    @property
    def digest(self) -> str:
        return hashlib.blake2s(repr(self.dnsmasq.files).encode()).hexdigest()


class _PortLines(NamedTuple):
    """All that one port adds."""

    # So that no other takes its `id` while these are remembered.
    port: Port
    leased: tuple[str, ...]
    hosts: tuple[str, ...]
    options: tuple[str, ...]
    names: tuple[str, ...]
    local_names: tuple[str, ...]
    problems: tuple[str, ...]
    is_barred_from_pools: bool


PortMemo = Memo[_PortLines]


def _port_lines(port: Port, leasing: Sequence[Subnet], domain: str, has_pools: bool) -> _PortLines:
    leased, problems = _leased_addresses(port, leasing), list[str]()
    tag = "port-" + port.mac_address.replace(":", "")
    extras = tuple(_fitting(_extra_options(port, tag, problems), problems))
    hosts = list(_host_lines(port, tag if extras else None, leased, domain))
    has_ipv4 = any(address.version == 4 for address in leased)
    is_barred = has_pools and (has_ipv4 or port.port_security_enabled)
    if is_barred and not has_ipv4:
        # Port security would not let it use an address from a pool.
        hosts.append(f"{port.mac_address},tag:!dhcpv6,ignore")
    names = [(address, _full_name(port, address, domain)) for address in port.fixed_ips]
    lines = (" ".join(dict.fromkeys((str(ip), name, name.partition(".")[0]))) for ip, name in names)
    return _PortLines(
        port,
        tuple(map(str, leased)),
        tuple(_fitting(hosts, problems)),
        extras,
        tuple(_fitting(lines, problems)),
        tuple(_fitting(_local_names(name for _, name in names), problems)),
        tuple(problems),
        is_barred,
    )


def render(
    wanted: DhcpSegment,
    default_domain: str,
    metadata: MetadataSettings | None = None,
    memo: PortMemo | None = None,
) -> Rendering:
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
    memo = memo or PortMemo()
    memo.begin(context := (leasing, domain, bool(shares)))
    clients, named = (
        [memo.get(id(port), _port_lines, port, *context) for port in ports]
        for ports in (wanted.clients, wanted.named)
    )
    problems += [problem for each in clients for problem in each.problems]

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
        HOSTS: [line for each in clients for line in each.hosts],
        OPTIONS: [*_fitting(options, problems), *(line for each in clients for line in each.options)],
        NAMES: [line for each in named for line in each.names],
        LOCAL_NAMES: list(dict.fromkeys(line for each in named for line in each.local_names)),
    }
    versions = {subnet.cidr.version for subnet in served}
    tells_ipxe_apart = any(
        "ipxe" in each.opt_name for port in wanted.clients for each in port.extra_dhcp_opts
    )
    cidrs = tuple(sorted(str(subnet.cidr) for subnet in served))
    ranges = tuple((str(subnet.cidr), str(pool.start), str(pool.end)) for subnet, pool in shares)
    probe = probes.DHCP if 4 in versions else probes.DHCPV6 if versions else probes.DNS
    dnsmasq = DaemonSpec(
        {name: "\n".join([*lines, ""]) for name, lines in files.items()},
        (cidrs, domain, network.mtu, tells_ipxe_apart, ranges),
        # While dnsmasq pings a pool's address to see whether it is free, it reads only DNS.
        probes.DNS if shares else probe,
    )
    return Rendering(
        namespace,
        dnsmasq,
        {address: each.port.mac_address for each in clients for address in each.leased},
        tuple(problems),
        frozenset(ip_network(each).version for each in proxied),
        6 in versions,
        Pooling(shares, frozenset(each.port.mac_address for each in clients if each.is_barred_from_pools)),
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


def _fitting(lines: Iterable[str], problems: list[str]) -> Iterator[str]:
    for line in lines:
        if len(line.encode()) > _LONGEST_LINE:
            problems.append(f"the setting {line[:60]!r}... is too long for dnsmasq, and is skipped")
        else:
            yield line


def _has_range(subnet: Subnet, problems: list[str]) -> bool:
    if subnet.cidr.version == 6 and subnet.cidr.prefixlen < _SHORTEST_DHCPV6_PREFIX:
        problems.append(
            f"subnet {subnet.id} ({subnet.cidr}) is skipped: DHCPv6 needs a /64 or a longer prefix"
        )
        return False
    return subnet.ipv6_address_mode is not Ipv6Mode.SLAAC


def _leased_addresses(port: Port, subnets: Sequence[Subnet]) -> list[Address]:
    """DHCPv4 gives a client one address; DHCPv6 can give several."""
    addresses = [ip for ip in port.fixed_ips if any(ip in subnet.cidr for subnet in subnets)]
    ipv4, ipv6 = ([ip for ip in addresses if ip.version == version] for version in (4, 6))
    return ipv4[:1] + ipv6[:_MOST_IPV6_ADDRESSES]


def _full_name(port: Port, address: Address, domain: str) -> str:
    made_up = "host-" + str(address).replace(".", "-").replace(":", "-").removesuffix("-")
    return f"{(port.dns_name or made_up).partition('.')[0]}.{port.dns_domain or domain}".removesuffix(".")


def _local_names(names: Iterable[str]) -> Iterator[str]:
    """No question about a guest's name goes upstream, but one about a name below it still does.

    A name with no domain is left out: a guest named "com" must not own that zone.
    """
    for name in dict.fromkeys(names):
        if "." in name:
            yield from (f"server=/{name}/", f"server=/*.{name}/#")


def _host_lines(port: Port, tag: str | None, leased: Sequence[Address], domain: str) -> Iterator[str]:
    """Without its condition, the line for DHCPv6 would hide the other. A stateless client needs only tags."""
    for version, condition in ((4, []), (6, ["tag:dhcpv6"])):
        fields = [port.mac_address, *condition, *([f"set:{tag}"] if tag else [])]
        if addresses := [address for address in leased if address.version == version]:
            name = _full_name(port, addresses[0], domain)
            # dnsmasq offers the last address first, and takes a bare name such as "ignore" for a keyword.
            yield ",".join([*fields, *map(_item, reversed(addresses)), name if "." in name else f"{name}."])
        elif tag and version == 6:
            yield ",".join(fields)


def _item(item: Item) -> str:
    if isinstance(item, IPv6Address):
        return f"[{item}]"
    if isinstance(item, bytes):
        return item.hex(":")
    if isinstance(item, str) and not isinstance(item, DomainName):
        return '"' + item.replace("\\", "\\\\").replace('"', '\\"') + '"'
    return str(item)


def _option(tag: str, version: int, code: int, items: Iterable[Item]) -> str:
    """With no items, the option is not sent at all."""
    return ",".join([f"tag:{tag}", f"option6:{code}" if version == 6 else str(code), *map(_item, items)])


def _extra_options(port: Port, tag: str, problems: list[str]) -> Iterator[str]:
    for option in port.extra_dhcp_opts:
        try:
            code, items, conditions = dhcp_options.parse(option)
        except dhcp_options.BadOption as error:
            problems.append(f"port {port.id}: an extra DHCP option is skipped: {error}")
            continue
        if (option.ip_version, code) != (4, dhcp_options.CLIENT_ID):
            yield _option(",".join((tag, *conditions)), option.ip_version, code, items)


def _subnet_options(
    wanted: DhcpSegment, subnet: Subnet, first_routes: dict[Prefix, Address], domain: str, problems: list[str]
) -> Iterator[str]:
    tag, version = subnet_tag(subnet.cidr), subnet.cidr.version
    servers = subnet.dns_nameservers or [address for _, address in subnet.dhcp_servers]
    yield _option(
        tag, version, _DNS if version == 4 else _DNS_V6, [ip for ip in servers if not ip.is_unspecified]
    )
    if version == 6:
        if domain:
            yield _option(tag, 6, _SEARCH_V6, [DomainName(domain)])
        return
    # Only for a server that release 20a255e started. Later ones have the MTU on their command line.
    yield _option(f"{tag},tag:!{MTU_IS_FORCED}", 4, _MTU, [wanted.network.mtu])
    explicit = first_routes | {route.destination: route.nexthop for route in subnet.host_routes}
    gateway = explicit.pop(_EVERYWHERE, subnet.gateway_ip)
    yield _option(tag, 4, _ROUTER, [gateway] if gateway else [])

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
        yield _option(tag, 4, code, [item for route in routes + default for item in route])
