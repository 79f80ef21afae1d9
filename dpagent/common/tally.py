"""Counts of things that happen all over the agent, for its metrics."""

from collections import Counter

# By bridge, by program, and by extension.
repairs: Counter[str] = Counter()
daemon_restarts: Counter[str] = Counter()
extension_errors: Counter[str] = Counter()
