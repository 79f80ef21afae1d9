"""A router's routing table. Pure."""

import functools
from collections.abc import Container, Iterable, Mapping, Sequence

from dpagent.common.sequences import Mapped
from dpagent.host.namespace import Routes
from dpagent.l3 import nftables
from dpagent.model.resources import Address, Route
from dpagent.model.routers import RouterInfo

_EVERYWHERE = {4: "0.0.0.0/0", 6: "::/0"}

_Hop = tuple[str | None, str]
_Table = dict[str, tuple[_Hop, ...]]
# A destination with its next hop, or else with why that can't be one. None for another part's route.
_Placed = tuple[str, _Hop | str] | None


class RouteTable:
    """For one version of a router after another. It looks for the next hops of new routes only."""

    def __init__(self) -> None:
        self._own = Mapped[Route, _Placed]()
        self._of_extensions: dict[str, Mapped[Sequence[str], _Placed]] = {}

    def routes(
        self, router: RouterInfo, ipv6_gateway: Address | None, added: Mapping[str, Sequence[Sequence[str]]]
    ) -> tuple[Routes, list[str]]:
        """`added` has each extension's routes. It also returns why some routes are skipped."""
        routes, problems = _implied(router, ipv6_gateway), list[str]()
        connected = {str(cidr) for port in router.ports for cidr in port.cidrs}
        hop_to, context = (
            functools.cache(functools.partial(_hop, router)),
            (router.ports, router._is_routing_part),
        )

        def place(route: Route) -> _Placed:
            return (str(route.destination), hop) if (hop := hop_to(route.nexthop)) else None

        def place_texts(pair: Sequence[str]) -> _Placed:
            return place(Route(nftables.prefix(pair[0]), nftables.address(pair[1])))

        routes |= _gathered(self._own(place, router.routes, context), connected, "the", problems)
        self._of_extensions = {name: self._of_extensions.get(name) or Mapped(tuple) for name in sorted(added)}
        for name, memo in self._of_extensions.items():
            placed = memo(place_texts, added[name], context)
            routes |= _gathered(placed, connected | routes.keys(), f"extension {name}'s", problems)
        return routes, problems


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


def _hop(router: RouterInfo, nexthop: Address) -> _Hop | str | None:
    port = next((port for port in router.ports if any(nexthop in cidr for cidr in port.cidrs)), None)
    if port is None and router._is_routing_part:
        # It leads outside, so it is the SNAT part's.
        return None
    if port is None or any(nexthop == own.ip for own in port.addresses):
        return f"{nexthop} is not a neighbour here"
    return str(nexthop), port.device


def _gathered(placed: Iterable[_Placed], taken: Container[str], whose: str, problems: list[str]) -> _Table:
    routes: _Table = {}
    for destination, hop in filter(None, placed):
        if destination in taken:
            problems.append(f"{whose} route to {destination} is skipped: the router has another")
        elif isinstance(hop, str):
            problems.append(f"{whose} route to {destination} is skipped: {hop}")
        elif destination in routes:
            routes[destination] = tuple(sorted({*routes[destination], hop}, key=str))
        else:
            routes[destination] = (hop,)
    return routes
