"""What a router's namespace should hold. Pure."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from ipaddress import ip_network

from dpagent.host.daemon import DaemonSpec
from dpagent.host.namespace import Addresses, Device, NamespaceSpec, Routes
from dpagent.l3 import nftables, scopes
from dpagent.l3.extension_input import ADDRESSES, ROUTES, TABLE, TRANSLATIONS, Parts
from dpagent.l3.ha import render as ha
from dpagent.l3.ha.render import HaPlan
from dpagent.l3.nftables import Json
from dpagent.l3.rules import Chain, Dnat, Rewrite, Rule, Snat, Stage, State, Verdict
from dpagent.l3.settings import RouterSettings
from dpagent.model.resources import LOWEST_IPV6_MTU, Address, Ipv6Mode, Prefix, Route, link_local_of
from dpagent.model.routers import RouterInfo, RouterPort
from dpagent.privileged import probes
from dpagent.privileged.links import LOOPBACK
from dpagent.privileged.nft import CORE_TABLE
from dpagent.privileged.router import ADVERTS

_EVERYWHERE: dict[int, Prefix] = {4: ip_network("0.0.0.0/0"), 6: ip_network("::/0")}
_MOST_NAME_SERVERS = 3


@dataclass(frozen=True, slots=True)
class Rendering:
    network: NamespaceSpec
    tables: dict[str, list[Json]]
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


def render(
    router: RouterInfo,
    settings: RouterSettings,
    added: Mapping[str, Parts],
    *,
    is_held: bool,
    memo: nftables.RuleMemo | None = None,
) -> Rendering:
    problems, settings = list[str](), settings.for_part(router)
    devices, gateway = devices_of(router), router.gateway
    addresses = {port.device: [str(address) for address in port.addresses] for port in router.ports}
    addresses[LOOPBACK] = [str(ip_network(settings.metadata_address))] if settings.metadata_address else []
    if (metadata := settings.metadata_address_v6) and (ipv6 := with_ipv6(router)):
        for device in [port.device for port in ipv6] if metadata.is_link_local else [LOOPBACK]:
            addresses[device].append(str(ip_network(metadata)))
    extras = [(gateway.id, each.address) for each in router.floating_ips if gateway and each.fixed_ip]
    extras += [tuple(pair) for parts in added.values() for pair in parts.get(ADDRESSES, ())]
    held = {(device, each.partition("/")[0]) for device, own in addresses.items() for each in own}
    for port_id, address in dict.fromkeys((port_id, str(address)) for port_id, address in extras):
        if port_id in devices and (devices[port_id], address) not in held:
            addresses[devices[port_id]].append(f"{address}/{128 if ':' in address else 32}")

    routes = _routes(router, settings, added, problems)
    core = nftables.table(_chains(router, settings, is_held), devices, memo, is_core=True)
    tables = {CORE_TABLE: core.chains}
    tables |= {table_name(name): parts[TABLE] for name, parts in added.items() if parts.get(TABLE)}
    links = tuple(_device(router, port, routes) for port in router.ports)
    adverts = "".join(_adverts(port, metadata, *settings.advert_intervals) for port in with_ipv6(router))
    network, plan = NamespaceSpec(links, addresses, routes), None
    if seat := router._ha:
        plan = ha.plan(router, seat, addresses, routes, settings.ha_intervals)
        network = _left_to_keepalived(network, seat.port, plan)
    return Rendering(
        network,
        tables,
        core.translations + [each for parts in added.values() for each in parts.get(TRANSLATIONS, ())],
        DaemonSpec({ADVERTS: adverts}, (), probes.ADVERTS) if adverts else None,
        tuple(problems),
        addresses,
        routes,
        plan,
    )


def _device(router: RouterInfo, port: RouterPort, routes: Routes) -> Device:
    if port is router.gateway and router._is_routing_part:
        return Device(port.device, port.mac_address, port.mtu, is_shared=True)
    accepts_adverts = port is router.gateway and "::/0" not in routes
    return Device(port.device, port.mac_address, port.mtu, accepts_adverts, bool(router._ha))


def is_stateful(router: RouterInfo, added: Mapping[str, Parts]) -> bool:
    """Whether an extension's rules for traffic between the subnets need both directions of a connection."""
    inside = [cidr for port in router.interfaces for cidr in port.cidrs]
    targets = (each.get("destination") for parts in added.values() for each in parts.get(TRANSLATIONS, ()))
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


