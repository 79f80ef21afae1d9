"""The routers that the model puts on this host, as far as it can serve them."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from dpagent.common.names import ROUTER_NAMESPACE, SNAT_NAMESPACE
from dpagent.features.base import Feature, FeatureSettings, Outline
from dpagent.model import router_parts
from dpagent.model.resources import Distribution, Port, Router
from dpagent.model.routers import HaSeat, RouterInfo, resolve, seat_of
from dpagent.model.share import Kind, LocalRouter, PortState, Verdict
from dpagent.model.view import Changed, HostView


def _ports_that_matter(router: Router) -> Iterator[str]:
    yield from router.port_ids
    yield from (each.port_id for each in router.floating_ips if router.distribution and each.port_id)


class Routers(Feature[LocalRouter]):
    kind = Kind.ROUTER
    noun = "router"

    def __init__(self, view: HostView, settings: FeatureSettings) -> None:
        super().__init__(view, settings)
        # The ports that are bound here, as they were last seen, and their ids by network.
        self._bound: dict[str, Port] = {}
        self._bound_on: defaultdict[str, set[str]] = defaultdict(set)

    def stale(self, changed: Changed) -> Iterable[str]:
        store = self.view.store
        others = self.values.keys() - changed.routers if changed.ports else ()
        own = (
            name for name in others if not changed.ports.isdisjoint(_ports_that_matter(store.routers[name]))
        )
        services = (
            store.ports[name]
            for network_id in self._follow_bindings(changed.ports)
            for name in self.view.neighbours_on(network_id).service_ports
        )
        return changed.routers.union(own, (port.device_id for port in services if port.is_distributed))

    def _follow_bindings(self, port_ids: Iterable[str]) -> set[str]:
        """Returns the networks whose ports on this host have changed."""
        networks = set()
        for name in port_ids:
            if old := self._bound.pop(name, None):
                self._bound_on[old.network].remove(name)
                networks.add(old.network)
            if (port := self.view.store.ports.get(name)) and self._is_bound_here(port):
                self._bound[name] = port
                self._bound_on[port.network].add(name)
                networks.add(port.network)
        for name in networks:
            if not self._bound_on[name]:
                del self._bound_on[name]
        return networks & self.view.store.networks.keys()

    def _is_bound_here(self, port: Port) -> bool:
        return self.view.locality.host in (port.host, *port.other_hosts)

    def _is_used_here(self, router: Router) -> bool:
        store = self.view.store
        for interface in router.interfaces:
            network = store.networks[store.ports[interface.port_id].network]
            cidrs = [subnet.cidr for subnet in network.subnets if subnet.id in interface.subnet_ids]
            for port in map(self._bound.__getitem__, self._bound_on.get(network.id, ())):
                if not port.fixed_ips or any(ip in cidr for ip in port.fixed_ips for cidr in cidrs):
                    return True
        return False

    def value(self, name: str) -> LocalRouter | None:
        if (router := self.view.store.routers.get(name)) is None:
            return None
        spread, is_its_host = router.distribution, router.runs_on(self.view.locality.host)
        if not (is_its_host or (spread and (spread.is_scheduled or self._is_used_here(router)))):
            return None
        return self._distributed(router, spread) if spread else self._plain(router)

    def _plain(self, router: Router) -> LocalRouter:
        duties, is_ha = {ROUTER_NAMESPACE + router.id: router.floating_ips}, bool(router.ha)
        seat, obstacle = self._seat(router)
        if obstacle := self._refusal(router) or obstacle:
            return LocalRouter(None, obstacle, duties, is_ha)
        info = self._resolve(router, seat)
        return LocalRouter(info, self._unserved(router, router.gateway), duties, is_ha, (info,))

    def _distributed(self, router: Router, spread: Distribution) -> LocalRouter:
        host, ports = self.view.locality.host, self.view.store.ports
        has_snat = bool(router.gateway and router.runs_on(host))
        placed = router_parts.with_guests(router, self.view)
        own = [each for each in placed if self._is_bound_here(each.guest)]
        whole = self._resolve(router, None)
        # In a model file, the SNAT host steps in for a host that lacks the external network.
        is_responsible = whole.gateway or spread.is_scheduled
        duties = {
            ROUTER_NAMESPACE + router.id: tuple(
                each for each, guest in own if guest.host == host and is_responsible
            )
        }
        needs_gateway = has_snat or any(duties.values())
        obstacle = self._unserved(router, router.gateway if needs_gateway else None)
        parts = [router_parts.routing_part(whole, ports.get(spread.outside_port or ""), own)]
        if has_snat:
            seat, unseated = self._seat(router)
            snat = router_parts.snat_part(whole, spread, ports, placed, seat)
            on_guests_hosts = {each.id for each, _ in placed}
            duties[SNAT_NAMESPACE + router.id] = tuple(
                each for each in snat.floating_ips if each.id not in on_guests_hosts
            )
            parts += [] if unseated else [snat]
            obstacle = unseated or obstacle
        snat_hosts = self._snat_hosts(router, spread)
        if refusal := self._refusal(router):
            return LocalRouter(None, refusal, duties, has_snat and bool(router.ha), (), snat_hosts)
        return LocalRouter(whole, obstacle, duties, has_snat and bool(router.ha), tuple(parts), snat_hosts)

    def _snat_hosts(self, router: Router, spread: Distribution) -> tuple[str, ...]:
        if not router.gateway:
            return ()
        if router.ha and not spread.is_scheduled:
            return tuple(member.host for member in router.ha.members)
        # Neutron binds the gateway's port to the master.
        gateway = self.view.store.ports.get(router.gateway)
        return tuple(filter(None, [gateway.host if gateway else router.host]))

    def _refusal(self, router: Router) -> Verdict | None:
        if router.problem:
            return Verdict(PortState.ERROR, router.problem)
        return (
            None if self.settings.routing else Verdict(PortState.UNSERVED, "services lacks l3 on this host")
        )

    def _is_served(self, port: Port) -> bool:
        return self.view.locality.serves(self.view.store.networks[port.network], port)

    def _unserved(self, router: Router, last_port: str | None) -> Verdict | None:
        """Why this host can't serve that port, or one of the router's interfaces."""
        store = self.view.store
        for name in reversed([*(each.port_id for each in router.interfaces), last_port or ""]):
            if (port := store.ports.get(name)) and not self._is_served(port):
                uplink = self.view.locality.uplink(store.networks[port.network].segments_for(port)[0])
                what = "its gateway" if name == router.gateway else f"its interface on network {port.network}"
                return Verdict(PortState.UNSERVED, f"{what}: {uplink.problem}")
        return None

    def _seat(self, router: Router) -> tuple[HaSeat | None, Verdict | None]:
        """Without its seat, an HA router must not run at all: it would be a plain one beside the master."""
        store = self.view.store
        if not router.ha:
            return None, None
        if not (member := router.ha.member_on(self.view.locality.host)) or member.port_id not in store.ports:
            return None, Verdict(PortState.WAITING, "it has no HA port here yet")
        if not self._is_served(store.ports[member.port_id]):
            return None, self._unserved(router, member.port_id)
        return seat_of(member, router.ha, store.networks[router.ha.network_id]), None

    def _resolve(self, router: Router, seat: HaSeat | None) -> RouterInfo:
        return resolve(router, self.view.store.ports, self.view.store.networks, self._is_served, seat)

    def own_ports(self, value: LocalRouter) -> Iterable[str]:
        return [port.id for part in value.parts for port in part._plugged_ports]

    def outline(self, value: LocalRouter) -> Outline:
        routing = self.settings.routing
        from dpagent.l3.render import render

        renderings = [render(part, routing, {}, is_held=False) for part in value.parts if routing]
        return Outline((renderings, value.snat_hosts), value.obstacle, value.placement)
