"""What keepalived and the agent need to know of an HA router. Pure."""

from ipaddress import IPv4Address
from typing import NamedTuple

from dpagent.host.namespace import Addresses, Routes
from dpagent.l3.settings import HaIntervals
from dpagent.model.resources import LOWEST_IPV6_MTU, link_local_of, probing_mac
from dpagent.model.routers import HaSeat, RouterInfo, RouterPort
from dpagent.privileged.ha import Vrrp

# Neutron's agents all have one priority. Among our own, the hosts that are listed first get to start.
_NEUTRONS_PRIORITY, _FIRST_PRIORITY, _PRIORITY_STEP = 50, 170, 8


class Probe(NamedTuple):
    """An ARP request for `address`."""

    device: str
    from_mac: str
    address: IPv4Address
    # If it is known beforehand.
    to_mac: str | None = None


class HaPlan(NamedTuple):
    vrrp: Vrrp
    peers: tuple[Probe, ...]
    # For the router's next hop outside, and for one of its own addresses, which only a master answers for.
    gateway: Probe | None
    itself: Probe | None
    seconds_between_checks: float
    # The longest that a standby waits for a silent master.
    seconds_to_take_over: float


def shared_addresses(router: RouterInfo, addresses: Addresses) -> dict[str, tuple[str, ...]]:
    """Those of the master. Each device's subnets come before its single addresses."""
    return {
        port.device: (
            *sorted(addresses[port.device], key=lambda each: int(each.partition("/")[2])),
            *([f"{link_local_of(port.mac_address)}/64"] if port.mtu >= LOWEST_IPV6_MTU else []),
        )
        for port in router.ports
    }


def plan(
    router: RouterInfo, seat: HaSeat, addresses: Addresses, routes: Routes, intervals: HaIntervals
) -> HaPlan:
    own, group = seat.port, seat.group
    peers = [member for member in group.members if member.host != seat.host]
    rank = [member.host for member in group.members].index(seat.host)
    vrrp = Vrrp(
        own.device,
        str(own.addresses[0]),
        tuple((str(peer.address.ip), peer.mac_address) for peer in peers),
        group.vr_id,
        _NEUTRONS_PRIORITY if group.vr_id else _FIRST_PRIORITY - rank * _PRIORITY_STEP,
        shared_addresses(router, addresses),
        {destination: tuple(hops) for destination, hops in routes.items()},
    )

    def probe(port: RouterPort, address: object) -> Probe:
        return Probe(port.device, probing_mac(port.id, seat.host), IPv4Address(address))

    outside = router.gateway
    next_hops = (via for via, device in routes.get("0.0.0.0/0", ()) if outside and device == outside.device)
    held = ((port, each.ip) for port in router.ports for each in port.addresses if each.version == 4)
    return HaPlan(
        vrrp,
        tuple(Probe(own.device, own.mac_address, peer.address.ip, peer.mac_address) for peer in peers),
        next((probe(outside, via) for via in next_hops if outside), None),
        next((probe(*each) for each in held), None),
        intervals.checks,
        4 * intervals.adverts if group.vr_id else 1,
    )
