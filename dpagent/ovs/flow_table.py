"""The flows wanted on one bridge, held under the key of the resource that wants them."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

from dpagent.model.ids import Exhausted
from dpagent.model.share import Key
from dpagent.ovs.actions import Actions, encode
from dpagent.ovs.flow import Family, Flow, Owner, identity
from dpagent.ovs.id_table import IdTable

_CLASH = "two flows have one match and different actions"


class Rejected(Exception):
    """A set of changes can't be committed, and none of it was. A culprit of None is no key's fault."""

    def __init__(self, culprits: dict[Key | None, str]) -> None:
        super().__init__("; ".join(sorted(set(culprits.values()))))
        self.culprits = culprits


def _named(flows: Iterable[Flow]) -> Iterator[tuple[bytes, Actions]]:
    for table, priority, match, actions in flows:
        try:
            joined: Actions = b"".join(actions)  # type: ignore[arg-type]
        except TypeError:
            joined = tuple(actions)
        yield identity(table.number, priority, match), joined


class FlowTable:
    def __init__(self) -> None:
        # Identity to actions.
        self.wanted: dict[bytes, bytes] = {}
        # The identities that may differ from the switch's.
        self.dirty: set[bytes] = set()
        # The owner of each private table. The rest are the core's.
        self.owners: dict[int, int] = {}
        # What the names of each extension's groups and meters begin with, by owner.
        self.scopes: dict[int, str] = {}
        self.id_tables = {family: IdTable(family) for family in Family}
        # Found in the switch at the start, and kept until their owner has said what it wants.
        self._retained: dict[bytes, bytes] = {}
        self._by_key: dict[Key, dict[bytes, Actions]] = {}
        self._keys: dict[bytes, tuple[Key, ...]] = {}
        # How many more times than once a key has asked for a flow.
        self._repeats: dict[Key, Counter[bytes]] = {}

    def set(self, key: Key, flows: Iterable[Flow]) -> None:
        """Replace all that `key` wanted."""
        new: dict[bytes, Actions] = {}
        repeats = []
        for name, actions in _named(flows):
            if name not in new:
                new[name] = actions
            elif new[name] == actions:
                repeats.append(name)
            else:
                raise ValueError(_CLASH)
        old = self._by_key.pop(key, {})
        self._repeats.pop(key, None)
        if new:
            self._by_key[key] = new
        if repeats:
            self._repeats[key] = Counter(repeats)
        self._note(key, old, new)

    def amend(self, key: Key, gone: Iterable[Flow], came: Iterable[Flow]) -> None:
        """Like `set`, at the cost of what differs. `key` must have asked for each flow that is gone."""
        held, repeats = self._by_key.pop(key, {}), self._repeats.pop(key, Counter())
        old, new = {}, {}
        for name, _ in _named(gone):
            if repeats[name]:
                repeats[name] -= 1
            else:
                repeats.pop(name, None)
                old[name] = held.pop(name)
        for name, actions in _named(came):
            if name not in held:
                held[name] = new[name] = actions
            elif held[name] == actions:
                repeats[name] += 1
            else:
                raise ValueError(_CLASH)
        if held:
            self._by_key[key], self._repeats[key] = held, repeats
        self._note(key, old, new)

    def _note(self, key: Key, old: dict[bytes, Actions], new: dict[bytes, Actions]) -> None:
        for name in old.keys() - new.keys():
            self._keys[name] = tuple(other for other in self._keys[name] if other != key)
            self.dirty.add(name)
        alone = (key,)
        for name, encoded in new.items():
            if name not in old:
                self._keys[name] = self._keys.get(name, ()) + alone
            if old.get(name) != encoded:
                self._retained.pop(name, None)
                self.dirty.add(name)

    def owner(self, flow_identity: bytes) -> int:
        return self.owners.get(flow_identity[0], Owner.CORE)

    def retain(self, flow_identity: bytes, actions: bytes) -> None:
        if flow_identity not in self._keys:
            self._retained[flow_identity] = actions
            self.dirty.add(flow_identity)

    def release(self, owner: int) -> None:
        for name in [name for name in self._retained if self.owner(name) == owner]:
            del self._retained[name]
            self.dirty.add(name)
        for table in self.id_tables.values():
            table.drop_uses({owner})

    def merge(self, installed: Mapping[bytes, bytes] = {}) -> None:
        """Update `wanted` once all keys are set, since one may take over a flow that another gives up."""
        for table in self.id_tables.values():
            table.drop_uses(self.dirty)
        for name in self.dirty:
            if keys := self._keys.get(name):
                try:
                    self.wanted[name] = self._encode(name, keys, installed)
                except ValueError:
                    raise Rejected({keys[-1]: f"they clash with those of {keys[0]}"}) from None
                except Exhausted as error:
                    raise Rejected({keys[-1]: str(error)}) from None
            else:
                self._keys.pop(name, None)
                self.wanted.pop(name, None)
                if name in self._retained:
                    self.wanted[name] = self._retained[name]

    def _encode(self, name: bytes, keys: tuple[Key, ...], installed: Mapping[bytes, bytes]) -> bytes:
        actions = self._by_key[keys[0]][name]
        if any(self._by_key[key][name] != actions for key in keys[1:]):
            raise ValueError(_CLASH)
        if isinstance(actions, bytes):
            return actions
        owner = self.owner(name)

        def id_of(family: Family, label: str, content: bytes) -> int:
            digest = hashlib.blake2s(repr((label, content)).encode(), digest_size=8).hexdigest()
            entry = f"{family}/{self.scopes.get(owner, '')}/{digest}/"
            return self.id_tables[family].use(name, owner, entry, content, installed.get(name, b""))

        return encode(actions, id_of)

    def keys_of(self, flow_identity: bytes) -> tuple[Key, ...]:
        return self._keys.get(flow_identity, ())

    def blame(self, flow_identity: bytes) -> Key | None:
        """The last key to ask for a flow."""
        return next(reversed(self.keys_of(flow_identity)), None)
