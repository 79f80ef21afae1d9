"""Telling Neutron which ports pass traffic and have their leases ready. Only differences are sent."""

import asyncio
from collections.abc import Callable, Mapping

from dpagent.common.errors import Failure
from dpagent.sources.neutron import records
from dpagent.sources.neutron.records import ACTIVE, Record
from dpagent.sources.neutron.rpc import Rpc
from dpagent.sources.source import HostReport

# The server takes up to a third of a second for each, and a newly plugged port should not wait for many.
_PORTS_PER_CALL = 5
_LEASES_PER_CALL = 50


class Progress:
    def __init__(self, host: str, report: HostReport, ports: Callable[[], Mapping[str, Record]]) -> None:
        self._host = host
        self._report = report
        self._ports = ports
        # What we said of each port, and at which of its revisions. A newer one may wait for our word again.
        self._said: dict[str, tuple[bool, int]] = {}
        self._said_ready: dict[str, int] = {}
        self._due: dict[str, bool] = {}

    def forget(self) -> None:
        self._said, self._said_ready = {}, {}

    def _needs_saying(self, port: Record, is_up: bool) -> bool:
        said_up, revision = self._said.get(port["id"], (None, -1))
        if records.active_host(port) != self._host:
            # On a migration's target, this is what lets Nova go on.
            return is_up and not said_up
        # What we said before may yet change the status that we see.
        if said_up is not None and said_up != is_up:
            return True
        return bool((port["status"] == ACTIVE) != is_up and revision != port["revision"])

    def _next_batch(self) -> dict[str, bool]:
        ports = dict(self._ports())
        self._said = {name: said for name, said in self._said.items() if name in ports}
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

    def _ready_leases(self) -> dict[str, int]:
        ports = self._ports()
        self._said_ready = {name: revision for name, revision in self._said_ready.items() if name in ports}
        ready = {}
        for client in self._report.dhcp_clients():
            port = ports.get(client.id)
            if port and port["status"] != ACTIVE and self._said_ready.get(client.id) != port["revision"]:
                served = client.mac_address, sorted(map(str, client.fixed_ips))
                if served == (port["mac_address"], sorted(address for address, _ in port["fixed_ips"])):
                    ready[client.id] = port["revision"]
        return dict(list(ready.items())[:_LEASES_PER_CALL])

    async def send(self, rpc: Rpc) -> None:
        while True:
            if ready := self._ready_leases():
                await asyncio.to_thread(rpc.plugin, "dhcp_ready_on_ports", "1.5", port_ids=list(ready))
                self._said_ready |= ready
            if batch := self._next_batch():
                await self._send_states(rpc, batch)
            elif not ready:
                return

    async def _send_states(self, rpc: Rpc, batch: dict[str, bool]) -> None:
        ports = self._ports()
        said = {name: (is_up, ports[name]["revision"]) for name, is_up in batch.items() if name in ports}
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
        self._said |= {name: entry for name, entry in said.items() if name not in failed}
        if failed:
            # They go to the back of the queue.
            self._due = {name: up for name, up in self._due.items() if name not in failed} | dict.fromkeys(
                failed, True
            )
            raise Failure(f"neutron-server could not record the state of port {failed[0]}")
