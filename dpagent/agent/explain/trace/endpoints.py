"""What a port does with the frame that the switch gives it."""

from dpagent.agent.explain.trace.frame import OUTSIDERS_MAC, Frame
from dpagent.agent.explain.trace.neighbours import ALL_DHCP_SERVERS, ALL_HOSTS, Neighbour
from dpagent.agent.explain.trace.story import End, Outcome, Story, dropped, forwarded, unknown
from dpagent.dhcp.render import render
from dpagent.dhcp.server import Server
from dpagent.features import firewall_words
from dpagent.l3.router import HostedRouter
from dpagent.model.packet import Packet
from dpagent.model.resources import Address, Direction, Port, link_local_of
from dpagent.model.share import HaState

_DNS = 53


def router_with(story: Story, port: Port) -> HostedRouter | None:
    routers = story.agent.namespaces.l3.resources.values() if port.device_owner else ()
    return next((each for each in routers if port.id in each.devices()), None)


def _server_with(story: Story, port: Port) -> Server | None:
    servers = story.agent.namespaces.dhcp.servers.values() if port.device_owner else ()
    return next((each for each in servers if each.desired and each.desired.server.id == port.id), None)


def standing_by(router: HostedRouter | None) -> str | None:
    """Why a router's namespace on this host has no addresses, if it is an HA router's."""
    if not (router and router.member) or router.member.state is HaState.ACTIVE:
        return None
    if router.member.state is HaState.STANDBY:
        return f"this host is a standby of the {router.name}"
    return f"this host keeps out of the election of the {router.name}: {router.member.remark}"


def refusal(story: Story, port: Port, packet: Packet) -> str | None:
    """Why a local port would not take the packet."""
    server = _server_with(story, port)
    if server and not server.is_serving and (packet.is_dhcp_request or packet.port == _DNS):
        return f"the {server.name} does not serve: {server.reason or 'dnsmasq is being started'}"
    return story.obstacle(port.id) or standing_by(router_with(story, port))


def _has(port: Port, address: Address) -> bool:
    in_a_pair = any(
        address in prefix and prefix.num_addresses == 1 for prefix, _ in port.allowed_address_pairs
    )
    return in_a_pair or address in (*port.fixed_ips, link_local_of(port.mac_address))


def forecast(story: Story, receiver: Neighbour, packet: Packet) -> tuple[bool, str]:
    """Whether the model has a guest on another host accept the packet, and words to add about it."""
    if not (receiver.ports or receiver.hosts):
        return False, "; that may be on another host, or outside"
    if len(receiver.ports) != 1 or len(receiver.hosts) != 1 or (port := receiver.ports[0]).device_owner:
        return False, ""
    if not story.has_whole_model:
        return False, f", whose security groups only host {port.host} knows"
    if not port.admin_state_up:
        return False, f". By the model, {port.host} will drop it: the port's admin_state_up is false"
    if port.security_groups is None or packet.is_dhcp_reply:
        return _has(port, packet.destination), ""
    if firewall_words.allowing(story.store, port.security_groups, Direction.INGRESS, packet):
        return _has(port, packet.destination), ", whose groups allow it"
    refused = firewall_words.refusal(port, Direction.INGRESS, packet)
    return False, f". By the model, {port.host} will drop it: {refused.text}; {refused.remedy}"


def receive(story: Story, port: Port, frame: Frame) -> End:
    """For any port but that of a router of ours. The last step told is the delivery."""
    packet = frame.packet
    if (server := _server_with(story, port)) and packet.destination in (ALL_HOSTS, ALL_DHCP_SERVERS):
        return _offer(story, server, frame)
    if server and server.namespace.spec:
        held = {text.partition("/")[0] for own in server.namespace.spec.addresses.values() for text in own}
        if not (str(packet.destination) in held or _has(port, packet.destination)):
            return dropped(
                "DHCP", f"the {server.name} does not have {packet.destination}, and routes nothing"
            )
    elif not (
        _has(port, packet.destination) or (frame.next_hop == packet.destination and port.id == story.via)
    ):
        text = (
            f"{packet.destination} is not this port's address, and what it does with the packet is not known"
        )
        hint = f"if it forwards it, go on with --from {port.id} --source {packet.source}"
        return unknown("guest", f"{text}; {hint}")
    return End(Outcome.FORWARDED, story.steps.pop())


def _offer(story: Story, server: Server, frame: Frame) -> End:
    if not server.served or frame.source_mac == OUTSIDERS_MAC:
        return End(Outcome.FORWARDED, story.steps.pop())
    version = frame.packet.destination.version
    rendering = render(server.served, story.agent.settings.dns_domain)
    reserved = [
        address
        for address, mac in rendering.owners.items()
        if mac == frame.source_mac and (":" in address) == (version == 6)
    ]
    if reserved:
        return forwarded("DHCP", f"the {server.name} has {', '.join(reserved)} for {frame.source_mac}")
    if version == 6 and rendering.serves_ipv6:
        return forwarded("DHCP", f"the {server.name} has options for {frame.source_mac}, and no address")
    text = f"the {server.name} has no IPv{version} address for {frame.source_mac}, so it does not answer"
    return dropped("DHCP", text, "give the port an address on a subnet with DHCP")
