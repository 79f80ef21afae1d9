"""Handing out the numbers that flows use for names."""

import zlib
from collections.abc import Collection, Mapping


class Exhausted(Exception):
    pass


class IdPool:
    """A name starts its search at its own hash, so it mostly gets the same number in every process."""

    def __init__(self, numbers: range) -> None:
        self._numbers = numbers
        self._by_name: dict[str, int] = {}
        self._taken: set[int] = set()

    @property
    def allocations(self) -> Mapping[str, int]:
        return self._by_name

    def restore(self, stored: Mapping[str, int]) -> None:
        """Adopt earlier allocations. Of two names with one number, the second starts afresh."""
        for name, number in sorted(stored.items()):
            if number in self._numbers and number not in self._taken and name not in self._by_name:
                self._give(name, number)

    def take(self, name: str) -> int:
        if name in self._by_name:
            return self._by_name[name]
        size = len(self._numbers)
        if len(self._taken) == size:
            raise Exhausted
        index = zlib.crc32(name.encode()) % size
        while self._numbers[index] in self._taken:
            index = (index + 1) % size
        return self._give(name, self._numbers[index])

    def release(self, name: str) -> None:
        self._taken.remove(self._by_name.pop(name))

    def _give(self, name: str, number: int) -> int:
        self._by_name[name] = number
        self._taken.add(number)
        return number


class SharedIds:
    """Register values for names, each kept while anything holds it.

    They need no storing: they live on one bridge, where all their uses change in one bundle.
    """

    def __init__(self) -> None:
        self._pool = IdPool(range(2, 2**32))
        self.numbers = self._pool.allocations
        self.holders: dict[str, set[str]] = {}
        self._held: dict[str, Collection[str]] = {}
        self._changed: set[str] = set()

    def hold(self, holder: str, names: Collection[str]) -> None:
        """Replace all that `holder` holds."""
        before = set(self._held.pop(holder, ()))
        if names:
            self._held[holder] = tuple(names)
        for name in sorted(set(names) - before):
            if name not in self.holders:
                self._pool.take(name)
                self._changed.add(name)
            self.holders.setdefault(name, set()).add(holder)
        for name in before.difference(names):
            self.holders[name].remove(holder)
            if not self.holders[name]:
                del self.holders[name]
                self._pool.release(name)
                self._changed.add(name)

    def take_changed(self) -> set[str]:
        """The names that have gained or lost their number since the last call."""
        changed, self._changed = self._changed, set()
        return changed
