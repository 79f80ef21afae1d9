"""Turning what has changed into calls of one extension's methods."""

import abc
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, ClassVar, Generic, TypeVar

from dpagent.common.sequences import gone_and_came
from dpagent.extensions.agent_api import AgentApi, Context
from dpagent.extensions.base import Extension, L2Extension, L3Extension
from dpagent.extensions.l2_api import L2AgentApi, Packet
from dpagent.extensions.l3_api import L3AgentApi, RouterEvent
from dpagent.extensions.runner import START, Call
from dpagent.extensions.view import Port
from dpagent.model.routers import RouterInfo

SECTION, VIEW, RESYNC, RESOURCE = "section", "view", "resync", "resource"
_LONGEST_PACKET_QUEUE = 256

_Extension = TypeVar("_Extension", bound=Extension)
_Api = TypeVar("_Api", bound=AgentApi)
# What a router has, under the events of its going and its coming.
_Items = dict[tuple[RouterEvent, RouterEvent], tuple[Any, ...]]


class Driver(abc.ABC, Generic[_Extension, _Api]):
    """The calls are made here on the core's thread, and run on the extension's."""

    extension: _Extension
    _noun: ClassVar[str]

    def __init__(self, kind: type[_Extension], context: Context, api: _Api) -> None:
        self.kind = kind
        self.context = context
        self.api = api
        self._serials = itertools.count()
        # Each port or router as the extension last had it.
        self._handled: dict[str, Any] = {}
        context.runner.before_call = self._refresh

    def _refresh(self) -> None:
        self.api.view = self.context.latest_view

    def _call(
        self, key: object, label: str, function: Callable[[], object], about: str | None = None
    ) -> Call:
        return Call(key, label, function, next(self._serials), resource_id=about)

    def start(self) -> Call:
        return self._call(START, "its start", self._start)

    def _start(self) -> None:
        self.extension = self.kind()
        self.extension.consume_api(self.api)  # type: ignore[attr-defined]
        self.extension.initialize()

    def section(self, value: object) -> Call:
        return self._call(SECTION, "handle_section", lambda: self.extension.handle_section(value))

    def resync(self) -> Call:
        return self._call(RESYNC, "handle_resync", lambda: self.extension.handle_resync())

    def resource(self, name: str) -> Call:
        return self._call((RESOURCE, name), f"handling {self._noun} {name}", lambda: self._handle(name), name)

    def changes(self, resource_ids: Iterable[str]) -> Iterator[Call]:
        yield from map(self.resource, resource_ids)
        yield self._call(VIEW, "handle_view", lambda: self.extension.handle_view(self.api.view))

    @abc.abstractmethod
    def _handle(self, resource_id: str, /) -> None: ...


class L2Driver(Driver[L2Extension, L2AgentApi]):
    _noun = "port"
    _handled: dict[str, Port]

    def _handle(self, port_id: str) -> None:
        if port := self.api.view.ports.get(port_id):
            self._handled[port_id] = port
            self.extension.handle_port(port)
        elif port_id in self._handled:
            self.extension.delete_port(self._handled[port_id])
            del self._handled[port_id]

    def take_packet(self, packet: Packet, sender: str = "") -> None:
        """`sender` is the id of the local port that the frame came from."""
        runner = self.context.runner
        if runner.backlog < _LONGEST_PACKET_QUEUE:
            key = "message", "handle_packet", next(self._serials)
            call = Call(key, "handle_packet", lambda: self.extension.handle_packet(packet))
            runner.submit(call._replace(is_retried=False, resource_id=sender))


def _items(router: RouterInfo | None) -> _Items:
    router = router or RouterInfo(id="")
    return {
        (RouterEvent.INTERFACE_REMOVED, RouterEvent.INTERFACE_ADDED): router.interfaces,
        (RouterEvent.GATEWAY_REMOVED, RouterEvent.GATEWAY_ADDED): (router.gateway,) if router.gateway else (),
        (RouterEvent.FLOATING_IP_REMOVED, RouterEvent.FLOATING_IP_ADDED): router.floating_ips,
    }


class L3Driver(Driver[L3Extension, L3AgentApi]):
    _noun = "router"
    _handled: dict[str, RouterInfo]

    def _start(self) -> None:
        # An attempt that failed may have subscribed.
        self.api._subscribers.clear()
        super()._start()

    def _handle(self, router_id: str) -> None:
        old, new = self._handled.get(router_id), self.api.view.routers.get(router_id)
        if new:
            (self.extension.update_router if old else self.extension.add_router)(new)
        if router := new or old:
            self._tell_subscribers(router, _items(old), _items(new))
        if new:
            self._handled[router_id] = new
        elif old:
            self.extension.delete_router(old)
            del self._handled[router_id]

    def _tell_subscribers(self, router: RouterInfo, before: _Items, after: _Items) -> None:
        """Of all that went, and then of all that came."""
        changes = {events: gone_and_came(before[events], after[events]) for events in before}
        for side in (0, 1):
            for events, items in changes.items():
                for callback, item in itertools.product(
                    self.api._subscribers.get(events[side], ()), items[side]
                ):
                    callback(router, item)
