"""A router's routing table. Pure."""

import functools
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from ipaddress import ip_address

from dpagent.common.sequences import Mapped
from dpagent.host.namespace import Routes
from dpagent.model.resources import Address, Route
from dpagent.model.routers import RouterInfo

_EVERYWHERE = {4: "0.0.0.0/0", 6: "::/0"}

_Hop = tuple[str | None, str]
_Table = dict[str, tuple[_Hop, ...]]


class RouteTable:
    """For one version of a router after another. It spells out new routes only."""

    def __init__(self) -> None:
        self._own = Mapped[Route, tuple[str, str]]()

    def routes(
        self, router: RouterInfo, ipv6_gateway: Address | None, added: Mapping[str, Sequence[Sequence[str]]]
    ) -> tuple[Routes, list[str]]:
        """`added` has each extension's routes. It also returns why some routes are skipped."""
        routes, problems = _implied(router, ipv6_gateway), list[str]()
        connected = {str(cidr) for port in router.ports for cidr in port.cidrs}
        hop_to = functools.cache(functools.partial(_hop, router))
        routes |= _gathered(self._own(_spelt, router.routes), hop_to, connected, "the", problems)
        for name in sorted(added):
            routes |= _gathered(
                added[name], hop_to, connected | routes.keys(), f"extension {name}'s", problems
            )
        return routes, problems


def _spelt(route: Route) -> tuple[str, str]:
    return str(route.destination), str(route.nexthop)


def _implied(router: RouterInfo, ipv6_gateway: Address | None) -> _Table:
    """Those that follow from the router's ports, and that the kernel does not add by itself."""
    routes: _Table = {}
    for port in router.ports:
        of_addresses = {address.network for address in port.addresses}
        routes |= {str(cidr): ((None, port.device),) for cidr in port.cidrs if cidr not in of_addresses}
    if gateway := router.gateway:
        for subnet in gateway._subnets:
            if subnet.gateway_ip:
                routes.setdefault(
                    _EVERYWHERE[subnet.cidr.version], ((str(subnet.gateway_ip), gateway.device),)
                )
        if ipv6_gateway:
            routes.setdefault(_EVERYWHERE[6], ((str(ipv6_gateway), gateway.device),))
    return routes


def _hop(router: RouterInfo, text: str) -> _Hop | str | None:
    """Or why that address can't be one. None if it is for another part of the router."""
    nexthop = ip_address(text)
    port = next((port for port in router.ports if any(nexthop in cidr for cidr in port.cidrs)), None)
    if port is None and router._is_routing_part:
        # It leads outside, so it is the SNAT part's.
        return None
    if port is None or any(nexthop == own.ip for own in port.addresses):
        return f"{nexthop} is not a neighbour here"
    return text, port.device


def _gathered(
    wanted: Iterable[Sequence[str]],
    hop_to: Callable[[str], _Hop | str | None],
    taken: Container[str],
    whose: str,
    problems: list[str],
) -> _Table:
    routes: _Table = {}
    for destination, nexthop in wanted:
        if (hop := hop_to(nexthop)) is None:
            continue
        if destination in taken:
            problems.append(f"{whose} route to {destination} is skipped: the router has another")
        elif isinstance(hop, str):
            problems.append(f"{whose} route to {destination} is skipped: {hop}")
        elif destination in routes:
            routes[destination] = tuple(sorted({*routes[destination], hop}, key=str))
        else:
            routes[destination] = (hop,)
    return routes
