"""Each filtered port's conntrack zone: emptied before a new port uses it, and limited in size."""

import contextlib
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from dpagent.ovs import appctl, messages

_ZONES_PER_COMMAND = 500


class ZoneOwner(NamedTuple):
    """Connections are kept only while all of this stays the same."""

    name: str
    network_id: str | None = None
    plug_id: object = None


class Zones:
    def __init__(self) -> None:
        self._owners: dict[int, ZoneOwner] = {}
        self.owners: Mapping[int, ZoneOwner] = self._owners
        self._zone_of: dict[str, int] = {}
        self._to_flush: set[int] = set()
        # The last owner's flows may open connections until the commit, so these are flushed after it too.
        self._handed_on: set[int] = set()
        self._to_limit: set[int] = set()
        self._to_unlimit: set[int] = set()

    def restore(self, earlier_owners: Mapping[int, ZoneOwner]) -> None:
        """Call after the first assignments. A port that had its zone before keeps its connections."""
        for zone, earlier in earlier_owners.items():
            if not (owner := self._owners.get(zone)):
                self._give_up(zone)
            elif owner == earlier._replace(network_id=earlier.network_id or owner.network_id):
                self._to_flush.discard(zone)
            else:
                self._handed_on.add(zone)

    def assign(self, owner: ZoneOwner, zone: int | None) -> None:
        old = self._zone_of.pop(owner.name, None)
        if old is not None and old != zone and old in self._owners and self._owners[old].name == owner.name:
            del self._owners[old]
            self._give_up(old)
        if zone is not None:
            if self._owners.get(zone) != owner:
                if zone in self._owners or zone in self._to_flush:
                    self._handed_on.add(zone)
                self._to_flush.add(zone)
                self._to_limit.add(zone)
            self._owners[zone], self._zone_of[owner.name] = owner, zone

    def _give_up(self, zone: int) -> None:
        self._to_flush.add(zone)
        self._to_unlimit.add(zone)

    def flush_requests(self) -> bytes:
        return b"".join(map(messages.flush_zone, self._to_flush))

    def flushed(self) -> bytes:
        """Call after the commit that followed the requests. Returns those to send now."""
        again, self._to_flush, self._handed_on = self._handed_on, set(), set()
        return b"".join(map(messages.flush_zone, again))

    def limits_lost(self) -> None:
        """ovs-vswitchd keeps limits in memory only."""
        self._to_limit.update(self._owners)

    def take_limit_changes(self) -> tuple[set[int], set[int]]:
        """The zones that need a limit, and those that need it no longer."""
        add = {zone for zone in self._to_limit if zone in self._owners}
        drop = {zone for zone in self._to_unlimit if zone not in self._owners}
        self._to_limit, self._to_unlimit = set(), set()
        return add, drop


class Limit(NamedTuple):
    # 0 for none.
    most: int
    # The kernel counts only the connections that were opened under a limit.
    counted: int

    @property
    def is_reached(self) -> bool:
        return self.counted >= self.most > 0


def set_limits(rundir: Path, pid: int, datapath_type: str, limits: Mapping[int, int], drop: set[int]) -> None:
    """Blocks. Before OVS 3.3, only the control socket can set these."""
    datapath = f"{datapath_type}@ovs-{datapath_type}"
    with appctl.connected(rundir, pid) as run:
        for zones in _batches(limits):
            run("dpctl/ct-set-limits", datapath, *(f"zone={zone},limit={limits[zone]}" for zone in zones))
        for zones in _batches(drop):
            # There may be none to remove.
            with contextlib.suppress(appctl.Refused):
                run("dpctl/ct-del-limits", datapath, "zone=" + ",".join(map(str, zones)))


def read_limits(rundir: Path, pid: int, datapath_type: str) -> dict[int, Limit]:
    """Blocks."""
    with appctl.connected(rundir, pid) as run:
        listing = run("dpctl/ct-get-limits", f"{datapath_type}@ovs-{datapath_type}")
    found = (map(int, each) for each in re.findall(r"zone=(\d+),limit=(\d+),count=(\d+)", listing))
    return {zone: Limit(most, counted) for zone, most, counted in found}


def count(rundir: Path, pid: int, datapath_type: str, zone: int) -> int:
    """Blocks."""
    with appctl.connected(rundir, pid) as run:
        listing = run("dpctl/ct-stats-show", f"{datapath_type}@ovs-{datapath_type}", f"zone={zone}")
    return sum(map(int, re.findall(r"Total: (\d+)", listing)))


def _batches(zones: Iterable[int]) -> Iterator[list[int]]:
    ordered = sorted(zones)
    return (
        ordered[start : start + _ZONES_PER_COMMAND] for start in range(0, len(ordered), _ZONES_PER_COMMAND)
    )
