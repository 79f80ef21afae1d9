"""The group table or the meter table of one bridge. An entry exists while a wanted flow names it."""

import struct
import zlib
from collections import Counter
from collections.abc import Iterable, Mapping, Set

from dpagent.model.ids import Exhausted
from dpagent.ovs import messages
from dpagent.ovs.flow import Family, ids_of, owner_of_id


class IdTable:
    """Entries whose id is not one of ours are left alone."""

    def __init__(self, family: Family) -> None:
        self._family = family
        self._ids: dict[str, int] = {}
        self._names: dict[int, str] = {}
        # Contents, by id. The retained ones stay until their owner has said what it wants.
        self._wanted: dict[int, bytes] = {}
        self._retained: dict[int, bytes] = {}
        self._installed: dict[int, bytes] = {}
        self._ids_by_flow: dict[bytes, list[int]] = {}
        self._users: Counter[int] = Counter()
        self._dirty: set[int] = set()

    def use(self, flow_identity: bytes, owner: int, name: str, content: bytes, installed: bytes) -> int:
        """The id by which a flow names an entry. `installed` has that flow's actions in the switch."""
        if name not in self._ids:
            number = self._ids[name] = self._choose_id(owner, name, content, installed)
            self._names[number], self._wanted[number] = name, content
            self._dirty.add(number)
        number = self._ids[name]
        self._ids_by_flow.setdefault(flow_identity, []).append(number)
        self._users[number] += 1
        return number

    def _choose_id(self, owner: int, name: str, content: bytes, installed: bytes) -> int:
        """Names can hash to one id, so the id that the flow has in the switch comes first."""
        ids, start = ids_of(owner), zlib.crc32(name.encode())
        for (word,) in struct.iter_unpack("!I", installed[: len(installed) // 4 * 4]):
            if word in ids and word not in self._wanted and self._installed.get(word) == content:
                return int(word)
        for number in (ids[index % len(ids)] for index in range(start, start + len(ids))):
            if number not in self._wanted and self._installed.get(number, content) == content:
                return number
        raise Exhausted(f"no {self._family} id is left")

    def drop_uses(self, flow_identities: Set[bytes]) -> None:
        for flow_identity in self._ids_by_flow.keys() & flow_identities:
            numbers = self._ids_by_flow.pop(flow_identity)
            self._users.subtract(numbers)
            self._dirty.update(numbers)

    def release(self, owner: int) -> None:
        for number in [number for number in self._retained if owner_of_id(number) == owner]:
            del self._retained[number]
            self._dirty.add(number)

    def _read(self, replies: Iterable[messages.Message]) -> dict[int, bytes]:
        entries = (entry for reply in replies for entry in messages.dumped_entries(reply, self._family))
        return {number: content for number, content in entries if owner_of_id(number) is not None}

    def contents(self, replies: Iterable[messages.Message]) -> tuple[Mapping[int, bytes], ...]:
        """Those in a dump, and those that it should hold."""
        return self._read(replies), self._retained | self._wanted

    def audit(self, replies: Iterable[messages.Message], retained_owners: Set[int]) -> None:
        self._installed = self._read(replies)
        self._retained |= {
            number: each for number, each in self._installed.items() if owner_of_id(number) in retained_owners
        }
        self._dirty.update(self._installed, self._wanted, self._retained)

    def additions(self) -> list[bytes]:
        requests = []
        for number in self._dirty:
            if number in self._wanted and not self._users[number]:
                del self._ids[self._names.pop(number)], self._wanted[number], self._users[number]
            content = self._wanted.get(number) or self._retained.get(number)
            if content and content != self._installed.get(number):
                requests.append(messages.entry_mod(self._family, number, content, number in self._installed))
                self._installed[number] = content
        return requests

    def removals(self) -> list[bytes]:
        dirty, self._dirty = self._dirty, set()
        unwanted = (number for number in dirty if number not in self._wanted and number not in self._retained)
        gone = (number for number in unwanted if self._installed.pop(number, None))
        return [messages.entry_mod(self._family, number, None) for number in gone]
