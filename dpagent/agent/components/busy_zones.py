"""Sparing busy ports the cost of the kernel's limit on their connections.

For each new connection under a limit, the kernel goes through all those that it has counted in the zone.
So a zone that has many loses its limit, and the agent counts for it until it is nearly full.
"""

import asyncio
import contextlib
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

from dpagent.agent.components.dataplane import Dataplane
from dpagent.agent.loop import Component
from dpagent.common.errors import Failure, explain
from dpagent.ovs import conntrack, messages
from dpagent.ovs.channel import Channel
from dpagent.ovs.conntrack import Limit, ZoneOwner
from dpagent.ovs.settings import SwitchSettings
from dpagent.privileged.zones import connections_by_zone

BUSY = 1024
NO_LIMIT = 0
_NEARLY_FULL = 0.9
_TOTAL = Path("/proc/sys/net/netfilter/nf_conntrack_count")
_SECONDS_BETWEEN_GLANCES, _SECONDS_BETWEEN_COUNTS, _SECONDS_TO_STOP = 0.5, 30, 3


def limit_for(connections: int, counted: int, most: int, *, is_trusted: bool) -> int:
    """What to tell the kernel, which knows of only `counted` of a zone's connections."""
    if connections < BUSY:
        return most
    if is_trusted and connections < most * _NEARLY_FULL:
        return NO_LIMIT
    return max(1, most - max(0, connections - counted))


class BusyZones(Component):
    def __init__(self, switch: SwitchSettings, most: int, dataplane: Dataplane) -> None:
        self._switch = switch
        self._most = most
        self._dataplane = dataplane
        # These have passed their limit between two counts, so the kernel counts for them from now on.
        self._distrusted: set[ZoneOwner] = set()
        self._has_busy_zones = False
        self._is_stopping = False
        self._counting = asyncio.Lock()
        self._problem: str | None = None

    def warnings(self) -> Iterator[str]:
        if self._problem:
            yield f"the connections of busy ports can't be counted: {self._problem}"

    async def run(self) -> None:
        """A count costs as much as the table is long, so it waits until the table has grown by a tenth."""
        fewest, counted_at = 0, time.monotonic()
        while True:
            await asyncio.sleep(_SECONDS_BETWEEN_GLANCES)
            fewest = min(fewest, total := _total())
            is_overdue = time.monotonic() - counted_at > _SECONDS_BETWEEN_COUNTS
            has_grown = total - fewest >= max(BUSY, fewest // 10)
            if has_grown or (is_overdue and (self._has_busy_zones or total >= BUSY)):
                fewest, counted_at = total, time.monotonic()
                await self._count()

    async def stop(self) -> None:
        """Nobody will count, so every zone gets its limit back."""
        self._is_stopping = True
        if self._has_busy_zones or self._counting.locked():
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._count(), _SECONDS_TO_STOP)

    async def _count(self) -> None:
        bridge = self._dataplane.bridges.get(self._switch.integration_bridge)
        if not (bridge and bridge.channel):
            return
        async with self._counting:
            try:
                await self._adjust(bridge.channel)
                self._problem = None
            except (Failure, OSError) as error:
                self._problem = explain(error)
                # The next step puts the limits back.
                self._dataplane.limit_all_zones_again()

    async def _adjust(self, channel: Channel) -> None:
        switch = self._switch.rundir, channel.switch_pid, self._switch.datapath_type
        earlier_owners = dict(self._dataplane.zones.owners)
        counts = dict(await asyncio.to_thread(connections_by_zone))
        limits = await asyncio.to_thread(conntrack.read_limits, *switch)
        owners = dict(earlier_owners.items() & self._dataplane.zones.owners.items())
        beyond = {zone for zone in owners if counts.get(zone, 0) > self._most}
        self._distrusted = {owners[zone] for zone in beyond} | self._distrusted.intersection(owners.values())
        self._has_busy_zones = any(counts.get(zone, 0) >= BUSY for zone in owners)
        if flooded := [zone for zone in beyond if counts[zone] > 2 * self._most]:
            await channel.exchange(b"".join(map(messages.flush_zone, flooded)))
            counts |= dict.fromkeys(flooded, 0)
        if changes := dict(self._changes(owners, counts, limits)):
            await asyncio.to_thread(conntrack.set_limits, *switch, changes, set())

    def _changes(
        self, owners: Mapping[int, ZoneOwner], counts: Mapping[int, int], limits: Mapping[int, Limit]
    ) -> Iterator[tuple[int, int]]:
        for zone in owners.keys() & limits.keys():
            is_trusted = not self._is_stopping and owners[zone] not in self._distrusted
            wanted = limit_for(counts.get(zone, 0), limits[zone].counted, self._most, is_trusted=is_trusted)
            if wanted != limits[zone].most:
                yield zone, wanted


def _total() -> int:
    # The file is missing until the switch first uses conntrack.
    with contextlib.suppress(FileNotFoundError):
        return int(_TOTAL.read_bytes())
    return 0
