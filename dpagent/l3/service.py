"""Keeping a namespace for each router that the model puts on this host."""

from collections.abc import Callable, Container, Iterator, Mapping
from pathlib import Path

from dpagent.host.hosted import check
from dpagent.host.listeners import Listeners
from dpagent.host.namespace import ids_on_host
from dpagent.host.reconciler import Reconciler
from dpagent.l3.render import RouterSettings
from dpagent.l3.router import HostedRouter
from dpagent.model.locality import Locality, Plug
from dpagent.model.resources import Port, Router
from dpagent.model.routers import RouterInfo, resolve
from dpagent.model.share import PortState, Verdict
from dpagent.model.store import Delta, Store
from dpagent.privileged.router import KIND


class RouterService(Reconciler[HostedRouter]):
    """With no settings, this host serves no router."""

    def __init__(
        self,
        store: Store,
        state_path: Path,
        settings: RouterSettings | None,
        listeners: Listeners,
        adopts: bool,
        wake: Callable[[], None],
    ) -> None:
        super().__init__(
            "routers",
            lambda name: HostedRouter(name, state_path, settings or RouterSettings(), listeners, wake),
            lambda: ids_on_host(KIND, state_path),
            check,
            wake,
        )
        self.routers = self.resources
        # Whether the source has said which routers there are.
        self.is_informed = False
        self._store = store
        self._settings = settings
        self._locality: Locality | None = None
        self._dirty: set[str] = set()
        # Why each router of this host is not served, in whole or in part.
        self._obstacles: dict[str, Verdict | None] = {}

    @property
    def is_idle(self) -> bool:
        return super().is_idle and all(router.is_settled for router in self.routers.values())

    def note(self, delta: Delta) -> None:
        self._dirty.update(change.id for change in delta.routers)
        if delta.networks or any(port.device_owner for change in delta.ports for port in change.sides):
            self._dirty.update(self._obstacles)

    def refresh(self, locality: Locality) -> None:
        """Call only when the model has all the routers."""
        if locality != self._locality:
            self._locality = locality
            self._dirty.update(self._store.routers)
        for router_id in sorted(self._dirty):
            self._obstacles.pop(router_id, None)
            router = self._store.routers.get(router_id)
            wanted = self._decide(router, locality) if router and router.host == locality.host else None
            if wanted != (self.routers[router_id].wanted if router_id in self.routers else None):
                self.resource(router_id).set_router(wanted)
        self._dirty.clear()
        if not self.is_informed:
            self.is_informed = True
            self.remove_leftovers()

    def _decide(self, router: Router, locality: Locality) -> RouterInfo | None:
        self._obstacles[router.id] = None
        if router.problem or not self._settings:
            obstacle = Verdict(PortState.ERROR, router.problem) if router.problem else None
            self._obstacles[router.id] = obstacle or Verdict(
                PortState.UNSERVED, "services lacks l3 on this host"
            )
            return None

        def is_served(port: Port) -> bool:
            segments = self._store.networks[port.network].segments_for(port)
            if not locality.first_served(segments):
                what = (
                    "its gateway" if port.id == router.gateway else f"its interface on network {port.network}"
                )
                self._obstacles[router.id] = Verdict(
                    PortState.UNSERVED, f"{what}: {locality.uplink(segments[0]).problem}"
                )
                return False
            return True

        return resolve(router, self._store.ports, self._store.networks, is_served)

    def with_namespace(self) -> dict[str, RouterInfo]:
        return {
            name: each.wanted for name, each in self.routers.items() if each.wanted and each.has_namespace
        }

    @property
    def awaits_namespaces(self) -> bool:
        return not self.is_informed or any(
            each.wanted and not each.has_namespace and not each.error for each in self.routers.values()
        )

    def follow_ports(self, plug_of: Callable[[str], Plug | None], passing: Container[str]) -> None:
        for router in self.routers.values():
            router.follow_ports(plug_of, passing)
        self.forget_removed()

    def devices(self) -> dict[str, str | None]:
        return {port: device for router in self.routers.values() for port, device in router.devices().items()}

    def verdicts(self, port_verdict: Callable[[str], Verdict]) -> Mapping[str, Verdict]:
        return {name: self._verdict(name, port_verdict) for name in sorted(self._obstacles)}

    def _verdict(self, router_id: str, port_verdict: Callable[[str], Verdict]) -> Verdict:
        router, obstacle = self.routers.get(router_id), self._obstacles[router_id]
        if router and router.wanted and (error := router.reason or (router.result and router.result.hold)):
            return Verdict(PortState.ERROR, error)
        if obstacle:
            return obstacle
        if not (router and router.applied and router.result):
            return Verdict(PortState.WAITING, "its namespace is being set up")
        for port in router.applied.ports:
            if (verdict := port_verdict(port.id)).state is not PortState.ACTIVE:
                return Verdict(verdict.state, f"its port on network {port.network_id}: {verdict.reason}")
        remarks = filter(None, (*router.result.rendering.problems, router.namespace.unsaved))
        return Verdict(PortState.ACTIVE, "; ".join(remarks) or None)

    def floating_ip_states(self, passing: Container[str]) -> Iterator[tuple[str, dict[str, bool]]]:
        """For each router that has settled, whether each of its floating IPs works."""
        for router_id, obstacle in self._obstacles.items():
            router = self.routers.get(router_id)
            if router_id in self._dirty or (router and not router.is_settled):
                continue
            gateway = router.applied.gateway if router and router.applied else None
            is_sound = bool(router and router.result and not router.reason and not router.result.hold)
            if is_sound and gateway and gateway.id not in passing and not obstacle:
                continue
            works = is_sound and gateway is not None and gateway.id in passing
            yield (
                router_id,
                {each.id: works for each in self._store.routers[router_id].floating_ips if each.fixed_ip},
            )
