"""Telling Neutron which ports' leases are ready.

Neutron waits for this after a port is created or given new addresses. At any other time the report would
make a DOWN port ACTIVE, though its guest is unplugged. So each report is saved, and sent only once.
"""

import asyncio
import logging
import zlib
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import TypedDict

from dpagent.common.layered import differing
from dpagent.common.state_file import StateFile, UnusableState
from dpagent.model import resources
from dpagent.sources.feed import Feed
from dpagent.sources.neutron.records import ACTIVE, Port
from dpagent.sources.neutron.rpc import Rpc
from dpagent.sources.source import HostReport

LOG = logging.getLogger(__name__)

_LEASES_PER_CALL = 50


class _Saved(TypedDict):
    ports: dict[str, int]


def _digest(mac: str, addresses: Iterable[object]) -> int:
    return zlib.crc32(" ".join([mac, *sorted(map(str, addresses))]).encode())


def _digest_of(port: Port) -> int:
    return _digest(port.mac_address, (address for address, _ in port.fixed_ips))


class LeaseReports:
    def __init__(
        self,
        host: str,
        report: HostReport,
        ports: Callable[[], Mapping[str, Port]],
        path: Path,
        on_change: Callable[[], None],
    ) -> None:
        self._host = host
        self._report = report
        self._ports = ports
        self._file = StateFile(path, _Saved, 1)
        self.saving = Feed(f"{path} can't be saved, so a restart would repeat reports", self._save, on_change)
        # A digest of the addresses that each port had when it was reported.
        self._reported: dict[str, int] = {}
        try:
            self._reported = saved["ports"] if (saved := self._file.load()) else {}
        except UnusableState as error:
            LOG.warning("%s, so leases are reported again", error)
        # The DHCP servers' clients at the last look, and the ids of those that may need a report.
        self._clients: Mapping[str, resources.Port] = {}
        self._unsettled: set[str] = set()

    def ports_changed(self, port_ids: Iterable[str]) -> None:
        self._unsettled.update(name for name in port_ids if name in self._clients)

    def _must_wait(self, port: Port) -> bool:
        """Of a port on this host we know whether it is plugged, so its report can wait until it is."""
        is_down_here = port.status != ACTIVE and port.active_host == self._host
        return is_down_here and not self._report.passes_traffic(port.id)

    def _next_batch(self) -> dict[str, int]:
        ports, due, clients = self._ports(), {}, self._report.dhcp_clients()
        self._unsettled.update(differing(self._clients, clients))
        self._clients, is_active = clients, {}
        for name in sorted(self._unsettled):
            client, port = clients.get(name), ports.get(name)
            if not (client and port) or self._reported.get(name) == _digest_of(port):
                self._unsettled.remove(name)
                continue
            # Addresses that change back need a report too.
            self._reported.pop(name, None)
            served = _digest(client.mac_address, client.fixed_ips)
            if served == _digest_of(port) and not self._must_wait(port):
                due[name], is_active[name] = served, port.status == ACTIVE
        # Nobody waits for one that is ACTIVE already.
        in_order = sorted(due, key=is_active.__getitem__)
        return {name: due[name] for name in in_order[:_LEASES_PER_CALL]}

    async def send(self, rpc: Rpc, turn: asyncio.Lock) -> None:
        while True:
            async with turn:
                if not (batch := self._next_batch()):
                    return
                await asyncio.to_thread(rpc.plugin, "dhcp_ready_on_ports", "1.5", port_ids=list(batch))
            self._reported |= batch
            for name in self._reported.keys() - self._ports().keys():
                del self._reported[name]
            await self.saving.attempt()

    async def _save(self) -> None:
        await asyncio.to_thread(self._file.save, _Saved(ports=dict(self._reported)), durable=False)
