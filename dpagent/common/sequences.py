"""Following a long list or text of which little changes.

Items are compared a slice at a time. That takes nanoseconds for an item that is the same object as before.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Generic, TypeVar

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

# A longer slice of a text would not fit the cache of a CPU.
_LONGEST_STRIDE = 65_536


def shared_ends(old: Sequence[object], new: Sequence[object]) -> tuple[int, int]:
    """How many items two sequences of one type have in common at their start, and then at their end."""
    shorter = min(len(old), len(new))
    head = _reach(lambda near, far: old[near:far] == new[near:far], shorter)
    return head, _reach(
        lambda near, far: old[-far : -near or None] == new[-far : -near or None], shorter - head
    )


def _reach(is_equal: Callable[[int, int], bool], most: int) -> int:
    """How far they agree, given a comparison of any stretch of them."""
    reached, stride = 0, _LONGEST_STRIDE
    while stride:
        if reached + stride <= most and is_equal(reached, reached + stride):
            reached += stride
        else:
            stride //= 2
    return reached


def middles(old: Sequence[_Item], new: Sequence[_Item]) -> tuple[Sequence[_Item], Sequence[_Item]]:
    """Each without the ends that they share."""
    head, tail = shared_ends(old, new)
    return old[head : len(old) - tail], new[head : len(new) - tail]


def _itself(item: Hashable) -> Hashable:
    return item


def gone_and_came(
    old: Sequence[_Item], new: Sequence[_Item], key: Callable[[_Item], Hashable] = _itself
) -> tuple[list[_Item], list[_Item]]:
    """For lists that have nothing twice."""
    before, after = (dict(zip(map(key, each), each, strict=True)) for each in middles(old, new))
    return (
        [item for name, item in before.items() if name not in after],
        [item for name, item in after.items() if name not in before],
    )


class Mapped(Generic[_Item, _Result]):
    """Maps one version of a list after another, and calls the function only for the items that are new.

    `key` recognises an item that lies between two changes. Pass `id` for items that can't be hashed.
    """

    def __init__(self, key: Callable[[_Item], Hashable] = _itself) -> None:
        self._key = key
        self._context: object = None
        self._items: list[_Item] = []
        self._results: list[_Result] = []

    def __call__(
        self, function: Callable[[_Item], _Result], items: Sequence[_Item], context: object = None
    ) -> list[_Result]:
        """`context` is all that the results depend on, besides their items. Don't change the list."""
        old, results = (self._items, self._results) if context == self._context else ([], [])
        new = list(items)
        head, tail = shared_ends(old, new)
        was, now = slice(head, len(old) - tail), slice(head, len(new) - tail)
        known = dict(zip(map(self._key, old[was]), results[was], strict=True))
        fresh = [
            known[name] if known and (name := self._key(item)) in known else function(item)
            for item in new[now]
        ]
        self._context, self._items, self._results = context, new, results[:head] + fresh + results[was.stop :]
        return self._results
