"""Telling Neutron which HA routers this host is the master of."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable, Mapping

from dpagent.model.resources import HA_OWNER
from dpagent.model.share import HaReport, HaState
from dpagent.sources.neutron.mirror import Mirror
from dpagent.sources.neutron.rpc import Rpc

# The push that shows the ports as bound here takes a moment.
_SECONDS_BETWEEN_CLAIMS = 5


def ha_ports(mirror: Mirror) -> dict[str, frozenset[str]]:
    """The ids of the HA ports of each router here."""
    found: defaultdict[str, set[str]] = defaultdict(set)
    for port in mirror.ports.owned_by(HA_OWNER):
        if port.device_id in mirror.routers:
            found[port.device_id].add(port.id)
    return {name: frozenset(ids) for name, ids in found.items()}


class HaReports:
    """`refetch` is given the routers whose floating IPs' statuses may no longer be as we know them."""

    def __init__(
        self, mirror: Callable[[], Mirror], refetch: Callable[[list[str]], None], request: Callable[[], None]
    ) -> None:
        self._mirror = mirror
        self._refetch = refetch
        self._request = request
        self._reported: dict[str, tuple[str, float]] = {}
        self._peers: dict[str, frozenset[str]] = {}
        self._timer: asyncio.TimerHandle | None = None

    def forget(self) -> None:
        self._reported = {}

    def _is_bound_elsewhere(self, router_id: str) -> bool:
        mirror = self._mirror()
        router = mirror.routers.get(router_id)
        ports = map(mirror.ports.get, router.masters_ports if router else ())
        return any(port and port.active_host != mirror.host for port in ports)

    def _due(self, states: Mapping[str, HaReport]) -> dict[str, str]:
        due, now = {}, time.monotonic()
        for name, (state, has_contact) in states.items():
            # Neutron knows no fault, and its own agent reports one as standby.
            word = "active" if state is HaState.ACTIVE else "standby"
            last, when = self._reported.get(name, ("", 0))
            # The server binds the ports to whoever spoke last, who may since have lost to this host.
            is_displaced = state is HaState.ACTIVE and has_contact and self._is_bound_elsewhere(name)
            if word != last or (is_displaced and now - when > _SECONDS_BETWEEN_CLAIMS):
                due[name] = word
            elif is_displaced and not self._timer:
                self._timer = asyncio.get_running_loop().call_later(_SECONDS_BETWEEN_CLAIMS, self._look_again)
        return due

    def _look_again(self) -> None:
        self._timer = None
        self._request()

    async def send(self, rpc: Rpc, states: Mapping[str, HaReport]) -> None:
        self._reported = {name: last for name, last in self._reported.items() if name in states}
        # The server takes a router's floating IPs down when the router leaves any of its hosts.
        peers = ha_ports(self._mirror()) if states else {}
        shrunk = [
            name
            for name, earlier in self._peers.items()
            if name in states and earlier - peers.get(name, frozenset())
        ]
        self._peers = peers
        if due := self._due(states):
            arguments = {"host": self._mirror().host, "states": due}
            await asyncio.to_thread(rpc.call, "q-l3-plugin", "1.5", "update_ha_routers_states", arguments)
            self._reported |= {name: (word, time.monotonic()) for name, word in due.items()}
        self._refetch(shrunk + [name for name, word in due.items() if word == "active"])
