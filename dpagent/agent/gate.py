"""What extensions change in the core's own flows: ports held down, and floods that pass their hook."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Set

from dpagent.model.share import Changes, Key, Kind, LocalPort, LocalSegment, Value, Verdict
from dpagent.model.view import HostView

# Each costs a flood some lookups, of which OVS allows a frame 4,096.
WATCHED_PER_SEGMENT = 100


class Gate:
    def __init__(self, view: HostView) -> None:
        self.held: Mapping[str, Verdict] = {}
        self._watched: Set[str] = frozenset()
        self._view = view
        self._crowded: set[str] = set()

    def adjust(self, changes: Changes, held: Mapping[str, Verdict], watched: Set[str]) -> Changes:
        values, changes = self._view.values, dict(changes)
        for local in self._local_ports((held.keys() ^ self.held.keys()) | (watched ^ self._watched)):
            for key in (Key(Kind.PORT, local.port.id), Key(Kind.SEGMENT, local.segment_id)):
                changes[key] = values.get(key)
        self.held, self._watched = held, watched
        return {key: self._adjusted(key, value) for key, value in changes.items()}

    def warnings(self) -> Iterator[str]:
        for segment_id in self._crowded:
            yield f"segment {segment_id}: extensions see the floods to only {WATCHED_PER_SEGMENT} ports"

    def _local_ports(self, port_ids: Iterable[str]) -> list[LocalPort]:
        found = (self._view.values.get(Key(Kind.PORT, port_id)) for port_id in port_ids)
        return [local for local in found if isinstance(local, LocalPort)]

    def _adjusted(self, key: Key, value: Value | None) -> Value | None:
        if key.kind is Kind.PORT and key.id in self.held:
            return None
        if key.kind is Kind.SEGMENT:
            self._crowded.discard(key.id)
        if not isinstance(value, LocalSegment) or not (self.held or self._watched):
            return value
        closed, watched = (
            {local.ofport for local in self._local_ports(port_ids) if local.segment_id == key.id}
            for port_ids in (self.held, self._watched)
        )
        if len(watched) > WATCHED_PER_SEGMENT:
            self._crowded.add(key.id)

        def without_closed(ofports: tuple[int, ...]) -> tuple[int, ...]:
            return tuple(ofport for ofport in ofports if ofport not in closed)

        return dataclasses.replace(
            value,
            ofports={audience: without_closed(each) for audience, each in value.ofports.items()},
            roaming_macs={mac: without_closed(each) for mac, each in value.roaming_macs.items()},
            watched=frozenset(sorted(watched)[:WATCHED_PER_SEGMENT]),
        )
