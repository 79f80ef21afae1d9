"""A measured figure, with the bar that it is held to."""

from statistics import median
from typing import NamedTuple


class Peer(NamedTuple):
    """Another agent's samples for the same work, from the same run."""

    name: str
    samples: list[float]


class Figure(NamedTuple):
    name: str
    samples: list[float]
    unit: str
    at_most: float | None = None
    peers: tuple[Peer, ...] = ()
    at_least: float | None = None

    @property
    def value(self) -> float:
        return median(self.samples)

    @property
    def is_missed(self) -> bool:
        if self.at_least is not None:
            return self.value < self.at_least
        return self.at_most is not None and self.value > self.at_most
