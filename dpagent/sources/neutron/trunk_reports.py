"""Binding subports to this host, and telling Neutron whether each trunk works."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from dpagent.sources.neutron.mirror import Mirror
from dpagent.sources.neutron.records import ACTIVE, Port, Trunk
from dpagent.sources.neutron.rpc import Refused, Rpc, checked
from dpagent.sources.source import HostReport

_TOPIC = "trunk"
# The server takes a fraction of a second for each.
_BINDINGS_PER_CALL = 25
# When a parent turns ACTIVE, the server binds all its subports by itself. After this pause, it has stopped.
SECONDS_WITHOUT_PROGRESS = 5.0


@dataclass(slots=True)
class _Progress:
    # The subports that were still to be bound at the last look, with their revisions.
    due: dict[str, int] = field(default_factory=dict)
    # The revision at which each subport was last sent for binding.
    sent: dict[str, int] = field(default_factory=dict)
    per_call: int = _BINDINGS_PER_CALL
    wait_until: float = 0
    # The status that Neutron has had since this record was fetched.
    told: tuple[Trunk, str] | None = None
    # The server changes the status as it binds and migrates ports, perhaps just after the record was fetched.
    must_tell: bool = False


class TrunkReports:
    def __init__(self, mirror: Callable[[], Mirror], report: HostReport, request: Callable[[], None]) -> None:
        """`request` has `send` called again."""
        self._mirror = mirror
        self._report = report
        self._request = request
        self._progress: dict[str, _Progress] = {}
        self._timer: asyncio.TimerHandle | None = None

    def forget(self) -> None:
        for progress in self._progress.values():
            progress.sent = {}

    async def send(self, rpc: Rpc, turn: asyncio.Lock) -> None:
        """Each trunk gets one batch, so that a large one holds up no other. Ports' reports hold `turn`."""
        trunks = dict(self._mirror().trunks)
        self._progress = {name: self._progress.get(name) or _Progress() for name in trunks}
        refusals = []
        for trunk in trunks.values():
            try:
                await self._bind(rpc, trunk, turn)
                await self._tell_status(rpc, trunk)
            except Refused as error:
                refusals.append(f"trunk {trunk.trunk_id}: {error}")
        if refusals:
            raise Refused(refusals[0])

    def _is_ours(self, trunk: Trunk) -> bool:
        """During a migration the server would bind subports to the target, ahead of their guest."""
        host, parent = self._mirror().host, self._mirror().ports.get(trunk.id)
        return bool(parent and parent.active_host == host and parent.migration_target in (None, host))

    def _subports(self, trunk: Trunk) -> list[Port | None]:
        ports = self._mirror().ports
        return [ports.get(name) for name, _ in trunk.sub_ports]

    def _look(self, trunk: Trunk) -> dict[str, int]:
        progress, host = self._progress[trunk.id], self._mirror().host
        is_ready = self._is_ours(trunk) and self._report.passes_traffic(trunk.id)
        subports = filter(None, self._subports(trunk) if is_ready else ())
        elsewhere = {port.id: port.revision for port in subports if port.active_host != host}
        if progress.due.keys() - elsewhere.keys() - progress.sent.keys() and elsewhere:
            progress.wait_until = time.monotonic() + SECONDS_WITHOUT_PROGRESS
        progress.sent = {name: last for name, last in progress.sent.items() if elsewhere.get(name) == last}
        progress.due = {name: revision for name, revision in elsewhere.items() if name not in progress.sent}
        if not elsewhere:
            progress.per_call, progress.wait_until = _BINDINGS_PER_CALL, 0
        return progress.due

    async def _bind(self, rpc: Rpc, trunk: Trunk, turn: asyncio.Lock) -> None:
        progress = self._progress[trunk.id]
        if not self._look(trunk):
            return
        # The report of the parent goes first.
        async with turn:
            batch = dict(list(self._look(trunk).items())[: progress.per_call])
        if progress.wait_until > time.monotonic():
            if self._timer:
                self._timer.cancel()
            self._timer = asyncio.get_running_loop().call_later(SECONDS_WITHOUT_PROGRESS, self._request)
        elif batch:
            arguments = {"subports": [{"port_id": name, "trunk_id": trunk.trunk_id} for name in batch]}
            progress.must_tell = True
            reply = await asyncio.to_thread(rpc.call, _TOPIC, "1.0", "update_subport_bindings", arguments)
            if len(batch) == 1 or checked(reply, dict[str, list[object]]).get(trunk.trunk_id):
                progress.sent |= batch
            else:
                # It has given up at one that it can't bind, and does not say which.
                progress.per_call = 1
            self._request()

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
        progress = self._progress[trunk.id]
        known = progress.told[1] if progress.told and progress.told[0] is trunk else trunk.status
        if not self._is_ours(trunk):
            progress.must_tell = True
        elif (status := self._status(trunk)) and (status != known or progress.must_tell):
            arguments = {"trunk_id": trunk.trunk_id, "status": status}
            await asyncio.to_thread(rpc.call, _TOPIC, "1.0", "update_trunk_status", arguments)
            progress.told, progress.must_tell = (trunk, status), False
