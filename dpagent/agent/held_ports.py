"""What extensions change in the core's own flows: ports held down, and floods that pass their hook."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Set

from dpagent.model.share import Changes, Key, Kind, LocalPort, LocalSegment, Verdict
from dpagent.model.view import HostView

# Each costs a flood some lookups, of which OVS allows a frame 4,096.
WATCHED_PER_SEGMENT = 100


class HeldPorts:
    def __init__(self, view: HostView) -> None:
        self.verdicts: Mapping[str, Verdict] = {}
        self._watched: Set[str] = frozenset()
        self._view = view
        self._crowded: set[str] = set()

    def adjust(self, changes: Changes, held: Mapping[str, Verdict], watched: Set[str]) -> Changes:
        changes = dict(changes)
        for local in self._local_ports((held.keys() ^ self.verdicts.keys()) | (watched ^ self._watched)):
            changes[Key(Kind.PORT, local.port.id)] = local
            changes[Key(Kind.SEGMENT, local.segment_id)] = self._view.local_segments.get(local.segment_id)
        self.verdicts, self._watched = held, watched
        for key, value in changes.items():
            if key.kind is Kind.PORT and key.id in held:
                changes[key] = None
            elif key.kind is Kind.SEGMENT:
                self._crowded.discard(key.id)
                changes[key] = self._adjusted(value) if value and (held or watched) else value
        return changes

    def warnings(self) -> Iterator[str]:
        for segment_id in self._crowded:
            yield f"segment {segment_id}: extensions see the floods to only {WATCHED_PER_SEGMENT} ports"

    def _local_ports(self, port_ids: Iterable[str]) -> Iterator[LocalPort]:
        return filter(None, map(self._view.local_ports.get, port_ids))

    def _adjusted(self, local: LocalSegment) -> LocalSegment:
        closed, watched = (
            {port.number for port in self._local_ports(port_ids) if port.segment_id == local.segment.id}
            for port_ids in (self.verdicts, self._watched)
        )
        if len(watched) > WATCHED_PER_SEGMENT:
            self._crowded.add(local.segment.id)
        ports = {
            audience: {number: attachment for number, attachment in each.items() if number not in closed}
            for audience, each in local.ports.items()
        }
        roaming = {mac: tuple(sorted(set(numbers) - closed)) for mac, numbers in local.roaming_macs.items()}
        watched_here = frozenset(sorted(watched)[:WATCHED_PER_SEGMENT])
        return dataclasses.replace(local, ports=ports, roaming_macs=roaming, watched=watched_here)
