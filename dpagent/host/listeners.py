"""Listening for guests inside namespaces. The helper opens each socket there, and hands it to us."""

import asyncio
import contextlib
import functools
import socket
import threading
from collections.abc import Awaitable, Callable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from dpagent.common.files import socket_address
from dpagent.host.worker import off_loop
from dpagent.privileged import handover
from dpagent.privileged import metadata as verbs

# Takes the id of the network that the connection came from.
Handler = Callable[[str, asyncio.StreamReader, asyncio.StreamWriter], Awaitable[None]]
# A device, and an IP version.
Door = tuple[str, int]


class Place(NamedTuple):
    network_id: str
    # A socket stays bound to a deleted device, so it must be opened again for one that was made anew.
    incarnation: str


class Listeners:
    """With no handler, nothing listens."""

    def __init__(self, state_path: Path, handler: Handler | None) -> None:
        self._path = state_path / handover.SOCKET
        self._handler = handler
        self._servers: dict[str, dict[Door, tuple[Place, asyncio.Server]]] = {}
        self._one_at_a_time = threading.Lock()

    async def serve(self, namespace: str, places: Mapping[Door, Place]) -> None:
        """Listen on exactly these devices of the namespace."""
        servers = self._servers.setdefault(namespace, {})
        for device in [device for device, (place, _) in servers.items() if places.get(device) != place]:
            servers.pop(device)[1].close()
        for device in self._deaf(namespace):
            servers.pop(device)[1].close()
        if self._handler and (missing := sorted(places.keys() - servers.keys())):
            for device, listener in zip(missing, await off_loop(self._open, namespace, missing), strict=True):
                handler = functools.partial(self._handler, places[device].network_id)
                servers[device] = places[device], await asyncio.start_server(handler, sock=listener)
        if not servers:
            del self._servers[namespace]

    def faults(self, namespace: str) -> list[str]:
        return [f"the metadata proxy does not listen on {device}" for device, _ in self._deaf(namespace)]

    def _deaf(self, namespace: str) -> Iterator[Door]:
        for device, (_, server) in list(self._servers.get(namespace, {}).items()):
            # Another thread may be closing it.
            with contextlib.suppress(OSError, IndexError):
                if not server.sockets[0].getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
                    yield device

    def _open(self, namespace: str, devices: list[Door]) -> list[socket.socket]:
        size = handover.MOST_AT_ONCE
        batches = (devices[start : start + size] for start in range(0, len(devices), size))
        return [each for batch in batches for each in self.fetch(verbs.open_listeners, namespace, batch)]

    def fetch(self, verb: Callable[..., None], *arguments: object) -> list[socket.socket]:
        """Blocks. The sockets that a verb hands over."""
        with (
            self._one_at_a_time,
            socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as receiver,
            contextlib.ExitStack() as stack,
        ):
            self._path.unlink(missing_ok=True)
            with socket_address(self._path) as address:
                receiver.bind(address)
            stack.callback(self._path.unlink)
            self._path.chmod(0o600)
            receiver.setblocking(False)
            verb(*arguments)
            opened = socket.recv_fds(receiver, 1, handover.MOST_AT_ONCE)[1]
        return [socket.socket(fileno=descriptor) for descriptor in opened]
