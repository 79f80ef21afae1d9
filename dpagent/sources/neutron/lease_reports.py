"""Telling Neutron which ports' leases are ready.

Neutron waits for this after a port is created or given new addresses. At any other time the report would
make a DOWN port ACTIVE, though its guest is unplugged. So what was said is saved, and said only once.
"""

import asyncio
import contextlib
import json
import zlib
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from dpagent.common.files import replace_file
from dpagent.sources.neutron import records
from dpagent.sources.neutron.records import ACTIVE, Record
from dpagent.sources.neutron.rpc import Rpc
from dpagent.sources.source import HostReport

_FORMAT = 1
_LEASES_PER_CALL = 50


def _digest(mac: str, addresses: Iterable[object]) -> int:
    return zlib.crc32(" ".join([mac, *sorted(map(str, addresses))]).encode())


def _digest_of(port: Record) -> int:
    return _digest(port["mac_address"], (address for address, _ in port["fixed_ips"]))


class LeaseReports:
    def __init__(
        self, host: str, report: HostReport, ports: Callable[[], Mapping[str, Record]], path: Path
    ) -> None:
        self._host = host
        self._report = report
        self._ports = ports
        self._path = path
        # A digest of the addresses that each port had when it was reported.
        self._said: dict[str, int] = {}
        with contextlib.suppress(OSError, RecursionError, *records.MALFORMED):
            saved = json.loads(path.read_bytes())
            self._said = dict(saved["ports"]) if saved["format"] == _FORMAT else {}
        # The records that are known to be reported. One is replaced, never edited, when its port changes.
        self._settled: dict[str, Record] = {}

    def _must_wait(self, port: Record) -> bool:
        """Of a port on this host we know whether it is plugged, so its report can wait until it is."""
        is_down_here = port["status"] != ACTIVE and records.active_host(port) == self._host
        return is_down_here and not self._report.passes_traffic(port["id"])

    def _next_batch(self) -> dict[str, int]:
        ports, due, settled = dict(self._ports()), {}, {}
        for client in self._report.dhcp_clients():
            if not (port := ports.get(client.id)):
                continue
            if self._settled.get(client.id) is port or self._said.get(client.id) == _digest_of(port):
                settled[client.id] = port
                continue
            # Addresses that change back need a report too.
            self._said.pop(client.id, None)
            served = _digest(client.mac_address, client.fixed_ips)
            if served == _digest_of(port) and not self._must_wait(port):
                due[client.id] = served
        self._settled = settled
        # Nobody waits for one that is ACTIVE already.
        in_order = sorted(due, key=lambda name: ports[name]["status"] == ACTIVE)
        return {name: due[name] for name in in_order[:_LEASES_PER_CALL]}

    async def send_some(self, rpc: Rpc) -> bool:
        """Says whether there was anything to send."""
        if not (batch := self._next_batch()):
            return False
        await asyncio.to_thread(rpc.plugin, "dhcp_ready_on_ports", "1.5", port_ids=list(batch))
        ports = self._ports()
        self._said = {name: digest for name, digest in (self._said | batch).items() if name in ports}
        content = json.dumps({"format": _FORMAT, "ports": self._said})
        # With a full disk, the next start only repeats the reports.
        with contextlib.suppress(OSError):
            await asyncio.to_thread(replace_file, self._path, content, mode=0o600)
        return True
