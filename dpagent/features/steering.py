"""For each distributed router: which packets this host's part gets, and its floating IPs on the wire."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from typing import Any, NamedTuple

from dpagent.common.sequences import Mapped, middles
from dpagent.features.base import Feature, FeatureSettings
from dpagent.model import router_parts
from dpagent.model.resources import Distribution, Prefix, Route, Router, probing_mac
from dpagent.model.routers import RouterInfo
from dpagent.model.share import Kind, LocalRouter
from dpagent.model.view import Changed, HostView
from dpagent.ovs.flow import Flow
from dpagent.ovs.pipeline import floating, layout, steering
from dpagent.ovs.pipeline.floating import Consent, Gateway, Outside
from dpagent.ovs.pipeline.steering import Link, Paths


class Steered(NamedTuple):
    paths: Paths
    outside: Outside | None
    consents: tuple[Consent, ...]


# A prefix, under a key that is quicker to hash, with the link that leads to it.
_Way = tuple[str, tuple[Prefix, Link | None]]


def _routes(
    whole: RouterInfo, links: Mapping[str, Link], memo: Mapped[Route, _Way]
) -> tuple[tuple[Prefix, Link | None], ...]:
    connected = {cidr: links.get(port.id) for port in whole.interfaces for cidr in port.cidrs}

    def way(route: Route) -> _Way:
        through = next((link for cidr, link in connected.items() if route.nexthop in cidr), None)
        return str(route.destination), (route.destination, through)

    routes: dict[str, tuple[Prefix, Link | None]] = {}
    for key, route in memo(way, whole.routes, connected):
        if key not in routes or not routes[key][1]:
            routes[key] = route
    direct = dict.fromkeys(whole.gateway.cidrs if whole.gateway else ()) | connected
    return tuple((routes | {str(cidr): (cidr, link) for cidr, link in direct.items()}).values())


def _lists(value: Steered) -> tuple[tuple[Any, ...], ...]:
    """Those that may be long. Each item has flows of its own, whatever the others are."""
    paths, outside = value.paths, value.outside
    on_the_wire = (outside.served, outside.muted) if outside else ((), ())
    return paths.routes, paths.snat_addresses, paths.floating_sources, *on_the_wire, value.consents


def _with_lists(value: Steered, lists: Iterable[Any]) -> Steered:
    routes, snat_addresses, sources, served, muted, consents = lists
    return Steered(
        value.paths._replace(routes=routes, snat_addresses=snat_addresses, floating_sources=sources),
        value.outside and value.outside._replace(served=served, muted=muted),
        consents,
    )


class Steering(Feature[Steered]):
    kind = Kind.STEERING
    tables = layout.STEER, layout.TO_SNAT, layout.REROUTE

    def __init__(self, view: HostView, settings: FeatureSettings) -> None:
        super().__init__(view, settings)
        # By router.
        self._ways: dict[str, Mapped[Route, _Way]] = {}

    def stale(self, changed: Changed) -> Iterable[str]:
        view = self.view
        rewired = (side.port for change in changed.values[Kind.PORT] for side in change.sides)
        edited = filter(None, map(view.store.ports.get, changed.ports)) if self.values else ()
        owners = {port.device_id for port in chain(rewired, edited) if port.device_owner}
        routers = owners & view.store.routers.keys() | {change.id for change in changed.values[Kind.ROUTER]}
        with_other_guests = (
            name
            for name in (self.values.keys() - changed.routers if changed.ports else ())
            if self._rests_on(view.store.routers[name], changed.ports)
        )
        return routers.union(changed.routers, with_other_guests)

    def _rests_on(self, router: Router, port_ids: set[str]) -> bool:
        spread = router.distribution or Distribution()
        return not port_ids.isdisjoint(
            [*router.port_ids, spread.agent_gateway, *(each.port_id for each in router.floating_ips)]
        )

    def value(self, name: str) -> Steered | None:
        view, router = self.view, self.view.store.routers.get(name)
        local: LocalRouter | None = view.values[Kind.ROUTER].get(name)
        ways = self._ways.pop(name, None) or Mapped()
        if not (router and (spread := router.distribution) and local and (whole := local.info)):
            return None
        twins = {name: view.store.ports.get(twin) for name, twin in spread.snat_ports}
        links = {
            port.id: Link(
                wired.local_vlan, wired.number, port.mac_address, twin.mac_address if twin else None
            )
            for port in whole.interfaces
            if (wired := view.local_ports.get(port.id))
            for twin in [twins.get(port.id)]
        }
        if not links:
            return None
        routing, gateway = self.settings.routing, view.store.ports.get(router.gateway or "")
        metadata = (routing.metadata_address, routing.metadata_address_v6) if routing else ()
        # In a model file the SNAT part holds every floating IP, and can't reach one from the outside.
        served_here = {each.id for each in local.parts[0].floating_ips}
        central = [
            each.address
            for each in router.floating_ips
            if each.id not in served_here and not (spread.is_scheduled and each.fixed_ip)
        ]
        self._ways[name] = ways
        paths = Paths(
            tuple(links.values()),
            _routes(whole, links, ways),
            tuple(filter(None, metadata)),
            (*(gateway.fixed_ips if gateway else ()), *central),
            tuple(each.fixed_ip for each in local.parts[0].floating_ips if each.fixed_ip),
            name in view.stateful_routers,
        )
        consents = () if spread.is_scheduled else tuple(self._consents(router, whole, links))
        return Steered(paths, self._outside(local.parts[0], spread), consents)

    def _outside(self, part: RouterInfo, spread: Distribution) -> Outside | None:
        view, host = self.view, self.view.locality.host
        if not (part.gateway and part._part and (wired := view.local_ports.get(part.gateway.id))):
            return None
        own, agent_gateway = (
            probing_mac(part.gateway.id, host),
            view.store.ports.get(spread.agent_gateway or ""),
        )
        return Outside(
            wired.local_vlan,
            part.gateway.mac_address,
            own,
            agent_gateway.mac_address if agent_gateway else own,
            tuple(ip for ip in (agent_gateway.fixed_ips if agent_gateway else ()) if ip.version == 4),
            tuple(address for address, _ in part._part.places),
            tuple(address for address, place in part._part.places if place != host),
        )

    def _consents(self, router: Router, whole: RouterInfo, links: Mapping[str, Link]) -> Iterator[Consent]:
        host, wired = self.view.locality.host, self.view.local_ports.get(router.gateway or "")
        gateway = Gateway(wired.local_vlan, wired.number, wired.port.mac_address) if wired else None
        # By network: each subnet with the VLAN and the probing MAC of the router's port on it.
        subnets = defaultdict[str, list[tuple[Prefix, int, str]]](list)
        for port in (port for port in whole.interfaces if port.id in links):
            way_in = links[port.id].local_vlan, probing_mac(port.id, host)
            subnets[port.network_id] += [(cidr, *way_in) for cidr in port.cidrs]
        reaches_outside = whole.gateway is not None
        for each, guest in router_parts.with_guests(router, self.view):
            is_here = guest.host == host
            for cidr, vlan, mac in subnets[guest.network] if gateway or is_here else ():
                if each.fixed_ip in cidr:
                    yield Consent(
                        each.address, vlan, mac, guest.mac_address, is_here, reaches_outside, gateway
                    )

    def flows(self, value: Steered) -> Iterable[Flow]:
        return chain(
            steering.steer(value.paths),
            steering.reroute(value.paths),
            floating.outside(value.outside) if value.outside else (),
            *map(floating.consent, value.consents),
        )

    def amendment(self, old: Steered, new: Steered) -> tuple[Iterable[Flow], Iterable[Flow]] | None:
        gone, came = zip(*map(middles, _lists(old), _lists(new)), strict=True)
        if _with_lists(old, gone) != _with_lists(new, gone):
            return None
        return self.flows(_with_lists(old, gone)), self.flows(_with_lists(new, came))
