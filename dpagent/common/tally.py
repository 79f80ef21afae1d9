"""Counts of things that happen all over the agent, for its metrics and its history."""

from collections import Counter
from collections.abc import Callable

# By bridge, by program, and by extension.
repairs: Counter[str] = Counter()
daemon_restarts: Counter[str] = Counter()
extension_errors: Counter[str] = Counter()


# Takes a resource's kind and id, and what was mended.
on_repair: Callable[[str, str, str], None] = lambda kind, name, text: None  # noqa: E731
