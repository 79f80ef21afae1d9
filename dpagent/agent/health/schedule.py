"""Which targets to probe next, and what their answers mean. No I/O.

A target that is well costs one packet in a round, of full size. Only a miss leads to more: small packets and
full ones then take turns, which tells a silent target from a path whose MTU is too small.
"""

import heapq
import random
from collections import deque
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import Generic, TypeVar

# In one batch. Batches are more than a second apart.
MOST_PACKETS = 20
SECONDS_BETWEEN_BATCHES = 1.1

_SHORTEST_ROUND = 5
# What the rounds may use in a second. The rest is for following up a miss.
_PEERS_A_SECOND, _FAULTY_A_SECOND = 16, 2
_MISSES = 4
# Those that are nearly due join a batch, which saves a wake-up.
_SECONDS_EARLY = 2
_SECONDS_LATE = 30

K = TypeVar("K", bound=Hashable)


class Finding(Enum):
    ANSWERS = auto()
    SILENT = auto()
    ONLY_SMALL = auto()
    # It did answer, but has waited too long for its next turn.
    OVERDUE = auto()


_FAULTS = Finding.SILENT, Finding.ONLY_SMALL


@dataclass(slots=True)
class Target:
    # A peer is probed in two sizes, and there may be thousands. Any other is probed in one, and often.
    is_peer: bool
    due: float
    finding: Finding | None = None
    answered_at: float | None = None
    is_suspect: bool = False
    gets_small: bool = False
    small_misses: int = 0
    full_misses: int = 0

    @property
    def fault(self) -> Finding | None:
        return self.finding if self.finding in _FAULTS else None

    def note(self, has_answered: bool | None, now: float) -> None:
        self.is_suspect = has_answered is not None
        if has_answered is None:
            self.finding = self.fault
        elif has_answered and not (self.gets_small and self.is_peer):
            self.small_misses = self.full_misses = 0
            self.finding, self.answered_at, self.is_suspect = Finding.ANSWERS, now, False
        elif has_answered:
            self.small_misses = 0
        elif self.gets_small:
            self.small_misses, self.full_misses = self.small_misses + 1, 0
            if self.small_misses >= _MISSES:
                self.finding, self.is_suspect = Finding.SILENT, False
        else:
            self.full_misses += 1
            if self.full_misses >= _MISSES:
                self.finding, self.is_suspect = Finding.ONLY_SMALL, False
        self.gets_small = has_answered is False


class Schedule(Generic[K]):
    def __init__(self) -> None:
        self.targets: dict[K, Target] = {}
        # For a probe whose next hop is silent, the kernel sends ARP requests in the next two seconds too.
        self._misses = deque[int](maxlen=2)
        self._round = float(_SHORTEST_ROUND)

    def set_targets(self, are_peers: Mapping[K, bool], now: float) -> None:
        """Each host takes its peers in an order of its own, so that some host soon comes to a faulty one."""
        self._round = max(sum(are_peers.values()) / _PEERS_A_SECOND, _SHORTEST_ROUND)
        spread = self._round - _SHORTEST_ROUND
        self.targets = {
            key: self.targets.get(key) or Target(is_peer, now + random.uniform(0, spread * is_peer))
            for key, is_peer in are_peers.items()
        }

    def next_batch(self, now: float) -> list[K]:
        """Call `note` with its answers before asking again, even if it is empty."""
        # A suspect keeps the time at which it was due, so the first suspects are settled first.
        due = {
            key: (not target.is_suspect, target.due)
            for key, target in self.targets.items()
            if target.due <= now + _SECONDS_EARLY
        }
        return heapq.nsmallest(MOST_PACKETS - sum(self._misses), due, due.__getitem__)

    def note(self, answers: Mapping[K, bool | None], now: float) -> bool:
        """None is for a probe that could not be sent. Says whether a fault has come, gone or changed."""
        self._misses.append(sum(answer is False for answer in answers.values()))
        is_news = False
        for key, answer in answers.items():
            if not (target := self.targets.get(key)):
                continue
            before = target.fault
            target.note(answer, now)
            is_news |= target.fault is not before
            if not target.is_suspect:
                target.due = now + self._pause_for(target)
        return is_news

    def _pause_for(self, target: Target) -> float:
        if target.fault:
            faulty = sum(each.finding in _FAULTS for each in self.targets.values())
            return max(faulty / _FAULTY_A_SECOND, _SHORTEST_ROUND)
        return self._round if target.is_peer else _SHORTEST_ROUND

    def seconds_until_due(self, now: float) -> float:
        soonest = min((each.due for each in self.targets.values()), default=now)
        return min(max(soonest - now, 0), _SHORTEST_ROUND)

    def expire(self, now: float) -> None:
        """An old answer proves nothing."""
        for target in self.targets.values():
            if now - target.due > _SECONDS_LATE and not target.fault:
                target.finding = Finding.OVERDUE
