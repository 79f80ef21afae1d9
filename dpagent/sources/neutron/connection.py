"""The source's connection, as it is lent to extensions. They use it from threads of their own."""

import asyncio
from collections.abc import Callable
from typing import Any

from dpagent.sources.neutron.records import Fields
from dpagent.sources.neutron.rpc import Handler, Rpc


class SharedConnection:
    def __init__(self, rpc: Rpc, is_connected: Callable[[], bool], on_listener: Callable[[], None]) -> None:
        # The versions of the objects that extensions want pushed.
        self.pins: dict[str, str] = {}
        # Called on the loop when extensions may have missed a push.
        self.on_resync: Callable[[], None] = lambda: None
        self.rpc = rpc
        self._is_connected = is_connected
        self._on_listener = on_listener
        self._loop = asyncio.get_running_loop()

    @property
    def is_connected(self) -> bool:
        return self._is_connected()

    def call(self, topic: str, version: str, method: str, arguments: Fields, *, wait: bool) -> Any:
        return (self.rpc.call if wait else self.rpc.cast)(topic, version, method, arguments)

    def listen(self, topic: str, name: str, handler: Handler) -> None:
        self.rpc.route(topic, name, handler)
        self._loop.call_soon_threadsafe(self._on_listener)

    def pin(self, resource_type: str, version: str) -> None:
        self.pins = self.pins | {resource_type: version}

    def resync(self) -> None:
        # The end of an outage brings one anyway.
        if self.is_connected:
            self._loop.call_soon_threadsafe(self.on_resync)
