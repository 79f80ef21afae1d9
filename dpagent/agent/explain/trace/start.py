"""The first frame of a trace: from a port, from a router, from outside, or from another host."""

from ipaddress import IPv4Address

from dpagent.agent.explain.trace import endpoints, outside, router
from dpagent.agent.explain.trace.ends import destination_of, port_named
from dpagent.agent.explain.trace.frame import Arrival, Frame
from dpagent.agent.explain.trace.neighbours import (
    ALL_DHCP_SERVERS,
    ALL_HOSTS,
    FLOATING_OWNER,
    dhcp_servers,
    of_port,
)
from dpagent.agent.explain.trace.question import address_in, address_or_none
from dpagent.agent.explain.trace.story import End, Onward, Story, dropped, forwarded, unknown
from dpagent.common.errors import BadInput
from dpagent.common.text import quote
from dpagent.l3 import simulate
from dpagent.l3.router import HostedRouter
from dpagent.model.packet import Packet
from dpagent.model.resources import Address, Port, Router, Subnet, link_local_of


async def first_frame(story: Story) -> Frame:
    question = story.question
    if question.arrival.segment:
        story.packet = question.packet(address_in("--from", question.sender), address_in("--to", question.to))
        return question.arrival.frame(story.packet)
    if not (port_id := _sender(story)):
        return outside.first_frame(story, question.source or address_in("--from", question.sender))
    if not (port := story.store.ports.get(port_id)):
        raise dropped("port", story.obstacle(port_id) or "it is not in the model")
    given = address_or_none(question.sender)
    source = question.source or (given if given and _may_use(port, given) else None)
    destination, target = destination_of(story, [source] if source else port.fixed_ips)
    hosted = endpoints.router_with(story, port)
    if story.host not in of_port(story, port).hosts or endpoints.standing_by(hosted):
        raise _elsewhere(story, port, source, destination, target)
    if obstacle := story.obstacle(port.id):
        raise dropped("port", obstacle)
    story.packet = packet = question.packet(source or _source(story, port, hosted, destination), destination)
    if hosted:
        story.tell(hosted.name, "it sends the packet itself")
        return await router.cross(story, hosted, None, packet, 0)
    if destination in port.fixed_ips:
        raise forwarded("port", f"{destination} is {story.port(port.id)}'s own address")
    segment_id = story.agent.ports.committed[port.id].segment_id
    next_hop = _next_hop(story, port, segment_id, packet)
    if target and target.network != port.network and next_hop == destination:
        text = f"{story.port(target.id)} is on another network, and the sender seeks {destination} on its own"
        raise dropped("guest", text)
    macs = [mac for prefix, mac in port.allowed_address_pairs if packet.source in prefix]
    mac = macs[0] if macs and packet.source not in port.fixed_ips else port.mac_address
    return Frame(packet, segment_id, next_hop, mac, sender=port.id)


def _sender(story: Story) -> str | None:
    """A port's id, or None for an address outside."""
    text, store = story.question.sender, story.store
    if text in store.routers and text not in store.ports:
        return _port_of_router(story, store.routers[text])
    port_id, address = port_named(story, "--from", text), address_or_none(text)
    port = store.ports.get(port_id or "")
    if port and port.device_owner == FLOATING_OWNER:
        raise BadInput(f"--from {quote(text)} is a floating IP; give the port that it belongs to")
    # An unbound port may only reserve an address that others share.
    if address is None or (port and port.host):
        return port_id
    sharing = [
        port.id
        for port in store.ports.values()
        if any(address in each and each.num_addresses == 1 for each, _ in port.allowed_address_pairs)
    ]
    if len(sharing) > 1:
        names = " and ".join(map(story.port, sorted(sharing)))
        raise BadInput(f"{names} may each have {address}; give one as --from, and add --source {address}")
    return sharing[0] if sharing else port_id


def _may_use(port: Port, address: Address) -> bool:
    return address in port.fixed_ips or any(address in each for each, _ in port.allowed_address_pairs)


def _port_of_router(story: Story, sender: Router) -> str:
    """The one that faces the destination."""
    store = story.store
    inner = [store.ports[each.port_id] for each in sender.interfaces if each.port_id in store.ports]
    destination, _ = destination_of(story, [ip for port in inner for ip in port.fixed_ips])
    facing = [port.id for port in inner if store.networks[port.network].subnet_of(destination)]
    for port_id in (*facing, sender.gateway, *(port.id for port in inner)):
        if port_id and port_id in store.ports:
            return port_id
    raise BadInput(f"router {quote(sender.id)} has no port to send from")


