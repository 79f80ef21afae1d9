"""What a router's namespace should hold. Pure."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from ipaddress import ip_network

from dpagent.host.daemon import DaemonSpec
from dpagent.host.namespace import Addresses, Device, NamespaceSpec, Routes
from dpagent.l3 import chains, nftables
from dpagent.l3.extension_input import ADDRESSES, ROUTES, TABLE, TRANSLATIONS, Parts
from dpagent.l3.ha import render as ha
from dpagent.l3.ha.render import HaPlan
from dpagent.l3.nftables import Json
from dpagent.l3.routes import RouteTable
from dpagent.l3.settings import RouterSettings
from dpagent.model.resources import LOWEST_IPV6_MTU, Address, Ipv6Mode, link_local_of
from dpagent.model.routers import RouterInfo, RouterPort
from dpagent.privileged import probes
from dpagent.privileged.links import LOOPBACK
from dpagent.privileged.nft import CORE_TABLE
from dpagent.privileged.router import ADVERTS

_MOST_NAME_SERVERS = 3


@dataclass(frozen=True, slots=True)
class Rendering:
    network: NamespaceSpec
    tables: dict[str, list[Json]]
    # Those of its own table. An extension's are among its parts.
    translations: list[Json]
    # None if it would have nothing to say.
    radvd: DaemonSpec | None
    problems: tuple[str, ...]
    # Of the router at work, whether the agent or keepalived puts them in place.
    addresses: Addresses
    routes: Routes
    ha: HaPlan | None


def table_name(extension: str) -> str:
    return f"{CORE_TABLE}-{extension}"


def devices_of(router: RouterInfo) -> dict[str, str]:
    return {port.id: port.device for port in router.ports}


class Renderer:
    """For one version of a router after another. A rule or a route that it has seen costs it little."""

    def __init__(self, settings: RouterSettings) -> None:
        self._settings = settings
        self._floating = chains.FloatingMemo()
        self._compiler = nftables.Compiler()
        self._routes = RouteTable()

    def render(self, router: RouterInfo, added: Mapping[str, Parts], *, is_held: bool) -> Rendering:
        settings, floating = self._settings.for_part(router), chains.floating(router, self._floating)
        addresses = _addresses(router, settings, floating, added)
        routes, problems = self._routes.routes(
            router,
            settings.ipv6_gateway,
            {name: parts[ROUTES] for name, parts in added.items() if parts.get(ROUTES)},
        )
        own = chains.chains(router, floating, random_ports=settings.random_ports, is_held=is_held)
        core = self._compiler.table(own, devices_of(router), is_core=True)
        tables = {CORE_TABLE: core.chains}
        tables |= {table_name(name): parts[TABLE] for name, parts in added.items() if parts.get(TABLE)}
        adverts = "".join(
            _adverts(port, settings.metadata_address_v6, *settings.advert_intervals)
            for port in with_ipv6(router)
        )
        links = tuple(_device(router, port, routes) for port in router.ports)
        network, plan = NamespaceSpec(links, addresses, routes), None
        if seat := router._ha:
            plan = ha.plan(router, seat, addresses, routes, settings.ha_intervals)
            network = _left_to_keepalived(network, seat.port, plan)
        return Rendering(
            network,
            tables,
            core.translations,
            DaemonSpec({ADVERTS: adverts}, (), probes.ADVERTS) if adverts else None,
            tuple(problems),
            addresses,
            routes,
            plan,
        )


def render(
    router: RouterInfo, settings: RouterSettings, added: Mapping[str, Parts], *, is_held: bool
) -> Rendering:
    return Renderer(settings).render(router, added, is_held=is_held)


def _addresses(
    router: RouterInfo, settings: RouterSettings, floating: list[chains.Floating], added: Mapping[str, Parts]
) -> Addresses:
    addresses = {port.device: [str(address) for address in port.addresses] for port in router.ports}
    addresses[LOOPBACK] = [str(ip_network(settings.metadata_address))] if settings.metadata_address else []
    if (metadata := settings.metadata_address_v6) and (ipv6 := with_ipv6(router)):
        for device in [port.device for port in ipv6] if metadata.is_link_local else [LOOPBACK]:
            addresses[device].append(str(ip_network(metadata)))
    # By port.
    singles = defaultdict[str, list[str]](list)
    if router.gateway:
        singles[router.gateway.id] = [each.address for each in floating]
    for parts in added.values():
        for port_id, address in parts.get(ADDRESSES, ()):
            singles[port_id].append(address)
    for port in router.ports:
        held = {each.partition("/")[0] for each in addresses[port.device]}
        addresses[port.device] += [
            each + ("/128" if ":" in each else "/32")
            for each in dict.fromkeys(singles[port.id])
            if each not in held
        ]
    return addresses


def _device(router: RouterInfo, port: RouterPort, routes: Routes) -> Device:
    if port is router.gateway and router._is_routing_part:
        return Device(port.device, port.mac_address, port.mtu, is_shared=True)
    accepts_adverts = port is router.gateway and "::/0" not in routes
    return Device(port.device, port.mac_address, port.mtu, accepts_adverts, bool(router._ha))


def is_stateful(router: RouterInfo, added: Mapping[str, Parts]) -> bool:
    """Whether an extension's rules for traffic between the subnets need both directions of a connection."""
    inside = [cidr for port in router.interfaces for cidr in port.cidrs]
    targets = {each.get("destination") for parts in added.values() for each in parts.get(TRANSLATIONS, ())}
    return any(nftables.asks_conntrack(parts.get(TABLE, ())) for parts in added.values()) or any(
        target is None or any(nftables.prefix(target).overlaps(cidr) for cidr in inside) for target in targets
    )