def _chains(router: RouterInfo, settings: RouterSettings, is_held: bool) -> Iterator[Chain]:
    gateway = router.gateway
    # Naming a state keeps conntrack on, so that a firewall that comes later knows the open connections.
    guard = [Rule(Verdict.DROP) if is_held else Rule(Verdict.ACCEPT, state=State.ESTABLISHED)]
    borders, of_scopes = scopes.borders(router)
    untranslated = [Rule(Verdict.ACCEPT, in_port=port.id) for port in scopes.routed_outward(router)]
    yield from of_scopes
    if gateway and router.enable_snat:
        guard += untranslated
        # NAT skips these, and they would leave with their inner address.
        guard.append(Rule(Verdict.DROP, ip_version=4, out_port=gateway.id, state=State.INVALID))
    pairs = [(each.address, each.fixed_ip) for each in router.floating_ips if each.fixed_ip]
    if gateway and router._is_routing_part:
        # It has no address of its own, so only guests with a floating IP may leave here.
        guard += [Rule(Verdict.ACCEPT, source=fixed, out_port=gateway.id) for _, fixed in pairs]
        guard.append(Rule(Verdict.DROP, out_port=gateway.id))
    leaving, arriving = ([], []) if is_held else _for_migrating_guests(router)
    yield Chain("forward", leaving + borders + guard, Stage.FORWARD)
    if arriving:
        yield Chain("migrating", arriving, Stage.ARRIVAL)
    if not gateway:
        return
    yield Chain("inward", [Rule(Dnat(fixed), destination=floating) for floating, fixed in pairs], Stage.DNAT)

    # A connection from inside to a translated address gets a new source, or replies would miss the router.
    outward = [Rule(Verdict.ACCEPT, in_port=gateway.id)]
    for floating, fixed in pairs:
        outward.append(Rule(Snat(floating), source=fixed, is_dnat=True))
        outward.append(Rule(Snat(floating), source=fixed, is_dnat=False, out_port=gateway.id))
    if own := next((address.ip for address in gateway.addresses if address.version == 4), None):
        shared = Snat(own, random_ports=settings.random_ports)
        outward.append(Rule(shared, is_dnat=True))
        if router.enable_snat:
            outward += [*untranslated, Rule(shared, is_dnat=False, out_port=gateway.id)]
    yield Chain("outward", outward, Stage.SNAT)


def _for_migrating_guests(router: RouterInfo) -> tuple[list[Rule], list[Rule]]:
    """For packets that leave, and that arrive. Their connection may have begun through another host."""
    leaving, arriving = [], []
    for _, floating, _, fixed in router.floating_ips:
        if fixed and router.gateway and router._part and floating in router._part.migrating:
            outside = router.gateway.id
            leaving.append(Rule(Rewrite(floating, True), source=fixed, out_port=outside, state=State.INVALID))
            leaving.append(Rule(Verdict.ACCEPT, source=floating, out_port=outside, state=State.INVALID))
            arriving.append(Rule(Rewrite(fixed, False), destination=floating, state=State.INVALID))
    return leaving, arriving


def _routes(
    router: RouterInfo, settings: RouterSettings, added: Mapping[str, Parts], problems: list[str]
) -> Routes:
    routes: dict[Prefix, list[tuple[str | None, str]]] = {}
    for port in router.ports:
        implied = {address.network for address in port.addresses}
        routes |= {cidr: [(None, port.device)] for cidr in port.cidrs if cidr not in implied}
    if gateway := router.gateway:
        for subnet in gateway._subnets:
            if subnet.gateway_ip and _EVERYWHERE[subnet.cidr.version] not in routes:
                routes[_EVERYWHERE[subnet.cidr.version]] = [(str(subnet.gateway_ip), gateway.device)]
        if settings.ipv6_gateway:
            routes.setdefault(_EVERYWHERE[6], [(str(settings.ipv6_gateway), gateway.device)])
    connected = {cidr for port in router.ports for cidr in port.cidrs}

    def add(wanted: list[Route], taken: set[Prefix], whose: str) -> None:
        hops: defaultdict[Prefix, list[tuple[str | None, str]]] = defaultdict(list)
        for destination, nexthop in wanted:
            port = next((port for port in router.ports if any(nexthop in cidr for cidr in port.cidrs)), None)
            if port is None and router._is_routing_part:
                # It leads outside, so it is the SNAT part's.
                continue
            if destination in taken:
                problems.append(f"{whose} route to {destination} is skipped: the router has another")
            elif port is None or any(nexthop == own.ip for own in port.addresses):
                problems.append(
                    f"{whose} route to {destination} is skipped: {nexthop} is not a neighbour here"
                )
            else:
                hops[destination].append((str(nexthop), port.device))
        routes.update(hops)

    add(list(router.routes), connected, "the")
    for name, parts in sorted(added.items()):
        wanted = [Route(nftables.prefix(to), nftables.address(via)) for to, via in parts.get(ROUTES, ())]
        add(wanted, connected | routes.keys(), f"extension {name}'s")
    return {
        str(destination): sorted(set(hops), key=str) if hops[1:] else hops
        for destination, hops in routes.items()
    }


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