def _elsewhere(story: Story, port: Port, source: Address | None, to: Address, target: Port | None) -> End:
    question, place = story.question, of_port(story, port)
    tried = (*question.arrival.tried, story.host)
    rest = [host for host in place.hosts if host not in tried]
    standing_by = endpoints.standing_by(endpoints.router_with(story, port))
    if not rest and place.is_sure:
        text = (
            f"{standing_by}, and no other is its master"
            if standing_by
            else f"{place.words} is bound to no host"
        )
        return dropped("port", text)
    # Under Neutron, the sender's host may not know a port of another network.
    is_known = (
        target and (story.has_whole_model or target.network == port.network) and to in target.fixed_ips[:1]
    )
    onward = question._replace(
        sender=port.id,
        to=target.id if target and is_known else str(to),
        source=source,
        arrival=Arrival(tried=tried if standing_by else ()),
    )
    text = standing_by or f"{place.words} is on {f'host {rest[0]}' if rest else 'another host'}"
    return unknown("port", text, Onward(rest[0] if rest else None, onward))


def _source(story: Story, port: Port, hosted: HostedRouter | None, destination: Address) -> Address:
    if destination == ALL_HOSTS and story.question.packet(destination, destination).is_dhcp_request:
        return IPv4Address(0)
    if destination == ALL_DHCP_SERVERS or (destination.version == 6 and destination.is_link_local):
        return link_local_of(port.mac_address)
    own = [ip for ip in port.fixed_ips if ip.version == destination.version]
    if not own and hosted and hosted.applied and hosted.result:
        held = simulate.own_addresses(hosted.result.rendering)
        leased = (ip for each in hosted.applied.ports if each.id == port.id for ip in held[each.device])
        own = sorted(
            (ip for ip in leased if ip.version == destination.version and not ip.is_link_local), key=int
        )
    if not own:
        raise BadInput(f"port {quote(port.id)} has no IPv{destination.version} address to send from")
    network = story.store.networks[port.network]
    return next((ip for ip in own if network.subnet_of(ip) is network.subnet_of(destination)), own[0])


def _next_hop(story: Story, port: Port, segment_id: str, packet: Packet) -> Address:
    """By the routes that DHCP and router advertisements give a guest."""
    network, to = story.store.networks[port.network], packet.destination
    held = [each for ip in port.fixed_ips if ip.version == to.version and (each := network.subnet_of(ip))]
    own = network.subnet_of(packet.source) or next(iter(held), None)
    if own is None or to in (ALL_HOSTS, ALL_DHCP_SERVERS) or (to.version == 6 and to.is_link_local):
        return to
    if server := _metadata_server(story, port, segment_id, own, to):
        return server
    routes = [
        (route.destination.prefixlen, route.nexthop) for route in own.host_routes if to in route.destination
    ]
    theirs = network.subnet_of(to)
    if (
        theirs
        and theirs.segment == own.segment
        and (to.version == 4 or theirs in held or theirs.ipv6_ra_mode)
    ):
        routes.insert(0, (theirs.cidr.prefixlen, to))
    if hop := max(routes, key=lambda route: route[0])[1] if routes else own.gateway_ip:
        return to if hop.is_unspecified else hop
    text = f"{to} is not on network {network.id}, and subnet {own.id} has no route to it"
    raise dropped("guest", text, "give the subnet a gateway_ip, and a router")


def _metadata_server(
    story: Story, port: Port, segment_id: str, subnet: Subnet, to: Address
) -> Address | None:
    """The DHCP server that a guest is told to ask for its metadata, where that is no router's job."""
    metadata = story.agent.settings.metadata
    if not (metadata and to == metadata.address):
        return None
    neighbours = story.store.ports_on(port.network).values()
    is_routed = any(
        "router" in each.device_owner and subnet.gateway_ip in each.fixed_ips for each in neighbours
    )
    servers = (
        dhcp_servers(story, port.network, segment_id, 4) if metadata.on_all_subnets or not is_routed else ()
    )
    return next((ip for server in servers for ip in server.fixed_ips if ip in subnet.cidr), None)
