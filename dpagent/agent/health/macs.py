"""Guests that send from a MAC that is not their port's, so that port security drops their frames."""

import contextlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

from dpagent.agent.agent import Agent
from dpagent.agent.health.base import Ages, Checker
from dpagent.agent.health.rows import Check, Result, Row
from dpagent.model.share import LocalPort
from dpagent.ovs.pipeline.symptoms import MOST_NOTED, SECONDS_NOTED, Sender

# The note of a single frame is gone by then.
_SECONDS_UNTIL_CERTAIN = SECONDS_NOTED + 5


def wrong_macs(guests: Iterable[LocalPort], refused: Iterable[Sender]) -> dict[str, set[str]]:
    """By port. Frames are also refused for an unknown tag, and before their port is wired."""
    places = {local.attachment[:2]: local for local in guests}
    found = defaultdict(set)
    for ofport, tag, mac in refused:
        untagged = places.get((ofport, None))
        local = untagged if untagged and untagged.is_transparent else places.get((ofport, tag))
        if local and mac not in local.port.macs:
            found[local.port.id].add(mac)
    return found


class Macs(Checker):
    subject = "MACs"

    def __init__(self, agent: Agent) -> None:
        super().__init__(agent)
        self._offenders = Ages[str]()
        self._has_guests = self.cached(lambda: any(self._secured()))

    def _secured(self) -> Iterator[LocalPort]:
        return (each for each in self.guests() if each.port.port_security_enabled)

    async def look(self) -> list[Row]:
        has_guests = self._has_guests()
        refused = (await self.read_symptoms()).refused if has_guests else []
        rows = list(self._faults(wrong_macs(self._secured(), refused) if refused else {}))
        if len(refused) >= MOST_NOTED:
            reason = f"frames from {MOST_NOTED:,} MACs or more are being dropped, and no more are noted"
            rows.append(Row(Check.CHECKS, self.subject, Result.WARNING, reason))
        if has_guests and not rows:
            return [Row(Check.MAC, self.host, Result.OK, "no guest has lately sent from a wrong MAC")]
        return rows

    def _faults(self, found: dict[str, set[str]]) -> Iterator[Row]:
        ports = self.agent.view.store.ports
        wrong = {name: macs - self._bridge_macs(name) for name, macs in found.items() if name in ports}
        for port_id, age in self._offenders.of(name for name, macs in wrong.items() if macs).items():
            macs = min(wrong[port_id]) + (" and others" if len(wrong[port_id]) > 1 else "")
            yield Row(
                Check.MAC,
                port_id,
                Result.FAILED if age >= _SECONDS_UNTIL_CERTAIN else Result.WARNING,
                f"port {port_id} has the MAC {ports[port_id].mac_address}, "
                f"but its guest sends from {macs}; port security drops those frames",
            )

    def _bridge_macs(self, port_id: str) -> set[str]:
        """The Linux bridge of a hybrid plug sends a few frames of its own."""
        plug, macs = self.agent.view.plugs.get(port_id), set()
        if plug and plug.name.startswith("qvo"):
            for prefix in ("qbr", "qvb"):
                with contextlib.suppress(OSError):
                    macs.add(Path("/sys/class/net", prefix + plug.name[3:], "address").read_text().strip())
        return macs
