"""Keeping the queues that extensions want on the NICs of each physnet."""

import asyncio
from collections.abc import Callable, Iterator, Mapping

from dpagent.host.worker import Worker
from dpagent.ovs.queues import Queues, set_queues
from dpagent.ovs.settings import SwitchSettings
from dpagent.ovs.wiring import Wiring


class UplinkQueues:
    def __init__(self, switch: SwitchSettings, wiring: Wiring, wake: Callable[[], None]) -> None:
        self.worker = Worker("queues", self._write, wake)
        self._switch = switch
        self._wiring = wiring
        self._by_nic: Mapping[str, Queues] | None = None
        self._taken: list[str] = []

    def want(self, by_physnet: Mapping[str, Queues]) -> None:
        by_bridge = {
            bridge: by_physnet[name]
            for name, bridge in self._wiring.physnet_bridges().items()
            if name in by_physnet
        }
        rows = self._wiring.inventory.interfaces.values() if by_bridge else ()
        by_nic = {
            row.name: by_bridge[row.bridge]
            for row in rows
            if row.bridge in by_bridge and row.type in ("", "system")
        }
        if by_nic != self._by_nic:
            self._by_nic = by_nic
            self.worker.request()

    async def _write(self) -> None:
        self._taken = await asyncio.to_thread(set_queues, self._switch.ovsdb_connection, self._by_nic or {})

    def warnings(self) -> Iterator[str]:
        if self.worker.error:
            yield f"guaranteed rates are not in place: {self.worker.error}"
        yield from (
            f"port {name} has a QoS of someone else's, so it guarantees no rate" for name in self._taken
        )
        if self._by_nic and self._switch.datapath_type != "system":
            yield "guaranteed rates are not enforced: only the kernel's datapath puts frames into queues"
