"""Turning what has changed into calls of one extension's methods."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Generic, TypeVar

from dpagent.extensions.agent_api import AgentApi, Context
from dpagent.extensions.base import Extension, L2Extension
from dpagent.extensions.l2_api import L2AgentApi, Packet
from dpagent.extensions.runner import START, Call
from dpagent.extensions.view import Port

SECTION, VIEW, RESYNC, RESOURCE = "section", "view", "resync", "resource"
_LONGEST_PACKET_QUEUE = 256

_Extension = TypeVar("_Extension", bound=Extension)
_Api = TypeVar("_Api", bound=AgentApi)


class Driver(Generic[_Extension, _Api]):
    """The calls are made here on the core's thread, and run on the extension's."""

    extension: _Extension

    def __init__(self, kind: type[_Extension], context: Context, api: _Api) -> None:
        self.kind = kind
        self.context = context
        self.api = api
        self._serials = itertools.count()
        context.runner.before_call = self._refresh

    def _refresh(self) -> None:
        self.api.view = self.context.latest_view

    def _call(self, key: object, label: str, function: Callable[[], object]) -> Call:
        return Call(key, label, function, next(self._serials))

    def start(self) -> Call:
        def run() -> None:
            self.extension = self.kind()
            self.extension.consume_api(self.api)  # type: ignore[attr-defined]
            self.extension.initialize()

        return self._call(START, "its start", run)

    def section(self, value: object) -> Call:
        return self._call(SECTION, "handle_section", lambda: self.extension.handle_section(value))

    def resync(self) -> Call:
        return self._call(RESYNC, "handle_resync", lambda: self.extension.handle_resync())


class L2Driver(Driver[L2Extension, L2AgentApi]):
    def __init__(self, kind: type[L2Extension], context: Context, api: L2AgentApi) -> None:
        super().__init__(kind, context, api)
        self._handled: dict[str, Port] = {}

    def changes(self, port_ids: Iterable[str]) -> Iterator[Call]:
        for port_id in port_ids:
            yield self._call(
                (RESOURCE, port_id), f"handling port {port_id}", functools.partial(self._port, port_id)
            )
        yield self._call(VIEW, "handle_view", lambda: self.extension.handle_view(self.api.view))

    def _port(self, port_id: str) -> None:
        if port := self.api.view.ports.get(port_id):
            self._handled[port_id] = port
            self.extension.handle_port(port)
        elif port_id in self._handled:
            self.extension.delete_port(self._handled[port_id])
            del self._handled[port_id]

    def take_packet(self, packet: Packet) -> None:
        runner = self.context.runner
        if runner.backlog < _LONGEST_PACKET_QUEUE:
            key = "message", "handle_packet", next(self._serials)
            runner.submit(
                Call(key, "handle_packet", lambda: self.extension.handle_packet(packet), is_retried=False)
            )
