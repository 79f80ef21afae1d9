"""The group table or the meter table of one bridge. An entry exists while a wanted flow names it."""

import struct
import zlib
from collections import ChainMap, Counter
from collections.abc import Iterable, Iterator, Sequence, Set

from dpagent.model.ids import Exhausted
from dpagent.ovs import messages
from dpagent.ovs.flow import Family, ids_of, owner_of_id


class IdTable:
    """Entries whose id is not one of ours are left alone."""

    def __init__(self, family: Family) -> None:
        self._family = family
        self._ids: dict[str, int] = {}
        self._names: dict[int, str] = {}
        # Contents, by id.
        self.wanted: dict[int, bytes] = {}
        self._installed: dict[int, bytes] = {}
        # A user is a flow, by its identity, or an owner whose entries are retained.
        self._ids_by_user: dict[bytes | int, list[int]] = {}
        self._users: Counter[int] = Counter()
        self._dirty: set[int] = set()

    def use(self, flow_identity: bytes, owner: int, name: str, content: bytes, installed: bytes) -> int:
        """The id by which a flow names an entry. `installed` has that flow's actions in the switch."""
        if name not in self._ids:
            number = self._ids[name] = self._choose_id(owner, name, content, installed)
            self._names[number] = name
        self._add_use(flow_identity, self._ids[name], content)
        return self._ids[name]

    def _add_use(self, user: bytes | int, number: int, content: bytes) -> None:
        self._ids_by_user.setdefault(user, []).append(number)
        self._users[number] += 1
        self.wanted[number] = content
        self._dirty.add(number)

    def _choose_id(self, owner: int, name: str, content: bytes, installed: bytes) -> int:
        """Names can hash to one id, so the id that the flow has in the switch comes first."""
        ids, start = ids_of(owner), zlib.crc32(name.encode())
        for (word,) in struct.iter_unpack("!I", installed[: len(installed) // 4 * 4]):
            if word in ids and word not in self._names and self._installed.get(word) == content:
                return int(word)
        known = ChainMap(self.wanted, self._installed)
        for number in (ids[index % len(ids)] for index in range(start, start + len(ids))):
            if number not in self._names and known.get(number, content) == content:
                return number
        raise Exhausted(f"no {self._family} id is left")

    def used_by(self, flow_identity: bytes) -> Sequence[int]:
        return self._ids_by_user.get(flow_identity, ())

    def drop_uses(self, users: Set[bytes | int]) -> None:
        for user in self._ids_by_user.keys() & users:
            numbers = self._ids_by_user.pop(user)
            self._users.subtract(numbers)
            self._dirty.update(numbers)

    def read(self, replies: Iterable[messages.Message]) -> dict[int, bytes]:
        entries = (entry for reply in replies for entry in messages.dumped_entries(reply, self._family))
        return {number: content for number, content in entries if owner_of_id(number) is not None}

    def audit(self, replies: Iterable[messages.Message], retained_owners: Set[int]) -> None:
        self._installed = self.read(replies)
        for number, content in self._installed.items():
            if (owner := owner_of_id(number)) and owner in retained_owners:
                self._add_use(owner, number, content)
        self._dirty.update(self._installed, self.wanted)

    def additions(self) -> Iterator[bytes]:
        for number in self._dirty:
            if self._users[number] and (content := self.wanted[number]) != self._installed.get(number):
                yield messages.entry_mod(self._family, number, content, number in self._installed)
                self._installed[number] = content

    def removals(self) -> Iterator[bytes]:
        dirty, self._dirty = self._dirty, set()
        for number in (number for number in dirty if not self._users[number]):
            del self._users[number]
            self.wanted.pop(number, None)
            self._ids.pop(self._names.pop(number, ""), None)
            if self._installed.pop(number, None):
                yield messages.entry_mod(self._family, number, None)
