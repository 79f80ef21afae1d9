"""Who takes a frame on its segment, and on which hosts: what ARP and MAC learning would find out."""

import json
from collections.abc import Iterable, Iterator
from ipaddress import IPv4Address, IPv6Address
from typing import NamedTuple

from dpagent.agent.explain.trace.frame import BROADCAST_MAC, OUTSIDERS_MAC, Frame
from dpagent.agent.explain.trace.story import Story, unknown
from dpagent.l3 import simulate
from dpagent.model import router_parts
from dpagent.model.resources import (
    ANY_HOST,
    DHCP_OWNER,
    DISTRIBUTED_OWNER,
    Address,
    Network,
    Port,
    Router,
    Segment,
    link_local_of,
    probing_mac,
)
from dpagent.model.share import Kind

ALL_HOSTS, ALL_DHCP_SERVERS = IPv4Address("255.255.255.255"), IPv6Address("ff02::1:2")
_DHCP_SERVERS_MAC = "33:33:00:01:00:02"
# Neutron keeps a floating IP's address in a port that is never wired.
FLOATING_OWNER = "network:floatingip"
_MOST_NAMED = 5


class Neighbour(NamedTuple):
    words: str
    # Any of these may take the frame. With none, the model does not know the receiver.
    ports: tuple[Port, ...] = ()
    # None if only its own host can tell.
    mac: str | None = None
    # Where it may be, the likeliest first.
    hosts: tuple[str, ...] = ()
    # Whether it can be on no other host.
    is_sure: bool = True
    # For a broadcast that is meant for no port in particular.
    is_everyone: bool = False


def _unique(hosts: Iterable[str]) -> tuple[str, ...]:
    return tuple(host for host in dict.fromkeys(hosts) if host not in ("", ANY_HOST))


def is_broadcast(network: Network, address: Address) -> bool:
    cidrs = (each.cidr for each in network.subnets if each.cidr.version == 4 and each.cidr.prefixlen < 31)
    return address in (ALL_HOSTS, ALL_DHCP_SERVERS) or any(
        address == each.broadcast_address for each in cidrs
    )


def dhcp_servers(story: Story, network_id: str, segment_id: str, version: int) -> list[Port]:
    """This host's comes first. Under Neutron, the owner of another host's has a suffix."""
    servers = (
        port
        for port in story.store.ports_on(network_id).values()
        if port.device_owner.startswith(DHCP_OWNER) and port.host and port.segment in (None, segment_id)
        if any(address.version == version for address in port.fixed_ips)
    )
    return sorted(servers, key=lambda port: (port.host != story.host, port.id))


def hosts_of_router(story: Story, router: Router) -> tuple[str, ...]:
    """For a distributed router, those of its SNAT part."""
    ports = story.store.ports
    # Under Neutron, only their ports name the other hosts of an HA router.
    named = [router.gateway or "", *(each.port_id for each in (router.ha.members if router.ha else ()))]
    return _unique([router.host, *(ports[name].host for name in named if name in ports)])


def of_port(story: Story, port: Port) -> Neighbour:
    hosts, router = [port.host, *port.other_hosts], story.store.routers.get(port.device_id)
    if router and port.is_distributed:
        hosts = [story.host] if port.id in story.view.verdicts else [*hosts_of_router(story, router)]
    elif router and port.is_replicated:
        hosts += hosts_of_router(story, router)
    elif port.device_owner and port.id in story.agent.ports.committed:
        hosts.append(story.host)
    is_sure = ANY_HOST not in hosts or bool(router and router.ha)
    return Neighbour(story.port(port.id), (port,), port.mac_address, _unique(hosts), is_sure)


