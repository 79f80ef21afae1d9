"""The containers with which a translation does only the work that a change needs."""

from collections.abc import Callable, Collection, Hashable, Iterable
from typing import Generic, TypeVar

from dpagent.model.store import Change

_Item = TypeVar("_Item", bound=Hashable)
_T = TypeVar("_T")


class Table(dict[str, _T]):
    """One kind of resource, by id. It remembers what `put` has changed."""

    def __init__(self) -> None:
        self._before: dict[str, _T | None] = {}

    def put(self, name: str, value: _T | None) -> None:
        """None removes it."""
        if value == (old := self.get(name)):
            return
        self._before.setdefault(name, old)
        if value is None:
            del self[name]
        else:
            self[name] = value

    def take_changes(self) -> list[Change[_T]]:
        before, self._before = self._before, {}
        return [Change(name, old, self.get(name)) for name, old in before.items() if old != self.get(name)]


class Union(Generic[_Item, _T]):
    """The values that many items stand for, kept up item by item."""

    def __init__(self) -> None:
        self._values: dict[_Item, Collection[_T]] = {}
        self._counts: dict[_T, int] = {}

    def put(self, item: _Item, values: Collection[_T]) -> None:
        for value in self._values.pop(item, ()):
            self._counts[value] -= 1
            if not self._counts[value]:
                del self._counts[value]
        for value in values:
            self._counts[value] = self._counts.get(value, 0) + 1
        if values:
            self._values[item] = values

    def follow(self, items: Iterable[_Item], convert: Callable[[_Item], _T | None]) -> None:
        """Have just these items. Only the new ones are converted, and those that gave nothing last time."""
        wanted, held = set(items), set(self._values)
        for item in held - wanted:
            self.put(item, ())
        for item in wanted - held:
            if (value := convert(item)) is not None:
                self.put(item, (value,))

    def frozen(self) -> frozenset[_T]:
        # From a plain dict, a set takes the hashes as they are.
        return frozenset(self._counts)
