"""Having ovsdb-server listen on loopback, where Nova or our own `ovsdb_connection` expects it."""

import asyncio
import logging
import time
from collections.abc import Callable

from dpagent.common.errors import Failure
from dpagent.host.worker import Worker
from dpagent.ovs import direct
from dpagent.ovs.endpoints import Endpoint, is_listening
from dpagent.ovs.settings import SwitchSettings

LOG = logging.getLogger(__name__)

_PAUSES = (0, 0.01, 0.05, 0.2, 0.7)


def deaf_server(endpoint: Endpoint) -> str:
    return (
        "ovsdb-server does not listen at {}:{}, where Nova looks for it by default; "
        "start it with --remote=db:Open_vSwitch,Open_vSwitch,manager_options"
    ).format(*endpoint)


def reachable_connection(switch: SwitchSettings) -> str:
    """For a command that looks once, and opens no listener."""
    if switch.ovsdb_connection == switch.local_connection or not switch.ovsdb_listener:
        return switch.ovsdb_connection
    return switch.ovsdb_connection if is_listening(switch.ovsdb_listener) else switch.local_connection


class OvsdbListener:
    def __init__(self, switch: SwitchSettings, wake: Callable[[], None]) -> None:
        self._switch = switch
        self._worker = Worker("OVSDB's listener", lambda: asyncio.to_thread(self._open), wake)

    @property
    def is_idle(self) -> bool:
        return self._worker.is_idle

    def check(self) -> None:
        if self._switch.ovsdb_listener and self._worker.is_idle and not self._worker.error:
            self._worker.request()

    def _open(self) -> None:
        endpoint = self._switch.ovsdb_listener
        if not endpoint or is_listening(endpoint):
            return
        direct.add_listener(self._switch.local_connection, endpoint)
        for pause in _PAUSES:
            time.sleep(pause)
            if is_listening(endpoint):
                LOG.info("ovsdb-server now listens at %s:%d", *endpoint)
                return
        # Nova may be set up to use the Unix socket, so this is a fault only if we need the listener too.
        if self._switch.ovsdb_connection != self._switch.local_connection:
            raise Failure(deaf_server(endpoint))
        LOG.warning("%s", deaf_server(endpoint))
