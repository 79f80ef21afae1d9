"""A router with its ports and subnets looked up. Extensions get these values too."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from ipaddress import IPv4Interface, IPv6Interface, ip_interface
from typing import NamedTuple

from dpagent.common import names
from dpagent.model.resources import (
    Address,
    FloatingIp,
    HaGroup,
    HaMember,
    Network,
    Port,
    Prefix,
    Route,
    Router,
    Subnet,
)

Interface = IPv4Interface | IPv6Interface
_LINK_LOCAL_LENGTH = 64


@dataclass(frozen=True, slots=True, kw_only=True)
class RouterPort:
    id: str
    network_id: str
    mac_address: str
    # Its name in the router's namespace.
    device: str
    mtu: int
    addresses: tuple[Interface, ...]
    # The subnets that are reached through it directly.
    cidrs: tuple[Prefix, ...]
    _subnets: tuple[Subnet, ...] = ()


class HaSeat(NamedTuple):
    """This host's place among those of an HA router."""

    host: str
    port: RouterPort
    group: HaGroup


class Part(NamedTuple):
    """Sets one namespace of a distributed router apart from a plain router's."""

    is_snat: bool
    # Each floating IP's address with its guest's host. The address is announced again when that changes.
    places: tuple[tuple[Address, str], ...] = ()
    # The floating IPs of migrating guests, whose connections may pass one host in and another out.
    migrating: frozenset[Address] = frozenset()


@dataclass(frozen=True, slots=True, kw_only=True)
class RouterInfo:
    id: str
    project_id: str | None = None
    interfaces: tuple[RouterPort, ...] = ()
    # None too if its network does not reach this host.
    gateway: RouterPort | None = None
    enable_snat: bool = True
    floating_ips: tuple[FloatingIp, ...] = ()
    routes: tuple[Route, ...] = ()
    # As `Router` has them.
    qos_policy_id: str | None = None
    floating_ip_policies: tuple[tuple[str, str], ...] = ()
    conntrack_helpers: tuple[tuple[str, str, int], ...] = ()
    _scopes: tuple[tuple[str, int, str], ...] = ()
    _ha: HaSeat | None = None
    _part: Part | None = None
    _gateway_dhcp: bool = False

    @property
    def ns_name(self) -> str:
        return (names.SNAT_NAMESPACE if self._is_snat_part else names.ROUTER_NAMESPACE) + self.id

    @property
    def _is_snat_part(self) -> bool:
        return bool(self._part and self._part.is_snat)

    @property
    def _is_routing_part(self) -> bool:
        return bool(self._part and not self._part.is_snat)

    @property
    def ports(self) -> tuple[RouterPort, ...]:
        return (*self.interfaces, self.gateway) if self.gateway else self.interfaces

    @property
    def _plugged_ports(self) -> tuple[RouterPort, ...]:
        """Extensions are not shown the HA port."""
        return (*self.ports, self._ha.port) if self._ha else self.ports


def resolve(
    router: Router,
    ports: Mapping[str, Port],
    networks: Mapping[str, Network],
    is_served: Callable[[Port], bool] = lambda port: True,
    ha: HaSeat | None = None,
) -> RouterInfo:
    def look_up(port_id: str | None, subnet_ids: tuple[str, ...] = ()) -> RouterPort | None:
        port = ports.get(port_id or "")
        if port is None or not is_served(port):
            return None
        return _router_port(port, networks[port.network], subnet_ids, port_id == router.gateway)

    return RouterInfo(
        id=router.id,
        project_id=router.project_id,
        interfaces=tuple(filter(None, (look_up(*interface) for interface in router.interfaces))),
        gateway=look_up(router.gateway),
        enable_snat=router.enable_snat,
        floating_ips=router.floating_ips,
        routes=router.routes,
        qos_policy_id=router.qos_policy_id,
        floating_ip_policies=router.floating_ip_policies,
        conntrack_helpers=router.conntrack_helpers,
        _scopes=router.scopes,
        _ha=ha,
        _gateway_dhcp=router.gateway_dhcp,
    )


def seat_of(member: HaMember, group: HaGroup, network: Network) -> HaSeat:
    port = RouterPort(
        id=member.port_id,
        network_id=network.id,
        mac_address=member.mac_address,
        device=names.router_device(member.port_id, names.HA),
        mtu=network.mtu,
        addresses=(member.address,),
        cidrs=(),
    )
    return HaSeat(member.host, port, group)


# Every change of a router looks up all of its ports again.
@functools.lru_cache(maxsize=512)
def _router_port(port: Port, network: Network, subnet_ids: tuple[str, ...], is_gateway: bool) -> RouterPort:
    placed = [(address, subnet) for address in port.fixed_ips if (subnet := network.subnet_of(address))]
    addresses = [ip_interface((address, subnet.cidr.prefixlen)) for address, subnet in placed]
    # A subnet whose gateway is a link-local address holds none of the port's.
    addresses += [
        ip_interface((ip, _LINK_LOCAL_LENGTH))
        for ip in port.fixed_ips
        if ip.version == 6 and ip.is_link_local
    ]
    held = {subnet.id for _, subnet in placed}.union(subnet_ids)
    own = tuple(subnet for subnet in network.subnets if subnet.id in held)
    # Floating IPs and their neighbours may be on any subnet of the external segment.
    reached = (
        [subnet for subnet in network.subnets if subnet.segment in (None, port.segment)]
        if is_gateway
        else own
    )
    return RouterPort(
        id=port.id,
        network_id=network.id,
        mac_address=port.mac_address,
        device=names.router_device(port.id, names.GATEWAY if is_gateway else names.INTERFACE),
        mtu=network.mtu,
        addresses=tuple(dict.fromkeys(addresses)),
        cidrs=tuple(subnet.cidr for subnet in reached),
        _subnets=own,
    )
