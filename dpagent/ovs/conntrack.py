"""Each filtered port's conntrack zone: emptied before a new port uses it, and limited in size."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from ovs.unixctl.client import UnixctlClient

from dpagent.common.errors import Failure
from dpagent.common.files import socket_address
from dpagent.ovs import messages

_ZONES_PER_COMMAND = 500


class Zones:
    def __init__(self) -> None:
        self.owners: dict[int, str] = {}
        self._zone_of: dict[str, int] = {}
        self._to_flush: set[int] = set()
        self._limited: set[int] = set()

    def assign(self, port_id: str, zone: int | None, *, holds_own_connections: bool = False) -> None:
        old = self._zone_of.pop(port_id, None)
        if old is not None and old != zone and self.owners.get(old) == port_id:
            del self.owners[old]
            self._to_flush.add(old)
        if zone is not None:
            if self.owners.get(zone) != port_id and not holds_own_connections:
                self._to_flush.add(zone)
            self.owners[zone], self._zone_of[port_id] = port_id, zone

    def flush_requests(self) -> bytes:
        return b"".join(map(messages.flush_zone, self._to_flush))

    def flushed(self) -> None:
        self._to_flush.clear()

    def limits_lost(self) -> None:
        """ovs-vswitchd keeps limits in memory only."""
        self._limited.clear()

    def take_limit_changes(self) -> tuple[set[int], set[int]]:
        """The zones that need a limit, and those that need it no longer."""
        before, self._limited = self._limited, set(self.owners)
        return self._limited - before, before - self._limited


def set_limits(rundir: Path, pid: int, datapath_type: str, limit: int, add: set[int], drop: set[int]) -> None:
    """Blocks. Before OVS 3.3, only the control socket can set these."""
    datapath = f"{datapath_type}@ovs-{datapath_type}"
    path = _control_socket(rundir, pid)
    with socket_address(path) as address:
        error, client = UnixctlClient.create(address)
    if error:
        raise Failure(f"can't connect to {path}: {os.strerror(error)}")
    commands = [("set", [f"zone={zone},limit={limit}" for zone in zones]) for zones in _batches(add)]
    commands += [("del", ["zone=" + ",".join(map(str, zones))]) for zones in _batches(drop)]
    try:
        for verb, arguments in commands:
            error, refusal, _ = client.transact(f"dpctl/ct-{verb}-limits", [datapath, *arguments])
            if error or (refusal and verb == "set"):
                raise Failure(os.strerror(error) if error else " ".join(refusal.split()))
    finally:
        client.close()


def _batches(zones: Iterable[int]) -> Iterator[list[int]]:
    ordered = sorted(zones)
    return (
        ordered[start : start + _ZONES_PER_COMMAND] for start in range(0, len(ordered), _ZONES_PER_COMMAND)
    )


def _control_socket(rundir: Path, pid: int) -> Path:
    usual = rundir / f"ovs-vswitchd.{pid}.ctl"
    if usual.exists():
        return usual
    try:
        arguments = Path(f"/proc/{pid}/cmdline").read_text(errors="replace").replace("=", "\0").split("\0")
        return rundir / arguments[arguments.index("--unixctl") + 1]
    except (OSError, ValueError):
        # From another PID namespace, its number means nothing.
        return max(rundir.glob("ovs-vswitchd.*.ctl"), key=os.path.getmtime, default=usual)
