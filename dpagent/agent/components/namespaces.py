"""Handing DHCP servers and routers to their reconcilers, and following the devices that those make."""

from collections.abc import Callable, Container, Iterable, Iterator
from typing import TYPE_CHECKING, Any, TypeVar

from dpagent.agent.config.settings import Settings
from dpagent.agent.loop import Component, Loop, Phase, Step
from dpagent.common.names import ROUTER_PLUG
from dpagent.dhcp.service import DhcpService
from dpagent.dhcp.settings import DhcpSettings
from dpagent.host import devices
from dpagent.host.hosted import Hosted
from dpagent.host.listeners import Listeners
from dpagent.l3.extension_input import ExtensionInput
from dpagent.l3.service import RouterService
from dpagent.model.locality import Plug
from dpagent.model.resources import Port
from dpagent.model.share import Kind
from dpagent.model.store import Change
from dpagent.model.view import HostView
from dpagent.ovs.inventory import PORT_ID, Inventory
from dpagent.privileged.context import helper_problem
from dpagent.sources.source import Source

if TYPE_CHECKING:
    from dpagent.dhcp.server import Server
    from dpagent.host.metadata import MetadataProxy

_T = TypeVar("_T")


class Namespaces(Component):
    """`wired` has the ports whose flows are in the switch."""

    def __init__(
        self,
        loop: Loop,
        settings: Settings,
        source: Source,
        view: HostView,
        inventory: Inventory,
        wired: Container[str],
    ) -> None:
        self._proxy: MetadataProxy | None = None
        if settings.metadata:
            from dpagent.host import metadata

            self._proxy = metadata.MetadataProxy(settings.metadata, view.store)
        state_path = settings.state_path
        listeners = Listeners(state_path, self._proxy.converse if self._proxy else None)
        self.dhcp = DhcpService(
            DhcpSettings(state_path, settings.dns_domain, settings.metadata, settings.lease_seconds),
            listeners,
            self._heard,
        )
        self.l3 = RouterService(state_path, settings.routing, listeners, self._heard)
        self._loop = loop
        self._has_extensions = bool(settings.extensions)
        self._source = source
        self._view = view
        self._inventory = inventory
        self._wired = wired
        self._lost_devices: set[str] = set()
        self._is_leaving = False
        # What `at_rest` remembers. None from any news of a namespace until all are idle again.
        self._answers: dict[object, Any] | None = None
        # For each stage of a step: the namespaces' ports as it last saw them, unless there was news since.
        self._followed: dict[str, object] = {}
        # Ports whose addresses have lost their MAC, and those of them whose flows are being replaced.
        self._former_neighbours: list[Port] = []
        self._due: list[Port] = []
        if self._has_extensions:
            from dpagent.l3.namespace import stateful_routers_on_disk

            # So that the first flows are those that the last agent left.
            view.set_stateful_routers(stateful_routers_on_disk(state_path))

    @property
    def is_idle(self) -> bool:
        return self.dhcp.is_idle and self.l3.is_idle

    def _note_news(self) -> None:
        self._answers = None
        self._followed.clear()

    def _heard(self) -> None:
        self._note_news()
        self._loop.wake()

    def _is_due(self, stage: str) -> bool:
        """Whether a namespace or one of their ports has changed since the stage last asked."""
        if self._answers is None:
            return True
        ports, earlier = self.at_rest(Namespaces._own_devices), self._followed.get(stage)
        self._followed[stage] = (
            list(map(self._view.plugs.get, ports)),
            [name in self._wired for name in ports],
        )
        return self._followed[stage] != earlier

    def at_rest(self, ask: Callable[["Namespaces"], _T]) -> _T:
        """For a question that goes through every namespace. Steps that concern none get the last answer."""
        if self._answers is None:
            return ask(self)
        if ask not in self._answers:
            self._answers[ask] = ask(self)
        answer: _T = self._answers[ask]
        return answer

    def warnings(self) -> Iterator[str | None]:
        yield helper_problem()
        yield self._proxy.problem if self._proxy else None
        yield from self._proxy.throttled() if self._proxy else ()
        for why in self.at_rest(Namespaces._unguarded):
            yield f"guests can flood or forge DHCP, and fill the neighbour table: {why}"
        for segment_id, server in self.at_rest(Namespaces._servers_to_ask).items():
            yield from (f"DHCP of segment {segment_id}: {problem}" for problem in server.problems)

    def _unguarded(self) -> set[str]:
        return {why for each in self.hosted() if (why := each.namespace.unguarded)}

    def _servers_to_ask(self) -> dict[str, "Server"]:
        """A pool may run out with no news."""
        return {
            name: each
            for name, each in self.dhcp.servers.items()
            if each.namespace.has_pools or each.problems
        }

    def ports_changed(self, changes: Iterable[Change[Port]]) -> None:
        self._former_neighbours += [
            old
            for _, old, new in changes
            if old and not (new and (new.mac_address, new.fixed_ips) == (old.mac_address, old.fixed_ips))
        ]

    def drop_routers(self) -> None:
        """For good: the agent is about to stop."""
        self._is_leaving = True
        for router_id in list(self.l3.local):
            self.l3.want(router_id, None)
        self._heard()

    def hosted(self) -> list[Hosted[Any]]:
        return [*self.dhcp.servers.values(), *self.l3.resources.values()]

    def devices(self) -> dict[str, str | None]:
        """The device of each port that the agent plugs itself. None keeps whatever is plugged for it."""
        own, is_dhcp_decided = self.at_rest(Namespaces._own_devices), self._loop.phase >= Phase.INSTALLING
        if is_dhcp_decided and self.l3.is_informed:
            return own
        undecided = dict.fromkeys(
            row.external_ids[PORT_ID]
            for row in map(self._inventory.interfaces.__getitem__, self._inventory.made_by_us)
            if PORT_ID in row.external_ids
            and not (self.l3.is_informed if row.name.startswith(ROUTER_PLUG) else is_dhcp_decided)
        )
        return undecided | own

    def _own_devices(self) -> dict[str, str | None]:
        return self.dhcp.devices() | self.l3.devices()

    async def run(self) -> None:
        devices.watch_deletions(self._device_deleted)

    def _device_deleted(self) -> None:
        self._lost_devices = {name for name in self.devices().values() if name and not devices.exists(name)}
        if self._lost_devices:
            self._heard()

    def _live_plug(self, port_id: str) -> Plug | None:
        plug = self._view.plugs.get(port_id)
        return None if plug and plug.name in self._lost_devices else plug

    async def prepare(self, step: Step) -> None:
        for (kind, name), value in step.changes.items():
            if kind is Kind.DHCP:
                self._note_news()
                self.dhcp.want(name, value)
            elif kind is Kind.ROUTER:
                self._note_news()
                self.l3.want(name, None if self._is_leaving else value)
        if step.has_model and self._loop.phase < Phase.INSTALLING:
            self.dhcp.remove_leftovers()
        if step.has_model and self._source.has_routers and not self.l3.is_informed:
            self.l3.is_informed = True
            self.l3.remove_leftovers()
        self._due, self._former_neighbours = self._due + self._former_neighbours, []
        if not self._is_due("prepare"):
            return
        self.dhcp.follow_plugs(self._live_plug)
        for router_id in () if self._has_extensions else self.l3.with_namespace():
            self.l3.set_extension_input(router_id, ExtensionInput(), [], [])

    async def follow(self, step: Step) -> None:
        if self._is_due("follow"):
            self.l3.follow_ports(self._live_plug, self._wired)
        if step.is_committed:
            self.l3.forget_neighbours(self._due)
            self._due = []
        if self._answers is None and self.is_idle:
            self._answers = {}
        view = self._view
        if self._has_extensions and view.set_stateful_routers(
            self.l3.stateful_routers(view.stateful_routers)
        ):
            self._loop.wake()
