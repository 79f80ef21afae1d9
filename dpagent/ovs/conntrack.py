"""Each filtered port's conntrack zone: emptied before a new port uses it, and limited in size."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from dpagent.ovs import appctl, messages

_ZONES_PER_COMMAND = 500


class Zones:
    def __init__(self) -> None:
        self._owners: dict[int, str] = {}
        self._zone_of: dict[str, int] = {}
        self._to_flush: set[int] = set()
        self._to_limit: set[int] = set()
        self._to_unlimit: set[int] = set()

    def restore(self, earlier_owners: Mapping[int, str]) -> None:
        """Call after the first assignments. A port that had its zone before keeps its connections."""
        for zone, port_id in earlier_owners.items():
            if self._owners.get(zone) == port_id:
                self._to_flush.discard(zone)
            elif zone not in self._owners:
                self._give_up(zone)

    def assign(self, port_id: str, zone: int | None) -> None:
        old = self._zone_of.pop(port_id, None)
        if old is not None and old != zone and self._owners.get(old) == port_id:
            del self._owners[old]
            self._give_up(old)
        if zone is not None:
            if self._owners.get(zone) != port_id:
                self._to_flush.add(zone)
                self._to_limit.add(zone)
            self._owners[zone], self._zone_of[port_id] = port_id, zone

    def _give_up(self, zone: int) -> None:
        self._to_flush.add(zone)
        self._to_unlimit.add(zone)

    def flush_requests(self) -> bytes:
        return b"".join(map(messages.flush_zone, self._to_flush))

    def flushed(self) -> None:
        self._to_flush.clear()

    def limits_lost(self) -> None:
        """ovs-vswitchd keeps limits in memory only."""
        self._to_limit.update(self._owners)

    def take_limit_changes(self) -> tuple[set[int], set[int]]:
        """The zones that need a limit, and those that need it no longer."""
        add = {zone for zone in self._to_limit if zone in self._owners}
        drop = {zone for zone in self._to_unlimit if zone not in self._owners}
        self._to_limit, self._to_unlimit = set(), set()
        return add, drop


def set_limits(rundir: Path, pid: int, datapath_type: str, limit: int, add: set[int], drop: set[int]) -> None:
    """Blocks. Before OVS 3.3, only the control socket can set these."""
    datapath = f"{datapath_type}@ovs-{datapath_type}"
    with appctl.connected(rundir, pid) as run:
        for zones in _batches(add):
            run("dpctl/ct-set-limits", datapath, *(f"zone={zone},limit={limit}" for zone in zones))
        for zones in _batches(drop):
            # There may be none to remove.
            with contextlib.suppress(appctl.Refused):
                run("dpctl/ct-del-limits", datapath, "zone=" + ",".join(map(str, zones)))


def _batches(zones: Iterable[int]) -> Iterator[list[int]]:
    ordered = sorted(zones)
    return (
        ordered[start : start + _ZONES_PER_COMMAND] for start in range(0, len(ordered), _ZONES_PER_COMMAND)
    )
