"""What the agent offers to an L3 extension."""

import itertools
from collections.abc import Callable, Iterable
from enum import Enum
from typing import Any

from dpagent.common.text import quote
from dpagent.extensions.agent_api import AgentApi, Context
from dpagent.extensions.runner import Call
from dpagent.l3 import nftables
from dpagent.l3.extension_input import ADDRESSES, ROUTES, TABLE, TRANSLATIONS
from dpagent.l3.render import devices_of
from dpagent.l3.rules import AddressLike, Chain, Connections, PrefixLike, RuleError
from dpagent.model.routers import RouterInfo

PART, FLUSH, WAITER = "part", "flush", "waiter"
# The values behind the table, for the test harness.
CHAINS = "chains"


class RouterEvent(Enum):
    INTERFACE_ADDED = "interface added"
    INTERFACE_REMOVED = "interface removed"
    GATEWAY_ADDED = "gateway added"
    GATEWAY_REMOVED = "gateway removed"
    FLOATING_IP_ADDED = "floating IP added"
    FLOATING_IP_REMOVED = "floating IP removed"


class L3AgentApi(AgentApi):
    """The methods that state something replace what this extension stated before, and raise RuleError."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._subscribers: dict[RouterEvent, list[Callable[[RouterInfo, Any], object]]] = {}
        self._numbers = itertools.count()
        self._compilers: dict[str, nftables.Compiler] = {}

    def get_router_info(self, router_id: str) -> RouterInfo | None:
        return self.view.routers.get(router_id)

    def get_router_hosting_port(self, port_id: str) -> RouterInfo | None:
        return next((router for router in self.view.routers.values() if port_id in devices_of(router)), None)

    def get_routers_in_project(self, project_id: str) -> list[RouterInfo]:
        return [
            router for router in self.view.routers.values() if project_id and router.project_id == project_id
        ]

    def is_router_in_namespace(self, router_id: str) -> bool:
        return router_id in self.view.routers

    def subscribe(self, event: RouterEvent, callback: Callable[[RouterInfo, Any], object]) -> None:
        """Call back with the router and the RouterPort or FloatingIp. A change is both events."""
        self._subscribers.setdefault(RouterEvent(event), []).append(callback)

    def _router(self, router_id: str) -> RouterInfo:
        if router := self.get_router_info(router_id):
            return router
        raise RuleError(f"router {quote(router_id)} is not on this host")

    def _state(self, router_id: str, part: str, content: list[Any]) -> None:
        # Stating nothing for a router that has gone is what `delete_router` would naturally do.
        if content:
            self._router(router_id)
        self._runner.state((PART, part, router_id), content)

    def set_chains(self, router_id: str, chains: Iterable[Chain]) -> None:
        """Its own nftables table in the router."""
        chains = list(chains)
        compiler = self._compilers.pop(router_id, None) or nftables.Compiler()
        table = compiler.table(chains, devices_of(self._router(router_id)) if chains else {})
        if chains:
            self._compilers[router_id] = compiler
        if len(self._compilers) > len(routers := self.view.routers):
            self._compilers = {name: each for name, each in self._compilers.items() if name in routers}
        self._state(router_id, TABLE, table.chains)
        self._state(router_id, TRANSLATIONS, table.translations)
        self._runner.state((CHAINS, router_id), chains)

    def set_addresses(self, router_id: str, addresses: Iterable[tuple[str, AddressLike]]) -> None:
        """More addresses for the router, each with the id of the port that is to have and announce it."""
        pairs = sorted({(port_id, str(nftables.address(address))) for port_id, address in addresses})
        for port_id, _ in pairs:
            if port_id not in devices_of(self._router(router_id)):
                raise RuleError(f"{quote(port_id)} is not a port of this router")
        self._state(router_id, ADDRESSES, [list(pair) for pair in pairs])

    def set_routes(self, router_id: str, routes: Iterable[tuple[PrefixLike, AddressLike]]) -> None:
        """(destination, next hop) pairs. One for a destination that someone else routes is skipped."""
        pairs = [(nftables.prefix(destination), nftables.address(nexthop)) for destination, nexthop in routes]
        for destination, nexthop in pairs:
            if destination.version != nexthop.version:
                raise RuleError(f"next hop {nexthop} is not IPv{destination.version}")
        self._state(router_id, ROUTES, sorted(list(map(str, pair)) for pair in pairs))

    def delete_connections(self, router_id: str, connections: Connections) -> None:
        """Forget these connections, once what has been stated so far is in force."""
        selection = nftables.selection(connections)
        bounds = (value for name, value in selection.items() if name not in ("protocol", "is_dnat"))
        if all(str(bound).endswith("/0") for bound in bounds):
            raise RuleError("name an address or a port, or every owner's connections would end")
        self._runner.state((FLUSH, next(self._numbers), self._router(router_id).id), selection)

    def when_applied(self, router_id: str, function: Callable[[], object]) -> None:
        """Call `function` once what has been stated so far is in the router."""
        number = next(self._numbers)
        call = Call(("timer", f"applied {number}"), "when_applied", function, resource_id=router_id)
        self._runner.state((WAITER, number, self._router(router_id).id), lambda: self._runner.submit(call))
