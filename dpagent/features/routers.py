"""The routers that the model puts on this host, as far as it can serve them."""

from collections.abc import Iterable

from dpagent.features.base import Feature, Outline
from dpagent.l3.render import render
from dpagent.model.resources import Port, Router
from dpagent.model.routers import resolve
from dpagent.model.share import Kind, LocalRouter, PortState, Verdict
from dpagent.model.view import Changed


class Routers(Feature[LocalRouter]):
    kind = Kind.ROUTER
    noun = "router"

    def stale(self, changed: Changed) -> Iterable[str]:
        def has_changed_port(router: Router) -> bool:
            return router.gateway in changed.ports or any(
                interface.port_id in changed.ports for interface in router.interfaces
            )

        others = self.values.keys() - changed.routers if changed.ports else ()
        return changed.routers.union(
            name for name in others if has_changed_port(self.view.store.routers[name])
        )

    def value(self, name: str) -> LocalRouter | None:
        store, locality = self.view.store, self.view.locality
        router = store.routers.get(name)
        if router is None or not router.runs_on(locality.host):
            return None
        if router.ha:
            return LocalRouter(None, Verdict(PortState.ERROR, "HA routers are not run"), router.floating_ips)
        if router.problem:
            return LocalRouter(None, Verdict(PortState.ERROR, router.problem), router.floating_ips)
        if not self.settings.routing:
            return LocalRouter(
                None, Verdict(PortState.UNSERVED, "services lacks l3 on this host"), router.floating_ips
            )
        obstacle = None

        def is_served(port: Port) -> bool:
            nonlocal obstacle
            segments = store.networks[port.network].segments_for(port)
            if locality.first_served(segments):
                return True
            what = "its gateway" if port.id == router.gateway else f"its interface on network {port.network}"
            obstacle = Verdict(PortState.UNSERVED, f"{what}: {locality.uplink(segments[0]).problem}")
            return False

        info = resolve(router, store.ports, store.networks, is_served)
        return LocalRouter(info, obstacle, router.floating_ips)

    def own_ports(self, value: LocalRouter) -> Iterable[str]:
        return [port.id for port in value.info.ports] if value.info else ()

    def outline(self, value: LocalRouter) -> Outline:
        routing = self.settings.routing
        return Outline(
            value.info and routing and render(value.info, routing, {}, is_held=False), value.obstacle
        )
