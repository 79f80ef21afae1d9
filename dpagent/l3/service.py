"""Keeping a namespace for each router that the model puts on this host, or for each part of it."""

import functools
import itertools
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dpagent.common.errors import Failure
from dpagent.host.hosted import check
from dpagent.host.listeners import Listeners
from dpagent.host.namespace import ids_on_host
from dpagent.host.reconciler import Reconciler
from dpagent.l3.extension_input import ExtensionInput
from dpagent.l3.settings import RouterSettings
from dpagent.model.locality import Plug
from dpagent.model.resources import Port
from dpagent.model.routers import RouterInfo
from dpagent.model.share import HaReport, HaState, LocalRouter, PortState, Verdict
from dpagent.privileged.router import KINDS

if TYPE_CHECKING:
    from dpagent.l3.leasing import Leasing
    from dpagent.l3.nftables import Json
    from dpagent.l3.router import HostedRouter


def _after(count: int, function: Callable[[], None]) -> Callable[[], None]:
    calls = itertools.count(1)
    return lambda: function() if next(calls) == count else None


class RouterService(Reconciler["HostedRouter"]):
    """Its resources go by the names of their namespaces."""

    def __init__(
        self,
        state_path: Path,
        settings: RouterSettings | None,
        listeners: Listeners,
        wake: Callable[[], None],
    ) -> None:
        def make(name: str) -> "HostedRouter":
            from dpagent.l3.router import HostedRouter

            return HostedRouter(name, state_path, settings or RouterSettings(), listeners, wake)

        super().__init__(
            "routers",
            make,
            lambda: [kind.name_of(name) for kind in KINDS for name in ids_on_host(kind, state_path)],
            check,
            wake,
        )
        # Whether the source has said which routers there are.
        self.is_informed = False
        self.local: dict[str, LocalRouter] = {}
        self._leasings: dict[str, Leasing] = {}

    @property
    def is_idle(self) -> bool:
        return super().is_idle and all(router.is_settled for router in self.resources.values())

    def parts(self, router_id: str) -> list["HostedRouter"]:
        return [self.resources[part.ns_name] for part in self.local[router_id].parts]

    def want(self, router_id: str, local: LocalRouter | None) -> None:
        if local and local.info and local.info.gateway and local.info._gateway_dhcp:
            local = self._with_lease(local, local.info)
        elif leasing := self._leasings.pop(router_id, None):
            leasing.stop()
        self._set(router_id, local)

    def _with_lease(self, local: LocalRouter, modelled: RouterInfo) -> LocalRouter:
        from dpagent.l3.leasing import Leasing

        if not (leasing := self._leasings.get(modelled.id)):
            folder = self.resource(modelled.ns_name).namespace.folder
            on_change = functools.partial(self._lease_changed, modelled.id)
            leasing = self._leasings[modelled.id] = Leasing(modelled, folder, on_change)
        leasing.follow(modelled)
        return local._replace(info=leasing.router, parts=(leasing.router,))

    def _lease_changed(self, router_id: str) -> None:
        leased = self._leasings[router_id].router
        if leased != self.local[router_id].info:
            self._set(router_id, self.local[router_id]._replace(info=leased, parts=(leased,)))
        self._wake()

    def leases(self) -> dict[str, dict[str, Any] | None]:
        """For each router whose gateway asks DHCP for its address."""
        return {name: leasing.report() for name, leasing in self._leasings.items()}

    def _set(self, router_id: str, local: LocalRouter | None) -> None:
        old = self.local.pop(router_id, None)
        wanted: dict[str, RouterInfo | None] = dict.fromkeys(
            part.ns_name for part in (old.parts if old else ())
        )
        if local:
            self.local[router_id] = local
            wanted |= {part.ns_name: part for part in local.parts}
        for name, part in wanted.items():
            if part != (router := self.resource(name)).wanted:
                router.set_router(part)
            router.lack = local.obstacle.reason if local and local.obstacle else None

    def with_namespace(self) -> dict[str, RouterInfo]:
        """As extensions are to see them."""
        return {
            name: each.info
            for name, each in self.local.items()
            if each.info and self.parts(name)[0].has_namespace
        }

    def set_extension_input(
        self, router_id: str, given: ExtensionInput, to_end: list["Json"], waiters: list[Callable[[], None]]
    ) -> None:
        """Each of `waiters` is called once this is in force in all of the router's parts."""
        parts = self.parts(router_id)
        waiters = [_after(len(parts), each) for each in waiters]
        for part in parts:
            part.set_extension_input(given, to_end, waiters)

    @property
    def awaits_namespaces(self) -> bool:
        return not self.is_informed or any(
            each.wanted and not each.has_namespace and not each.error for each in self.resources.values()
        )

    def follow_ports(self, plug_of: Callable[[str], Plug | None], passing: Container[str]) -> None:
        for router in self.resources.values():
            router.follow_ports(plug_of, passing)
        self.forget_removed()

    def forget_neighbours(self, former: Iterable[Port]) -> None:
        """The next guest with such an address asks only its own host for the gateway. No other hears."""
        for port in former:
            for router in self.resources.values():
                part = router.applied
                if part and part._part and any(each.network_id == port.network for each in part.interfaces):
                    router.forget_neighbours(map(str, port.fixed_ips))

    def stateful_routers(self, earlier: Iterable[str]) -> set[str]:
        """What was known `earlier` holds until a router's first pass."""
        results = {name: self.parts(name)[0].result for name, each in self.local.items() if each.parts}
        undecided = {name for name in earlier if not results.get(name, self.is_informed)}
        return undecided | {name for name, result in results.items() if result and result.is_stateful}

    def devices(self) -> dict[str, str | None]:
        return {port: device for each in self.resources.values() for port, device in each.devices().items()}

    def verdicts(self, port_verdict: Callable[[str], Verdict]) -> Mapping[str, Verdict]:
        return {name: self._verdict(name, port_verdict) for name in sorted(self.local)}

    def _verdict(self, router_id: str, port_verdict: Callable[[str], Verdict]) -> Verdict:
        parts, remarks = self.parts(router_id), list[str | None]()
        for router in parts:
            if error := router.reason or (router.result and router.result.hold):
                return Verdict(PortState.ERROR, error)
        if obstacle := self.local[router_id].obstacle:
            return obstacle
        for router in parts:
            if not (router.applied and router.result):
                return Verdict(PortState.WAITING, "its namespace is being set up")
            for port in router.applied._plugged_ports:
                if (verdict := port_verdict(port.id)).state is not PortState.ACTIVE:
                    return Verdict(verdict.state, f"its port on network {port.network_id}: {verdict.reason}")
            remarks += [*router.result.rendering.problems, router.namespace.unsaved, router.sync.problem]
            remarks += [router.member.remark] if router.member else []
        if leasing := self._leasings.get(router_id):
            if leasing.obstacle:
                return leasing.obstacle
            if parts[0].applied and parts[0].applied.gateway != leasing.router.gateway:
                return Verdict(PortState.WAITING, "its gateway is taking its address")
            remarks.append(leasing.remark)
        return Verdict(PortState.ACTIVE, "; ".join(dict.fromkeys(filter(None, remarks))) or None)

    def ha_states(self) -> dict[str, HaReport]:
        """For each HA router that this host has had time to look at."""
        states = {}
        for name, local in self.local.items():
            parts = self.parts(name) if local.is_ha else []
            if parts and (member := parts[-1].member):
                states[name] = HaReport(member.state, member.has_contact)
            elif local.is_ha and all(part.is_settled for part in parts):
                states[name] = HaReport(HaState.FAULT, False)
        return states

    async def fail_over(self, router_id: str) -> None:
        """Raises Failure with words that follow the router's name."""
        if router_id not in self.local:
            raise Failure("it is not on this host")
        if not self.local[router_id].is_ha:
            is_elsewhere = self.local[router_id].snat_hosts and not self.parts(router_id)[1:]
            raise Failure(
                "its SNAT part is not on this host"
                if is_elsewhere
                else "it is not an HA router, so it has no standby"
            )
        member = next((part.member for part in self.parts(router_id) if part.member), None)
        if not (member and member.state is HaState.ACTIVE):
            raise Failure("this host is not its master")
        await member.hand_over()
        await member.await_successor()

    def floating_ip_states(self, passing: Container[str]) -> Iterator[tuple[str, dict[str, bool]]]:
        """For each router that has settled, whether each floating IP that this host answers for works."""
        for router_id, local in self.local.items():
            outcomes = {name: self._serves_outside(name, local, passing) for name in local.floating_ips}
            if decided := {name: works for name, works in outcomes.items() if works is not None}:
                yield (
                    router_id,
                    {
                        each.id: works
                        for name, works in decided.items()
                        for each in local.floating_ips[name]
                        if each.fixed_ip
                    },
                )

    def _serves_outside(self, namespace: str, local: LocalRouter, passing: Container[str]) -> bool | None:
        """None if it is too early to say, or another host's to say."""
        router = self.resources.get(namespace)
        is_ha = local.is_ha and namespace == next(reversed(list(local.floating_ips)))
        is_master = bool(router and router.member and router.member.state is HaState.ACTIVE)
        if (router and not router.is_settled) or (is_ha and not is_master):
            return None
        if not (router and router.applied and router.result) or router.reason or router.result.hold:
            return False
        if gateway := router.applied.gateway:
            return True if gateway.id in passing else False if local.obstacle else None
        return False
