"""Telling Neutron which ports pass traffic.

Each report can become an event for Nova, which acts on it, so only real changes are sent.
"""

import asyncio
from collections.abc import Callable, Mapping

from dpagent.common.errors import Failure
from dpagent.sources.neutron import records
from dpagent.sources.neutron.records import ACTIVE, Record
from dpagent.sources.neutron.rpc import Rpc
from dpagent.sources.source import HostReport

# The server takes up to a third of a second for each, and a newly plugged port should not wait for many.
_PORTS_PER_CALL = 5


class Progress:
    def __init__(self, host: str, report: HostReport, ports: Callable[[], Mapping[str, Record]]) -> None:
        self._host = host
        self._report = report
        self._ports = ports
        # What we said of each port bound here, and at which revision. A newer one may need our word again.
        self._said: dict[str, tuple[bool, int]] = {}
        # Plugged ports that have been bound here. Once bound elsewhere, they would look as if they arrived.
        self._leaving: set[str] = set()
        # Ports that are migrating here, and have been reported.
        self._arrived: set[str] = set()
        self._is_starting = True
        self._due: dict[str, bool] = {}

    def forget(self) -> None:
        self._said = {}

    def _forget_ended_stays(self, ports: Mapping[str, Record]) -> None:
        plugged = self._report.plugged_ids()
        here = {name: port for name, port in ports.items() if self._host in records.hosts_of(port)}
        bound = {name for name, port in here.items() if records.active_host(port) == self._host}
        if self._is_starting:
            # With no memory, only Nova's own word tells a migration's target from its source.
            self._leaving, self._is_starting = set(here), False
        self._leaving = {
            name
            for name in (self._leaving | bound) & here.keys()
            if name in plugged and records.migration_target(here[name]) != self._host
        }
        self._arrived = {name for name in (self._arrived & here.keys()) - bound if name in plugged}
        self._said = {name: said for name, said in self._said.items() if name in bound}

    def _needs_saying(self, port: Record, is_up: bool) -> bool:
        if records.active_host(port) != self._host:
            # On a migration's target, this is what lets Nova move the guest.
            return is_up and port["id"] not in self._leaving and port["id"] not in self._arrived
        if is_up and records.migration_target(port) not in (None, self._host):
            # Nova would take our report for the target's.
            return False
        said_up, revision = self._said.get(port["id"], (None, -1))
        # Our last report may still be in flight, so Neutron's status can't be trusted yet.
        if said_up is not None and said_up != is_up:
            return True
        return bool((port["status"] == ACTIVE) != is_up and revision != port["revision"])

    def _next_batch(self) -> dict[str, bool]:
        ports = dict(self._ports())
        self._forget_ended_stays(ports)
        due = {
            name: is_up
            for name, port in ports.items()
            if (is_up := self._report.passes_traffic(name)) is not None
            and self._needs_saying(port, is_up)
            and self._host in records.hosts_of(port)
        }
        # The newest come first.
        self._due = {
            name: due[name] for name in [*(due.keys() - self._due.keys()), *self._due] if name in due
        }
        return dict(list(self._due.items())[:_PORTS_PER_CALL])

    async def send_some(self, rpc: Rpc) -> bool:
        """Says whether there was anything to send."""
        if not (batch := self._next_batch()):
            return False
        ports = self._ports()
        revisions = {
            name: ports[name]["revision"]
            for name in batch
            if name in ports and records.active_host(ports[name]) == self._host
        }
        reply = await asyncio.to_thread(
            rpc.plugin,
            "update_device_list",
            "1.9",
            devices_up=[name for name, is_up in batch.items() if is_up],
            devices_down=[name for name, is_up in batch.items() if not is_up],
            agent_id=f"ovs-agent-{self._host}",
            host=self._host,
            refresh_tunnels=False,
        )
        failed = reply["failed_devices_up"] + reply["failed_devices_down"]
        self._said |= {name: (batch[name], revisions[name]) for name in revisions.keys() - failed}
        self._arrived |= batch.keys() - revisions.keys() - set(failed)
        if failed:
            # They go to the back of the queue.
            self._due = {name: up for name, up in self._due.items() if name not in failed} | dict.fromkeys(
                failed, True
            )
            raise Failure(f"neutron-server could not record the state of port {failed[0]}")
        return True
