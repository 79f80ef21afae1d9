"""An extension's own traffic with neutron-server."""

import concurrent.futures
import functools
import itertools
from collections.abc import Callable, Mapping
from typing import Any, Protocol

from dpagent.common.errors import Failure
from dpagent.extensions.runner import Call, Runner

_SECONDS_TO_ANSWER = 30
# The next resync makes up for what a hung extension has missed.
_LONGEST_BACKLOG = 10_000

Record = dict[str, Any]


class NeutronError(Exception):
    """Neutron can't be reached, or answered with an error."""


class NeutronConnection(Protocol):
    """The source's connection. Any thread may use it, and what fails raises Failure."""

    @property
    def is_connected(self) -> bool: ...

    def call(self, topic: str, version: str, method: str, arguments: Record, *, wait: bool) -> Any: ...

    def listen(self, topic: str, name: str, handler: Callable[[str, Record], Any]) -> None: ...

    def pin(self, resource_type: str, version: str) -> None: ...

    def resync(self) -> None:
        """Have `handle_resync` called, which is retried until it succeeds."""


def _plain(value: Any) -> Any:
    if isinstance(value, list):
        return [_plain(item) for item in value]
    if isinstance(value, dict) and "versioned_object.data" in value:
        fields = {name: _plain(field) for name, field in value["versioned_object.data"].items()}
        return fields | {"object_name": value["versioned_object.name"]}
    return value


class Neutron:
    def __init__(self, name: str, connection: NeutronConnection, runner: Runner) -> None:
        self._name = name
        self._connection = connection
        self._runner = runner
        self._served: dict[str, Mapping[str, Callable[..., Any]]] = {}
        self._numbers = itertools.count()

    @property
    def is_connected(self) -> bool:
        return self._connection.is_connected

    def call(self, topic: str, version: str, method: str, /, **arguments: Any) -> Any:
        """Blocks until the server answers. Raises NeutronError, and at once while the agent is offline."""
        return self._send(topic, version, method, arguments, wait=True)

    def cast(self, topic: str, version: str, method: str, /, **arguments: Any) -> None:
        self._send(topic, version, method, arguments, wait=False)

    def _send(self, topic: str, version: str, method: str, arguments: Record, *, wait: bool) -> Any:
        if not self.is_connected:
            raise NeutronError("the agent is offline")
        # A slow server must not make the extension look hung.
        self._runner.has_called_neutron = True
        try:
            return self._connection.call(topic, version, method, arguments, wait=wait)
        except Failure as error:
            raise NeutronError(str(error)) from None

    def pull(self, resource_type: str, version: str, /, **filters: Any) -> list[Record]:
        """Fetch versioned objects, each as a dict of its fields and its `object_name`."""
        arguments = {"resource_type": resource_type, "version": version, "filter_kwargs": filters}
        return list(_plain(self.call("q-plugin", "1.1", "bulk_pull", **arguments)))

    def subscribe(self, resource_type: str, version: str, callback: Callable[[str, Record], object]) -> None:
        """Call back with "updated" or "deleted", and the object, for each one that the server pushes."""

        def take(method: str, arguments: Record) -> None:
            for item in _plain(arguments["resource_list"]) if method == "push" else ():
                self._submit(
                    f"a pushed {resource_type}", functools.partial(callback, arguments["event_type"], item)
                )

        self._connection.pin(resource_type, version)
        self._connection.listen(f"neutron-vo-{resource_type}-{version}", self._name, take)

    def serve(self, topic: str, methods: Mapping[str, Callable[..., Any]]) -> None:
        """Take calls and casts on a topic, sent to this host or to all. Methods get keyword arguments."""
        methods = self._served[topic] = {**self._served.get(topic, {}), **methods}

        def take(method: str, arguments: Record) -> Any:
            if method not in methods:
                return None
            answer: concurrent.futures.Future[Any] = concurrent.futures.Future()

            def run() -> None:
                try:
                    answer.set_result(methods[method](**arguments))
                except Exception as error:
                    answer.set_exception(error)
                    raise

            self._submit(f"RPC method {method}", run)
            return answer.result(_SECONDS_TO_ANSWER)

        self._connection.listen(topic, self._name, take)

    def _submit(self, label: str, function: Callable[[], object]) -> None:
        def handle() -> None:
            try:
                function()
            except NeutronError:
                # A message is not replayed, since it could undo a newer one. What it failed to fetch is owed.
                self._connection.resync()
                raise

        if self._runner.backlog < _LONGEST_BACKLOG:
            self._runner.submit(
                Call(("message", label, next(self._numbers)), label, handle, is_retried=False)
            )
        elif self._runner.backlog == _LONGEST_BACKLOG:
            self._runner.submit(Call("overflow", "a resync", self._connection.resync))
