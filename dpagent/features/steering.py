"""For each distributed router: which packets this host's part gets, and its floating IPs on the wire."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from typing import NamedTuple

from dpagent.features.base import Feature
from dpagent.model import router_parts
from dpagent.model.resources import Distribution, Prefix, Router, probing_mac
from dpagent.model.routers import RouterInfo
from dpagent.model.share import Kind, LocalRouter
from dpagent.model.view import Changed
from dpagent.ovs.flow import Flow
from dpagent.ovs.pipeline import floating, layout, steering
from dpagent.ovs.pipeline.floating import Consent, Gateway, Outside
from dpagent.ovs.pipeline.steering import Link, Paths


class Steered(NamedTuple):
    paths: Paths
    outside: Outside | None
    consents: tuple[Consent, ...]


def _routes(whole: RouterInfo, links: Mapping[str, Link]) -> dict[Prefix, Link | None]:
    connected = {cidr: links.get(port.id) for port in whole.interfaces for cidr in port.cidrs}
    routes: dict[Prefix, Link | None] = {}
    for destination, nexthop in whole.routes:
        through = next((link for cidr, link in connected.items() if nexthop in cidr), None)
        routes[destination] = routes.get(destination) or through
    return routes | dict.fromkeys(whole.gateway.cidrs if whole.gateway else ()) | connected


class Steering(Feature[Steered]):
    kind = Kind.STEERING
    tables = layout.STEER, layout.TO_SNAT, layout.REROUTE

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
        beyond_here = set(router.floating_ips).difference(local.parts[0].floating_ips)
        central = sorted(
            (each.address for each in beyond_here if not (spread.is_scheduled and each.fixed_ip)), key=int
        )
        paths = Paths(
            tuple(links.values()),
            tuple(_routes(whole, links).items()),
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
        for each, guest in router_parts.with_guests(router, self.view):
            facing = (
                port.id for port in whole.interfaces if any(each.fixed_ip in cidr for cidr in port.cidrs)
            )
            if (gateway or guest.host == host) and (port_id := next(facing, "")) in links:
                yield Consent(
                    each.address,
                    links[port_id].local_vlan,
                    probing_mac(port_id, host),
                    guest.mac_address,
                    guest.host == host,
                    whole.gateway is not None,
                    gateway,
                )

    def flows(self, value: Steered) -> Iterable[Flow]:
        return chain(
            steering.steer(value.paths),
            steering.reroute(value.paths),
            floating.outside(value.outside) if value.outside else (),
            *map(floating.consent, value.consents),
        )
