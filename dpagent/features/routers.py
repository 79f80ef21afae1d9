"""The routers that the model puts on this host, as far as it can serve them."""

from collections.abc import Iterable

from dpagent.features.base import Feature, Outline
from dpagent.l3.render import render
from dpagent.model.resources import Port, Router
from dpagent.model.routers import RouterInfo, resolve, seat_of
from dpagent.model.share import Kind, LocalRouter, PortState, Verdict
from dpagent.model.view import Changed


class Routers(Feature[LocalRouter]):
    kind = Kind.ROUTER
    noun = "router"

    def stale(self, changed: Changed) -> Iterable[str]:
        others = self.values.keys() - changed.routers if changed.ports else ()
        return changed.routers.union(
            name for name in others if not changed.ports.isdisjoint(self.view.store.routers[name].port_ids)
        )

    def value(self, name: str) -> LocalRouter | None:
        router = self.view.store.routers.get(name)
        if router is None or not router.runs_on(self.view.locality.host):
            return None
        return LocalRouter(*self._serve(router), router.floating_ips, bool(router.ha))

    def _serve(self, router: Router) -> tuple[RouterInfo | None, Verdict | None]:
        store, locality = self.view.store, self.view.locality
        if router.problem:
            return None, Verdict(PortState.ERROR, router.problem)
        if not self.settings.routing:
            return None, Verdict(PortState.UNSERVED, "services lacks l3 on this host")
        obstacle = None

        def is_served(port: Port) -> bool:
            nonlocal obstacle
            segments = store.networks[port.network].segments_for(port)
            if locality.first_served(segments):
                return True
            what = "its gateway" if port.id == router.gateway else f"its interface on network {port.network}"
            obstacle = Verdict(PortState.UNSERVED, f"{what}: {locality.uplink(segments[0]).problem}")
            return False

        seat = None
        if router.ha:
            # It must not run as a plain router meanwhile, beside the master.
            if not (member := router.ha.member_on(locality.host)) or member.port_id not in store.ports:
                return None, Verdict(PortState.WAITING, "it has no HA port here yet")
            if not is_served(store.ports[member.port_id]):
                return None, obstacle
            seat = seat_of(member, router.ha, store.networks[router.ha.network_id])
        info = resolve(router, store.ports, store.networks, is_served, seat)
        return info, obstacle

    def own_ports(self, value: LocalRouter) -> Iterable[str]:
        return [port.id for port in value.info._plugged_ports] if value.info else ()

    def outline(self, value: LocalRouter) -> Outline:
        routing = self.settings.routing
        return Outline(
            value.info and routing and render(value.info, routing, {}, is_held=False), value.obstacle
        )
