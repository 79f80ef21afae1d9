"""Telling Neutron which ports pass traffic.

Each report can become an event for Nova, which acts on it, so only real changes are sent.
"""

import asyncio
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

from msgspec import Struct

from dpagent.common.layered import differing
from dpagent.model.resources import (
    AGENT_GATEWAY_OWNER,
    DISTRIBUTED_OWNER,
    GATEWAY_OWNER,
    HA_INTERFACE_OWNER,
    SNAT_OWNER,
)
from dpagent.sources.neutron.records import ACTIVE, Port
from dpagent.sources.neutron.rpc import Refused, Rpc, checked
from dpagent.sources.source import HostReport

# The server takes up to a third of a second for each, and a newly plugged port should not wait for many.
_PORTS_PER_CALL = 5
_REPLICATED_OWNERS = HA_INTERFACE_OWNER, GATEWAY_OWNER, SNAT_OWNER, DISTRIBUTED_OWNER


class _Reply(Struct):
    failed_devices_up: list[str]
    failed_devices_down: list[str]


def _is_subport(port: Port | None) -> bool:
    return bool(port and port.device_owner == "trunk:subport")


class PortReports:
    def __init__(
        self,
        host: str,
        report: HostReport,
        ports: Callable[[], Mapping[str, Port]],
        stand_ins: Callable[[str], Iterable[str]] = lambda port_id: (),
    ) -> None:
        """`ports` copies the host's own. `stand_ins` carry the traffic of an agent gateway."""
        self._stand_ins = stand_ins
        self._host = host
        self._report = report
        self._ports = ports
        # Our last report of each port bound here, and at which revision. A newer one may need another.
        self._reported: dict[str, tuple[bool, int]] = {}
        # Plugged ports that have been bound here. Once bound elsewhere, they would look as if they arrived.
        self._leaving: set[str] = set()
        # Ports that are migrating here, and have been reported.
        self._arrived: set[str] = set()
        # An HA router's ports that are bound to another host, and have been reported.
        self._replicas: set[str] = set()
        # Neutron keeps this host's binding of a distributed interface until it has been reported down.
        self._distributed: set[str] = set()
        self._is_starting = True
        self._due: dict[str, bool] = {}
        # At the last look: the ports, those that were plugged, and their states.
        self._seen: Sequence[Mapping[str, object]] = {}, {}, {}
        self._unchecked: set[str] = set()

    def forget(self) -> None:
        self._reported, self._replicas = {}, set()
        self._unchecked.update(self._seen[0])

    def _take_stale(self, ports: Mapping[str, Port]) -> set[str]:
        """The ports that may need a report, or have left."""
        now = ports, dict.fromkeys(self._report.plugged_ids(), True), self._report.port_states()
        stale = self._unchecked.union(self._due, *map(differing, self._seen, now))
        # The state of these is that of other ports.
        gateways = {
            name for name in stale if name in ports and ports[name].device_owner == AGENT_GATEWAY_OWNER
        }
        self._seen, self._unchecked = now, gateways
        return stale

    def _follow_move(self, name: str, port: Port | None) -> None:
        # A subport has no plug of its own.
        is_plugged = name in self._report.plugged_ids() or bool(port and self._passes_traffic(port))
        is_bound = bool(port and port.active_host == self._host)
        is_here = bool(port and is_plugged and self._host in port.hosts)
        if not (port and is_here) or port.migration_target == self._host:
            self._leaving.discard(name)
        # With no memory, only Nova's own word tells a migration's target from its source.
        elif is_bound or self._is_starting:
            self._leaving.add(name)
        if not is_plugged:
            self._replicas.discard(name)
        if is_bound or not is_here:
            self._arrived.discard(name)
        if not is_bound:
            self._reported.pop(name, None)

    def _needs_report(self, port: Port, is_up: bool) -> bool:
        if port.active_host != self._host:
            # On a migration's target, this is what lets Nova move the guest.
            return is_up and port.id not in self._leaving and port.id not in self._arrived
        was_up, revision = self._reported.get(port.id, (is_up, -1))
        # Our last report may still be in flight, so Neutron's status can't be trusted yet.
        differs = was_up != is_up or ((port.status == ACTIVE) != is_up and revision != port.revision)
        # Nova would take our report for that of a migration's target.
        return differs and not (is_up and port.migration_target not in (None, self._host))

    def _needs_flooding(self, port: Port, is_up: bool) -> bool:
        """A standby's report is what makes l2population have other hosts flood to this one."""
        return is_up and port.device_owner in _REPLICATED_OWNERS and port.id not in self._replicas

    def _passes_traffic(self, port: Port) -> bool | None:
        if port.device_owner == AGENT_GATEWAY_OWNER and port.id not in self._report.plugged_ids():
            return any(map(self._report.passes_traffic, self._stand_ins(port.id))) or None
        return self._report.passes_traffic(port.id)

    def _next_batch(self, ports: Mapping[str, Port], failed: Collection[str]) -> dict[str, bool]:
        stale, plugged = self._take_stale(ports), self._report.plugged_ids()
        for name in stale:
            self._follow_move(name, ports.get(name))
        self._is_starting = False
        due = {
            name: is_up
            for name in sorted(stale)
            if (port := ports.get(name))
            and (is_up := self._passes_traffic(port)) is not None
            and (
                self._needs_report(port, is_up)
                if self._host in port.hosts
                else self._needs_flooding(port, is_up)
            )
        }
        due |= dict.fromkeys((name for name in self._distributed if name not in plugged), False)
        # The newest come first. Nova waits for a trunk's parent, but not for its subports.
        new = sorted(due.keys() - self._due.keys(), key=lambda name: _is_subport(ports.get(name)))
        self._due = {name: due[name] for name in [*new, *self._due] if name in due}
        return dict([each for each in self._due.items() if each[0] not in failed][:_PORTS_PER_CALL])

    async def send(self, rpc: Rpc, turn: asyncio.Lock) -> None:
        """A port that the server fails on does not hold up the others."""
        failed: set[str] = set()
        while True:
            async with turn:
                ports = self._ports()
                if not (batch := self._next_batch(ports, failed)):
                    break
                failed |= await self._send_batch(rpc, batch, [ports[name] for name in batch if name in ports])
        if failed:
            raise Refused(f"neutron-server could not record the state of port {min(failed)}")

    async def _send_batch(self, rpc: Rpc, batch: dict[str, bool], ports: list[Port]) -> set[str]:
        """Returns the ports whose state the server could not record."""
        revisions = {port.id: port.revision for port in ports if port.active_host == self._host}
        answer = await asyncio.to_thread(
            rpc.plugin,
            "update_device_list",
            "1.9",
            devices_up=[name for name, is_up in batch.items() if is_up],
            devices_down=[name for name, is_up in batch.items() if not is_up],
            agent_id=f"ovs-agent-{self._host}",
            host=self._host,
            refresh_tunnels=False,
        )
        reply = checked(answer, _Reply)
        failed = {*reply.failed_devices_up, *reply.failed_devices_down}
        self._reported |= {name: (batch[name], revisions[name]) for name in revisions.keys() - failed}
        self._arrived |= batch.keys() - revisions.keys() - failed
        self._replicas |= batch.keys() - revisions.keys() - failed
        self._distributed |= {port.id for port in ports if port.device_owner == DISTRIBUTED_OWNER}
        self._distributed -= {name for name, is_up in batch.items() if not is_up}
        return failed
