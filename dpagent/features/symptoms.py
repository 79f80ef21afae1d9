"""Noting the frames that the health checks look for."""

from collections.abc import Iterable

from dpagent.features.base import Feature
from dpagent.model.view import Changed
from dpagent.ovs.flow import Flow
from dpagent.ovs.pipeline import layout, symptoms


class Symptoms(Feature[frozenset[int]]):
    """It has one key, while any segment is in use. The value has the ofports of the physnets."""

    kind = "symptoms"
    tables = (layout.SYMPTOMS,)

    def stale(self, changed: Changed) -> Iterable[str]:
        return ["of guests"]

    def value(self, name: str) -> frozenset[int] | None:
        ofports = (uplink.ofport for uplink in self.view.locality.physnets.values())
        return frozenset(filter(None, ofports)) if self.view.local_segments else None

    def flows(self, value: frozenset[int]) -> Iterable[Flow]:
        return [*symptoms.note_refused_senders(value), symptoms.note_dhcp_clients()]
