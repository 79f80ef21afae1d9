"""Where a packet from a machine that the model does not know comes in: always by a physnet."""

from collections.abc import Iterator
from typing import NamedTuple

from dpagent.agent.explain.trace.ends import destination_of
from dpagent.agent.explain.trace.frame import MOST_ROUTERS, OUTSIDERS_MAC, Frame
from dpagent.agent.explain.trace.neighbours import ALL_DHCP_SERVERS, ALL_HOSTS, Link, hosts_of_router
from dpagent.agent.explain.trace.story import End, Onward, Story, dropped, unknown
from dpagent.common.errors import BadInput
from dpagent.model.resources import INTERFACE_OWNERS, Address, Network, Port, Router, Segment, Subnet

_STAGE = "outside"


class _Entrance(NamedTuple):
    network: Network
    segment: Segment
    next_hop: Address
    # Set if the outside must route the packet to a router's gateway port.
    gateway: Port | None = None


def first_frame(story: Story, source: Address) -> Frame:
    destination, target = destination_of(story, [source])
    if target and source.version == 4:
        floating = (each for router in story.store.routers.values() for each in router.floating_ips)
        if address := next((each.address for each in floating if each.port_id == target.id), None):
            destination, target = address, None
    story.packet = packet = story.question.packet(source, destination)
    whose = "no port" if story.has_whole_model else "no port that this host knows"
    story.tell(_STAGE, f"{whose} has {source}, so the packet is taken to come from outside")
    entrances = (
        list(_from_neighbour(story, source, destination, target))
        or list(_straight_in(story, destination, target))
        or list(_through_routers(story, destination, target))
    )
    if not entrances:
        raise _no_way_in(story, source, destination, target)
    _, segment, next_hop, gateway = _only(story, entrances)
    if gateway:
        story.tell(_STAGE, f"the outside must route {destination} to {story.port(gateway.id)}")
    mac = gateway.mac_address if gateway else None
    return Frame(packet, segment.id, next_hop, OUTSIDERS_MAC, mac)


def way_back(story: Story, leaving: Frame) -> Onward | None:
    """For a packet that goes to a router outside, and is for something on another physnet of the model."""
    packet = leaving.packet
    for network, segment, next_hop, _ in _straight_in(story, packet.destination, None):
        frame = Frame(
            packet,
            segment.id,
            next_hop,
            OUTSIDERS_MAC,
            routers_passed=min(leaving.routers_passed + 1, MOST_ROUTERS),
        )
        receiver = Link(story, frame, network, segment).receiver()
        if receiver.ports or not receiver.is_sure:
            return Onward(next(iter(receiver.hosts), None), story.question.carrying_on(frame))
    return None


def _physnet_segment(story: Story, network: Network, segment_id: str | None) -> Segment | None:
    segments = tuple(
        each for each in network.segments if each.physical_network and segment_id in (None, each.id)
    )
    return story.view.locality.first_served(segments) or next(iter(segments), None)


def _on_physnets(story: Story, address: Address) -> Iterator[tuple[Network, Segment, Subnet]]:
    for network in story.store.networks.values():
        if (subnet := network.subnet_of(address)) and (
            segment := _physnet_segment(story, network, subnet.segment)
        ):
            yield network, segment, subnet


def _has_router(story: Story, network: Network, subnet: Subnet) -> bool:
    ports = story.store.ports_on(network.id).values()
    return any(
        port.device_owner in INTERFACE_OWNERS and subnet.gateway_ip in port.fixed_ips for port in ports
    )


def _from_neighbour(story: Story, source: Address, to: Address, target: Port | None) -> Iterator[_Entrance]:
    """The sender is on one of the model's subnets."""
    for network, segment, subnet in _on_physnets(story, source):
        if to in subnet.cidr or to in (ALL_HOSTS, ALL_DHCP_SERVERS):
            if not target or target.network == network.id:
                yield _Entrance(network, segment, to)
        elif subnet.gateway_ip and _has_router(story, network, subnet):
            yield _Entrance(network, segment, subnet.gateway_ip)


def _straight_in(story: Story, to: Address, target: Port | None) -> Iterator[_Entrance]:
    """The destination's gateway is outside."""
    for network, segment, subnet in _on_physnets(story, to):
        if (not target or target.network == network.id) and not _has_router(story, network, subnet):
            own = _physnet_segment(story, network, target.segment) if target and target.segment else None
            yield _Entrance(network, own or segment, to)


def _leads_to(story: Story, router: Router, to: Address, target: Port | None) -> bool:
    store = story.store
    inner = {store.ports[each.port_id].network for each in router.interfaces if each.port_id in store.ports}
    if target:
        return target.network in inner
    is_routed = any(to in route.destination and route.destination.prefixlen for route in router.routes)
    return is_routed or any(store.networks[name].subnet_of(to) for name in inner)


def _through_routers(story: Story, to: Address, target: Port | None) -> Iterator[_Entrance]:
    for router in story.store.routers.values():
        if (gateway := story.store.ports.get(router.gateway or "")) and _leads_to(story, router, to, target):
            network = story.store.networks[gateway.network]
            hop = next((ip for ip in gateway.fixed_ips if ip.version == to.version), to)
            if segment := _physnet_segment(story, network, gateway.segment):
                yield _Entrance(network, segment, hop, gateway)


def _only(story: Story, entrances: list[_Entrance]) -> _Entrance:
    chosen = [each for each in entrances if each.gateway and each.gateway.id == story.via] or entrances
    if len(chosen) > 1:
        ways = (
            f"--via {gateway.id}" if gateway else f"--arriving segment={segment.id}"
            for _, segment, _, gateway in chosen
        )
        raise BadInput(f"the packet may come in at several places; add {' or '.join(ways)}")
    return chosen[0]


def _no_way_in(story: Story, source: Address, to: Address, target: Port | None) -> End | BadInput:
    store = story.store
    networks = (
        [store.networks[target.network]]
        if target
        else [n for n in store.networks.values() if n.subnet_of(to)]
    )
    if inner := next((each for each in networks if each.subnet_of(source)), None):
        return BadInput(
            f"no port has {source}, and network {inner.id} is on no physnet that a stranger could use; "
            f"if a guest sends from that address, write --from PORT --source {source}"
        )
    if story.has_whole_model:
        if not networks:
            return BadInput(f"no port has {source}, and {to} is on no network of the model")
        text = f"no router's gateway and no physnet leads from outside to network {networks[0].id}"
        return dropped(_STAGE, text, "give the network a router with an external_gateway")
    # Under Neutron, only a router's own hosts know its gateway and its floating IPs.
    hosts = [
        host
        for router in store.routers.values()
        if _leads_to(story, router, to, target) or any(each.address == to for each in router.floating_ips)
        for host in hosts_of_router(story, router)
    ]
    ports = (port for network in networks for port in store.ports_on(network.id).values())
    hosts += [port.host for port in ports if port.device_owner in INTERFACE_OWNERS and port.host]
    tried = (*story.question.arrival.tried, story.host)
    onward = story.question._replace(
        to=target.id if target else str(to), arrival=story.question.arrival._replace(tried=tried)
    )
    host = next((each for each in hosts if each not in tried), None)
    return unknown(_STAGE, f"this host does not know where a packet for {to} comes in", Onward(host, onward))
