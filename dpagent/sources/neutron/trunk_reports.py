"""Binding subports to this host, and telling Neutron whether each trunk works."""

import asyncio
from collections.abc import Callable

from dpagent.sources.neutron.mirror import Mirror
from dpagent.sources.neutron.records import ACTIVE, Port, Trunk
from dpagent.sources.neutron.rpc import Rpc
from dpagent.sources.source import HostReport

_TOPIC = "trunk"
# The server takes a fraction of a second for each.
_BINDINGS_PER_CALL = 25


class TrunkReports:
    def __init__(
        self, mirror: Callable[[], Mirror], report: HostReport, refetch: Callable[[list[str]], None]
    ) -> None:
        self._mirror = mirror
        self._report = report
        self._refetch = refetch
        # The status that Neutron has had since each trunk's record was fetched.
        self._statuses: dict[str, tuple[Trunk, str | None]] = {}
        # The revision at which each subport was last sent for binding.
        self._sent: dict[str, int] = {}

    def forget(self) -> None:
        self._sent = {}

    async def send(self, rpc: Rpc) -> None:
        mirror = self._mirror()
        self._sent = {name: revision for name, revision in self._sent.items() if name in mirror.parents}
        self._statuses = {
            name: last for name, last in self._statuses.items() if mirror.trunks.get(name) is last[0]
        }
        for trunk in list(mirror.trunks.values()):
            parent = mirror.ports.get(trunk.id)
            # During a migration the server would bind subports to the target, ahead of their guest.
            if (
                parent
                and parent.active_host == mirror.host
                and parent.migration_target in (None, mirror.host)
            ):
                await self._bind(rpc, trunk)
                await self._tell_status(rpc, trunk)

    def _subports(self, trunk: Trunk) -> list[Port | None]:
        return [self._mirror().ports.get(name) for name, _ in trunk.sub_ports]

    async def _bind(self, rpc: Rpc, trunk: Trunk) -> None:
        host = self._mirror().host
        if not self._report.passes_traffic(trunk.id):
            return
        elsewhere = (port for port in self._subports(trunk) if port and port.active_host != host)
        due = {port.id: port.revision for port in elsewhere if self._sent.get(port.id) != port.revision}
        while batch := list(due)[:_BINDINGS_PER_CALL]:
            subports = [{"port_id": name, "trunk_id": trunk.trunk_id} for name in batch]
            await asyncio.to_thread(
                rpc.call, _TOPIC, "1.0", "update_subport_bindings", {"subports": subports}
            )
            self._sent |= {name: due.pop(name) for name in batch}
            self._statuses[trunk.id] = trunk, "BUILD"
            self._refetch(batch)

    def _status(self, trunk: Trunk) -> str | None:
        """None while it is too early to say."""
        host, subports = self._mirror().host, self._subports(trunk)
        if not (is_up := self._report.passes_traffic(trunk.id)):
            return None if is_up is None else "DOWN"
        if any(port and port.active_host != host for port in subports):
            return None
        if any(port and port.bindings[host].vif_type == "binding_failed" for port in subports):
            return "ERROR"
        enabled = (port for port in subports if not port or port.admin_state_up)
        working = {self._report.passes_traffic(port.id) if port else False for port in enabled}
        return None if None in working else "DEGRADED" if False in working else ACTIVE

    async def _tell_status(self, rpc: Rpc, trunk: Trunk) -> None:
        status, known = self._status(trunk), self._statuses.get(trunk.id, (trunk, trunk.status))[1]
        if status not in (None, known):
            arguments = {"trunk_id": trunk.trunk_id, "status": status}
            await asyncio.to_thread(rpc.call, _TOPIC, "1.0", "update_trunk_status", arguments)
            self._statuses[trunk.id] = trunk, status
