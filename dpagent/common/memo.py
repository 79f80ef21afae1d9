"""Sparing the work of the last round, when most of a long list stays the same."""

from collections.abc import Callable, Hashable
from typing import Generic, ParamSpec, TypeVar

_T = TypeVar("_T")
_Arguments = ParamSpec("_Arguments")


class Memo(Generic[_T]):
    """It keeps only what the last round used, so its size follows the list's."""

    def __init__(self) -> None:
        self._context: object = None
        self._last: dict[Hashable, _T] = {}
        self._current: dict[Hashable, _T] = {}

    def begin(self, context: object) -> None:
        """`context` is all that the results depend on, besides their keys."""
        self._last = self._current if context == self._context else {}
        self._context, self._current = context, {}

    def get(
        self,
        key: Hashable,
        make: Callable[_Arguments, _T],
        /,
        *arguments: _Arguments.args,
        **options: _Arguments.kwargs,
    ) -> _T:
        try:
            found = self._last.get(key) or self._current.get(key)
        except TypeError:
            # An extension's value that can't be hashed.
            return make(*arguments, **options)
        found = self._current[key] = make(*arguments, **options) if found is None else found
        return found
