"""The nftables tables in one router's namespace. Every method blocks."""

from collections.abc import Mapping

from dpagent.l3 import pieces
from dpagent.l3.nftables import Json
from dpagent.privileged import router as verbs

# For each table and piece, the digests of its source and of its listing, where they are known.
Digests = dict[str, tuple[str | None, str | None]]
_UNKNOWN = None, None


def _table_of(unit: str) -> str:
    return unit.partition("/")[0]


class Tables:
    def __init__(self, namespace: str) -> None:
        self.digests: Digests = {}
        self._namespace = namespace
        self._cutter = pieces.Cutter()
        # The kernel counts transactions. While its count is this, nobody else has changed anything.
        self._generation: int | None = None

    def adopt(self, saved: Digests) -> None:
        """Look at what is in the kernel. Whatever is not as it was saved will be written again."""
        self._generation = verbs.count_transactions(self._namespace)
        self.digests = {
            name: saved[name] if saved.get(name, _UNKNOWN)[1] == listed else _UNKNOWN
            for name, listed in verbs.list_tables(self._namespace).items()
        }

    def commit(self, wanted: Mapping[str, list[Json]]) -> None:
        """Write what differs, in one transaction."""
        units, intact = self._cutter.units(wanted), self.digests
        stale = {name for name, unit in units.items() if intact.get(name, _UNKNOWN)[0] != unit.digest}
        stale |= intact.keys() - units.keys()
        if not stale:
            return
        # A table that is written anew takes all its pieces along.
        whole = {name for name in stale if "/" not in name}
        changes: dict[str, list[Json] | None] = {
            name: None for name in stale if name in whole or _table_of(name) not in whole
        }
        written = []
        for name, unit in units.items():
            key = _table_of(name) if _table_of(name) in whole else name
            if key in changes:
                changes[key] = [*(changes[key] or ()), *unit.chains]
                written.append(name)
        listing, generation = verbs.commit_tables(self._namespace, changes, False)
        fresh = {name: (units[name].digest, listing.get(name)) for name in written}
        self.digests = {name: fresh.get(name) or intact[name] for name in units}
        self._generation = generation if self._generation == generation - 1 else None

    def changed(self, *, is_thorough: bool) -> list[str]:
        """The tables that someone else has changed. Unless `is_thorough`, the kernel's count is trusted."""
        digests, generation = self.digests, verbs.count_transactions(self._namespace)
        if generation == self._generation and not is_thorough:
            return []
        listing = verbs.list_tables(self._namespace)
        names = (name for name in {*digests, *listing} if digests.get(name, _UNKNOWN)[1] != listing.get(name))
        if not (changed := sorted(set(map(_table_of, names)))):
            self._generation = generation
        return changed
