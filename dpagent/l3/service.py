"""Keeping a namespace for each router that the model puts on this host."""

from collections.abc import Callable, Container, Iterator, Mapping
from pathlib import Path

from dpagent.common.errors import Failure
from dpagent.host.hosted import check
from dpagent.host.listeners import Listeners
from dpagent.host.namespace import ids_on_host
from dpagent.host.reconciler import Reconciler
from dpagent.l3.render import RouterSettings
from dpagent.l3.router import HostedRouter
from dpagent.model.locality import Plug
from dpagent.model.routers import RouterInfo
from dpagent.model.share import HaReport, HaState, LocalRouter, PortState, Verdict
from dpagent.privileged.router import KIND


class RouterService(Reconciler[HostedRouter]):
    def __init__(
        self,
        state_path: Path,
        settings: RouterSettings | None,
        listeners: Listeners,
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
        self._local: dict[str, LocalRouter] = {}

    @property
    def is_idle(self) -> bool:
        return super().is_idle and all(router.is_settled for router in self.routers.values())

    def want(self, router_id: str, local: LocalRouter | None) -> None:
        self._local.pop(router_id, None)
        if local:
            self._local[router_id] = local
        wanted = local.info if local else None
        if wanted != (self.routers[router_id].wanted if router_id in self.routers else None):
            self.resource(router_id).set_router(wanted)
        if local and router_id in self.routers:
            self.routers[router_id].lack = local.obstacle.reason if local.obstacle else None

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
        return {name: self._verdict(name, port_verdict) for name in sorted(self._local)}

    def _verdict(self, router_id: str, port_verdict: Callable[[str], Verdict]) -> Verdict:
        router, obstacle = self.routers.get(router_id), self._local[router_id].obstacle
        if router and router.wanted and (error := router.reason or (router.result and router.result.hold)):
            return Verdict(PortState.ERROR, error)
        if obstacle:
            return obstacle
        if not (router and router.applied and router.result):
            return Verdict(PortState.WAITING, "its namespace is being set up")
        for port in router.applied._plugged_ports:
            if (verdict := port_verdict(port.id)).state is not PortState.ACTIVE:
                return Verdict(verdict.state, f"its port on network {port.network_id}: {verdict.reason}")
        remarks = filter(
            None,
            (
                *router.result.rendering.problems,
                router.namespace.unsaved,
                router.sync.problem,
                router.member.remark if router.member else None,
            ),
        )
        return Verdict(PortState.ACTIVE, "; ".join(remarks) or None)

    def ha_states(self) -> dict[str, HaReport]:
        """For each HA router that this host has had time to look at."""
        members = {name: self.routers[name].member if name in self.routers else None for name in self._local}
        return {
            name: HaReport(member.state, member.has_contact) if member else HaReport(HaState.FAULT, False)
            for name, member in members.items()
            if member
            or (self._local[name].is_ha and not (name in self.routers and not self.routers[name].is_settled))
        }

    async def fail_over(self, router_id: str) -> None:
        """Raises Failure with words that follow the router's name."""
        router = self.routers.get(router_id)
        if router_id not in self._local:
            raise Failure("it is not on this host")
        if not self._local[router_id].is_ha:
            raise Failure("it is not an HA router, so it has no standby")
        if not (router and (member := router.member) and member.state is HaState.ACTIVE):
            raise Failure("this host is not its master")
        await member.hand_over()
        await member.await_successor()

    def floating_ip_states(self, passing: Container[str]) -> Iterator[tuple[str, dict[str, bool]]]:
        """For each router that has settled, whether each of its floating IPs works."""
        for router_id, (_, obstacle, floating_ips, is_ha) in self._local.items():
            router = self.routers.get(router_id)
            is_master = bool(router and router.member and router.member.state is HaState.ACTIVE)
            if (router and not router.is_settled) or (is_ha and not is_master):
                continue
            gateway = router.applied.gateway if router and router.applied else None
            is_sound = bool(router and router.result and not router.reason and not router.result.hold)
            if is_sound and gateway and gateway.id not in passing and not obstacle:
                continue
            works = is_sound and gateway is not None and gateway.id in passing
            yield (
                router_id,
                {each.id: works for each in floating_ips if each.fixed_ip},
            )
