"""The local VLANs that name segments between the bridges, and who needs each."""

from collections import defaultdict
from collections.abc import Mapping, Set

from dpagent.model.ids import Exhausted, IdPool
from dpagent.model.share import Key

LOCAL_VLANS = range(1, 4095)


class LocalVlans:
    """Two bridges can't change in one step, so they must never disagree on a number.

    A VLAN is therefore used only once it is stored, and freed only once no bridge has it.
    """

    def __init__(self) -> None:
        # The keys that wait for a VLAN to be stored, and those that found none left.
        self.waiting: set[Key] = set()
        self.refused: set[Key] = set()
        # The segments that have gained or lost a user.
        self.changed: set[str] = set()
        self._pool = IdPool(LOCAL_VLANS)
        self._stored: set[str] = set()
        self._users: dict[str, set[Key]] = {}
        self._required: defaultdict[Key, set[str]] = defaultdict(set)

    @property
    def allocations(self) -> Mapping[str, int]:
        return self._pool.allocations

    def restore(self, stored: Mapping[str, int]) -> None:
        self._pool.restore(stored)

    def confirm(self, stored: Mapping[str, int]) -> bool:
        """Says whether any has become usable."""
        before = len(self._stored)
        self._stored.update(name for name, vlan in self.allocations.items() if stored.get(name) == vlan)
        return len(self._stored) > before

    def require(self, user: Key, segment_id: str) -> int | None:
        """Put a segment in use. Returns its VLAN, or None while `user` is `waiting` or `refused`."""
        try:
            vlan = self._pool.take(segment_id)
        except Exhausted:
            self.refused.add(user)
            return None
        self._users.setdefault(segment_id, set()).add(user)
        self._required[user].add(segment_id)
        self.changed.add(segment_id)
        if segment_id in self._stored:
            return vlan
        self.waiting.add(user)
        return None

    def forget(self, user: Key) -> None:
        self.waiting.discard(user)
        self.refused.discard(user)
        for segment_id in self._required.pop(user, ()):
            self.changed.add(segment_id)
            self._users[segment_id].remove(user)
            if not self._users[segment_id]:
                del self._users[segment_id]

    def users(self, segment_id: str) -> Set[Key]:
        """Empty until the segment's VLAN is stored."""
        return self._users.get(segment_id, set()) if segment_id in self._stored else set()

    def release_unused(self) -> bool:
        unused = self.allocations.keys() - self._users.keys()
        for name in unused:
            self._pool.release(name)
            self._stored.discard(name)
        return bool(unused)
