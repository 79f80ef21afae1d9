"""Sharing the host's rate of lines, so that one port's flood can't use up another's share."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

# Decisions come in batches, so the host's bucket must hold what it earns between two.
_SECONDS_HELD = 0.25


@dataclass(slots=True)
class _Bucket:
    rate: float
    size: float
    tokens: float
    filled_at: float = 0

    def has_token(self, now: float) -> bool:
        self.tokens = min(self.tokens + (now - self.filled_at) * self.rate, self.size)
        self.filled_at = now
        return self.tokens >= 1


class Allowance:
    """Each project is sure of an equal part of the rate, and each of its ports of an equal part of that.

    Every line is charged to the host too, if need be as a debt. A port goes beyond its share only while the
    host has lines to spare.
    """

    def __init__(self, rate: int, burst: int) -> None:
        self._rate, self._burst = rate, burst
        size = max(burst, rate * _SECONDS_HELD)
        self._host = _Bucket(rate, size, size)
        self._ports: dict[str, _Bucket] = {}

    def share_among(self, projects: Mapping[str, str | None]) -> None:
        """`projects` has the project of each port that is logged."""
        sizes, before = Counter(projects.values()), self._ports
        self._ports = {}
        for port_id, project_id in projects.items():
            bucket = self._ports[port_id] = before.get(port_id) or _Bucket(0, self._burst, self._burst)
            bucket.rate = self._rate / len(sizes) / sizes[project_id]

    def take(self, port_id: str, now: float) -> bool:
        own, has_spare = self._ports.get(port_id), self._host.has_token(now)
        if own and own.has_token(now):
            own.tokens -= 1
        elif not has_spare:
            return False
        self._host.tokens -= 1
        return True