def with_ipv6(router: RouterInfo) -> list[RouterPort]:
    ports = (port for port in router.interfaces if port.mtu >= LOWEST_IPV6_MTU)
    return [port for port in ports if any(subnet.cidr.version == 6 for subnet in port._subnets)]


def _left_to_keepalived(plain: NamespaceSpec, own: RouterPort, plan: HaPlan) -> NamespaceSpec:
    shared = plan.vrrp.addresses
    return NamespaceSpec(
        (*plain.devices, Device(own.device, own.mac_address, own.mtu, is_shared=True)),
        {**plain.addresses, **dict.fromkeys(shared, ()), own.device: [plan.vrrp.address]},
        {},
        {**shared, own.device: [str(plan.vrrp.virtual_address)]},
    )


def _adverts(port: RouterPort, metadata: Address | None, shortest: int, longest: int) -> str:
    subnets = [subnet for subnet in port._subnets if subnet.cidr.version == 6]
    modes = {subnet.ipv6_ra_mode for subnet in subnets}

    def switch(is_on: bool) -> str:
        return "on" if is_on else "off"

    lines = [
        "AdvSendAdvert on;",
        f"MinRtrAdvInterval {shortest};",
        f"MaxRtrAdvInterval {longest};",
        f"AdvLinkMTU {port.mtu};",
        f"AdvManagedFlag {switch(Ipv6Mode.STATEFUL in modes)};",
        f"AdvOtherConfigFlag {switch(bool(modes & {Ipv6Mode.STATEFUL, Ipv6Mode.STATELESS}))};",
    ]
    for subnet in subnets:
        if mode := subnet.ipv6_ra_mode:
            is_autonomous = mode is not Ipv6Mode.STATEFUL and subnet.cidr.prefixlen == 64
            lines.append(f"prefix {subnet.cidr} {{ AdvOnLink on; AdvAutonomous {switch(is_autonomous)}; }};")
    servers = [ip for each in subnets if each.ipv6_ra_mode is Ipv6Mode.SLAAC for ip in each.dns_nameservers]
    if servers := [ip for ip in dict.fromkeys(servers) if not ip.is_unspecified][:_MOST_NAME_SERVERS]:
        lines.append(f"RDNSS {' '.join(map(str, servers))} {{ AdvRDNSSLifetime {3 * longest}; }};")
    if metadata:
        # radvd would otherwise speak from the lowest link-local address, which may be that of metadata.
        sources = [
            *(each.ip for each in port.addresses if each.version == 6 and each.is_link_local),
            link_local_of(port.mac_address),
        ]
        lines += [f"AdvRASrcAddress {{ {sources[0]}; }};", f"route {metadata}/128 {{}};"]
    return f"interface {port.device} {{\n" + "".join(f"    {line}\n" for line in lines) + "};\n"