class Link:
    """A frame's segment."""

    def __init__(self, story: Story, frame: Frame, network: Network, segment: Segment) -> None:
        self.network = network
        self.segment = segment
        self._story = story
        self._store = story.store
        self._frame = frame
        self._ports = [
            port
            for port in story.store.ports_on(network.id).values()
            if not network.is_routed or port.segment in (None, segment.id)
        ]

    @property
    def _knows_all_ports(self) -> bool:
        """Under Neutron, a host follows others' ports on a physnet only for its DHCP servers and routers."""
        if self._story.has_whole_model or not self.segment.physical_network:
            return True
        interfaces = {each.port_id for router in self._store.routers.values() for each in router.interfaces}
        serves_dhcp = self.segment.id in self._story.view.values[Kind.DHCP]
        return serves_dhcp or any(port.id in interfaces for port in self._ports)

    def receiver(self) -> Neighbour:
        frame = self._frame
        if frame.destination_mac:
            return self.with_mac(frame.destination_mac)
        if is_broadcast(self.network, frame.next_hop):
            return self._listeners()
        return self._router_here() or self._floating_ip() or self._holder() or self._stranger()

    def with_mac(self, mac: str) -> Neighbour:
        if ports := [port for port in self._ports if mac in port.macs]:
            return of_port(self._story, self._one_of(ports, mac))._replace(mac=mac)
        return Neighbour(f"{mac}, which no port has", mac=mac, is_sure=self._knows_all_ports)

    def _listeners(self) -> Neighbour:
        packet = self._frame.packet
        mac = BROADCAST_MAC if packet.destination.version == 4 else _DHCP_SERVERS_MAC
        if not packet.is_dhcp_request:
            return Neighbour("everyone on the segment", mac=mac, is_everyone=True)
        servers = dhcp_servers(self._story, self.network.id, self.segment.id, packet.destination.version)
        words = f"the DHCP server on host {servers[0].host}" if len(servers) == 1 else "a DHCP server"
        hosts = _unique(port.host for port in servers)
        return Neighbour(words, tuple(servers), mac, hosts, self._knows_all_ports)

    def _router_here(self) -> Neighbour | None:
        """Its namespace knows of addresses that the model does not, such as those of extensions."""
        story, address = self._story, self._frame.next_hop
        on_link = {port.id: port for port in self._ports}
        for router in story.agent.namespaces.l3.resources.values():
            if not (router.applied and router.result):
                continue
            part = router.applied._part
            if part and address in dict(part.places):
                continue
            own = simulate.own_addresses(router.result.rendering)
            for each in router.applied.ports:
                if each.id in on_link and address in own[each.device]:
                    found = of_port(story, on_link[each.id])
                    is_asked_by_wire = not self._frame.sender and on_link[each.id].is_distributed
                    return found._replace(mac=probing_mac(each.id, story.host)) if is_asked_by_wire else found
        return None

    def _routers_outward(self) -> Iterator[tuple[Router, Port]]:
        """Those whose gateway is on this link."""
        on_link = {port.id: port for port in self._ports}
        for router in self._store.routers.values():
            if gateway := on_link.get(router.gateway or ""):
                yield router, gateway

    def _floating_ip(self) -> Neighbour | None:
        address = self._frame.next_hop
        for router, gateway in self._routers_outward():
            for each in (each for each in router.floating_ips if each.address == address):
                words, spread = f"floating IP {address} of router {router.id}", router.distribution
                guest = dict(router_parts.with_guests(router, self._story.view)).get(each) if spread else None
                if guest:
                    return self._on_guests_host(router, gateway, guest)._replace(words=words)
                if spread and spread.is_scheduled and each.id not in (spread.central_floating_ips or ()):
                    return Neighbour(words, is_sure=False)
                return of_port(self._story, gateway)._replace(words=words)
        return None

    def _on_guests_host(self, router: Router, gateway: Port, guest: Port) -> Neighbour:
        """In a model file, the SNAT part stands in if the guest's host lacks the external network."""
        assert router.distribution
        story, central = self._story, of_port(self._story, gateway)
        outside = self._store.ports[router.distribution.outside_port or ""]
        may_stand_in = not router.distribution.is_scheduled
        if may_stand_in and guest.host in self._frame.tried:
            return central
        if guest.host != story.host:
            return Neighbour("", (outside,), None, _unique([guest.host]))
        if may_stand_in and not story.view.locality.serves(self.network, gateway):
            return central._replace(hosts=(story.host, *central.hosts))
        steered = story.view.values[Kind.STEERING].get(router.id)
        on_the_wire = steered.outside.host_mac if steered and steered.outside else None
        mac = outside.mac_address if self._frame.sender else on_the_wire
        return Neighbour("", (outside,), mac, (story.host,))

    def _holder(self) -> Neighbour | None:
        address = self._frame.next_hop
        owners = [
            port
            for port in self._ports
            if address in port.fixed_ips
            or (address.is_link_local and address == link_local_of(port.mac_address))
        ]
        if any(port.device_owner == FLOATING_OWNER for port in owners):
            return Neighbour(f"floating IP {address}", is_sure=False)
        bound = [port for port in owners if port.host or port.device_owner == DISTRIBUTED_OWNER]
        sharing = [
            port
            for port in self._ports
            if any(
                prefix.num_addresses == 1 and address in prefix for prefix, _ in port.allowed_address_pairs
            )
        ]
        chosen = [port for port in self._may_have(address) if port.id == self._story.via]
        if not (ports := list({port.id: port for port in bound + sharing}.values()) or chosen or owners):
            return None
        port = self._one_of(ports, address)
        macs = [mac for prefix, mac in port.allowed_address_pairs if address in prefix and port not in owners]
        return of_port(self._story, port)._replace(mac=(*macs, port.mac_address)[0])

    def _may_have(self, address: Address) -> list[Port]:
        """The guests that are free to take the address."""
        return [
            port
            for port in self._ports
            if port.host and not port.device_owner and port.id != self._frame.sender
            if not port.port_security_enabled
            or any(address in each for each, _ in port.allowed_address_pairs)
        ]

    def _one_of(self, ports: list[Port], what: object) -> Port:
        if len(chosen := [port for port in ports if port.id == self._story.via] or ports) == 1:
            return chosen[0]
        raise unknown("neighbour", self._open_choice(ports, what))

    def _open_choice(self, ports: list[Port], what: object) -> str:
        names = [self._story.port(port.id) for port in ports[:_MOST_NAMED]]
        names += [f"{len(ports) - _MOST_NAMED} more"] if len(ports) > _MOST_NAMED else []
        return (
            f"only the guests know who has {what}, and {' or '.join(names)} may; name the one with --via PORT"
        )

    def doubt(self) -> str | None:
        """For a next hop that the model gives to no port: who may have it all the same."""
        ports = self._may_have(self._frame.next_hop)
        return self._open_choice(ports, self._frame.next_hop) if ports else None

    @property
    def has_open_guests(self) -> bool:
        """Whether one may serve DHCP, since it has no port security."""
        return any(not port.port_security_enabled for port in self._may_have(ALL_HOSTS))

    def _stranger(self) -> Neighbour:
        """A router on another host may have the address from an extension, or from a DHCP server."""
        story, address = self._story, self._frame.next_hop
        subnet = self.network.subnet_of(address)
        is_gateway = bool(subnet and address == subnet.gateway_ip)
        sections = json.dumps([each.canonical for each in self._store.extensions.values()], default=str)
        is_suspect = self._frame.source_mac == OUTSIDERS_MAC or f'"{address}"' in sections
        hosts = (
            host
            for router, _ in self._routers_outward()
            if (is_suspect or router.gateway_dhcp) and not is_gateway and not router.runs_on(story.host)
            for host in hosts_of_router(story, router)
        )
        # What a router's gateway port sends to the subnet's gateway has left the cloud.
        is_outside = is_gateway and any(self._routers_outward())
        if self._knows_all_ports or is_outside:
            return Neighbour(f"{address}, which no port has", hosts=_unique(hosts))
        return Neighbour(f"{address}, which no port that this host knows has", is_sure=False)
