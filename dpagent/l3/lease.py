"""What a provider's DHCP server has leased to a gateway, and what of it the router may use. Pure."""

import dataclasses
from ipaddress import IPv4Address, IPv4Interface, IPv4Network
from typing import NamedTuple

from dpagent.model.resources import Subnet
from dpagent.model.routers import RouterInfo
from dpagent.model.share import PortState, Verdict
from dpagent.privileged.udhcpc import GRANTED, REVOKED

# udhcpc renews as if a shorter lease had the first length, and one of no stated length the second.
_SHORTEST_SECONDS, _USUAL_SECONDS = 122, 3600
_LONGEST_SECONDS = 2**32
_SHORTEST_PREFIX = 8
_NO_HOSTS = [IPv4Network(each) for each in ("0.0.0.0/8", "127.0.0.0/8", "169.254.0.0/16", "224.0.0.0/3")]


class Lease(NamedTuple):
    address: IPv4Interface
    router: IPv4Address | None
    server: IPv4Address | None
    # In seconds since the boot.
    end: float


def parse(note: str, boot_id: str, now: float) -> Lease | Verdict:
    """The lease in the client's file, or why there is none, in words that follow "has no address:"."""
    event, boot, *fields = [*note.strip().split(","), ""][:8]
    if boot != boot_id or event not in (GRANTED, REVOKED):
        return Verdict(PortState.WAITING, "no DHCP server has given it one yet")
    if event == REVOKED:
        return Verdict(PortState.WAITING, "the DHCP server has taken its lease back")
    try:
        since, address, mask, router, server, seconds = fields
        lease = Lease(
            IPv4Interface(f"{address}/{mask or 32}"),
            IPv4Address(router) if router else None,
            IPv4Address(server) if server else None,
            float(since) + min(max(int(seconds or _USUAL_SECONDS), _SHORTEST_SECONDS), _LONGEST_SECONDS),
        )
    except ValueError:
        return Verdict(PortState.ERROR, "the DHCP server's answer is malformed")
    if not now < lease.end:
        return Verdict(
            PortState.WAITING, f"its lease of {lease.address} has ended, and no DHCP server answers"
        )
    return lease


def objection(lease: Lease, router: RouterInfo) -> str | None:
    """Why the router must not use it. A provider must not draw the traffic of the site's own subnets."""
    own, network = lease.address.ip, lease.address.network
    inside = [cidr for port in router.interfaces for cidr in port.cidrs if isinstance(cidr, IPv4Network)]
    ends = (network.network_address, network.broadcast_address) if network.num_addresses > 2 else ()
    if network.prefixlen < _SHORTEST_PREFIX:
        return f"its prefix is shorter than /{_SHORTEST_PREFIX}"
    if own in ends or any(map(network.overlaps, _NO_HOSTS)):
        return "that is not a usable address"
    if overlapped := next(filter(network.overlaps, inside), None):
        return f"it overlaps the router's subnet {overlapped}"
    if (hop := lease.router) and (hop in (own, *ends) or any(hop in cidr for cidr in (*_NO_HOSTS, *inside))):
        return f"{hop} can't be its next hop"
    return None


def with_lease(router: RouterInfo, lease: Lease | None) -> RouterInfo:
    """With none, the gateway reaches nothing over IPv4, since nothing could be translated."""
    if not (gateway := router.gateway):
        return router
    if not lease:
        cidrs = tuple(cidr for cidr in gateway.cidrs if cidr.version == 6)
        return dataclasses.replace(router, gateway=dataclasses.replace(gateway, cidrs=cidrs))
    address, inside = lease.address, [cidr for port in router.interfaces for cidr in port.cidrs]
    if any(
        isinstance(to, IPv4Network) and to.prefixlen and to.overlaps(address.network)
        for to, via in router.routes
        if any(via in cidr for cidr in inside)
    ):
        # The provider's prefix would take over from a route that leads inside, as into a VPN.
        address = IPv4Interface(address.ip)
    leased = dataclasses.replace(
        gateway,
        addresses=(address, *gateway.addresses),
        cidrs=tuple(dict.fromkeys((address.network, *gateway.cidrs))),
        _subnets=(Subnet("", address.network, lease.router), *gateway._subnets),
    )
    return dataclasses.replace(router, gateway=leased)
