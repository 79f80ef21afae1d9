"""Large frozen mappings whose versions cost only their differences, to make and to compare."""

import itertools
import operator
from collections.abc import ItemsView, Iterable, Iterator, KeysView, Mapping, Set, ValuesView
from types import MappingProxyType
from typing import Any, TypeVar

_K = TypeVar("_K")
_V = TypeVar("_V")

# Edits are merged into a new base once they outnumber this, and this fraction of the base.
_MOST_EDITS = 64


class Layered(Mapping[_K, _V]):
    """A few edits over a base that many versions share. Nobody may change the base, and no value is None."""

    __slots__ = ("_base", "_edits", "_size")

    def __init__(self, base: Mapping[_K, _V] = MappingProxyType({})) -> None:
        self._base: Mapping[_K, _V] = base
        self._edits: Mapping[_K, _V | None] = {}
        self._size = len(base)

    def _edited(self, edits: Mapping[_K, _V | None]) -> "Layered[_K, _V]":
        version = Layered(self._base)
        version._edits = {**self._edits, **edits}
        version._size = len(self) + sum((value is not None) - (key in self) for key, value in edits.items())
        is_thin = len(version._edits) <= max(_MOST_EDITS, len(self._base) // _MOST_EDITS)
        return version if is_thin else Layered(version._merged())

    def _merged(self) -> Mapping[_K, _V]:
        if not self._edits:
            return self._base
        merged = dict(self._base)
        for key, value in self._edits.items():
            if value is None:
                merged.pop(key, None)
            else:
                merged[key] = value
        return merged

    def get(self, key: _K, default: Any = None) -> Any:
        value = self._edits[key] if key in self._edits else self._base.get(key)
        return default if value is None else value

    def __getitem__(self, key: _K) -> _V:
        if (value := self._edits[key] if key in self._edits else self._base[key]) is None:
            raise KeyError(key)
        return value

    def __contains__(self, key: Any) -> bool:
        return self._edits[key] is not None if key in self._edits else key in self._base

    def __len__(self) -> int:
        return self._size

    def __iter__(self) -> Iterator[_K]:
        return iter(self._merged())

    def keys(self) -> "_Keys[_K]":
        return _Keys(self)

    def values(self) -> ValuesView[_V]:
        return self._merged().values()

    def items(self) -> ItemsView[_K, _V]:
        return self._merged().items()

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Mapping):
            return NotImplemented
        return len(self) == len(other) and not differing(self, other)

    def __repr__(self) -> str:
        return repr(dict(self.items()))


class _Keys(KeysView[_K]):
    _mapping: Layered[_K, Any]

    def __iter__(self) -> Iterator[_K]:
        return iter(self._mapping)

    def __sub__(self, other: Iterable[Any]) -> set[_K]:
        if isinstance(other, _Keys):
            return {key for key in differing(other._mapping, self._mapping) if key not in other}
        return set(self).difference(other)

    def __eq__(self, other: object) -> bool:
        return len(self) == len(other) and not self - other if isinstance(other, Set) else NotImplemented


def edited(mapping: Mapping[_K, _V], edits: Mapping[_K, _V | None]) -> Layered[_K, _V]:
    """The next version of a mapping that never changes. None removes a key, if it is there."""
    layered = mapping if isinstance(mapping, Layered) else Layered(mapping)
    return layered._edited(edits) if edits else layered


def differing(old: Mapping[_K, _V], new: Mapping[_K, _V]) -> list[_K]:
    """The keys that have come, gone or got another value. Plain mappings may hold None."""
    if old is new:
        return []
    before, after = edited(old, {}), edited(new, {})
    if before._base is after._base:
        pairs = ((key, before.get(key), after.get(key)) for key in {**before._edits, **after._edits})
        return [key for key, was, now in pairs if was is not now and was != now]
    old, new = before._merged(), after._merged()
    if old == new:
        return []
    # What is unchanged is mostly the same object, and comparing by value is slow.
    previous = map(old.get, new, itertools.repeat(...))
    others = itertools.compress(new, map(operator.is_not, new.values(), previous))
    changed = [key for key in others if key not in old or old[key] != new[key]]
    if len(new) - sum(key not in old for key in changed) == len(old):
        return changed
    return changed + [key for key in old if key not in new]
