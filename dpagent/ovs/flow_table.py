"""The flows wanted on one bridge, held under the key of the resource that wants them."""

from collections import defaultdict
from collections.abc import Iterable

from dpagent.model.share import Key
from dpagent.ovs.actions import combine
from dpagent.ovs.flow import Flow, Owner, identity


class Rejected(Exception):
    """A set of changes can't be committed, and none of it was. A culprit of None is no key's fault."""

    def __init__(self, culprits: dict[Key | None, str]) -> None:
        super().__init__("; ".join(sorted(set(culprits.values()))))
        self.culprits = culprits


class FlowTable:
    def __init__(self) -> None:
        # Identity to actions.
        self.wanted: dict[bytes, bytes] = {}
        # The identities that may differ from the switch's.
        self.dirty: set[bytes] = set()
        # The owner of each private table. The rest are the core's.
        self.owners: dict[int, int] = {}
        # Found in the switch at the start, and kept until their owner has said what it wants.
        self._inherited: dict[bytes, bytes] = {}
        self._by_key: dict[Key, dict[bytes, bytes]] = {}
        self._keys: dict[bytes, tuple[Key, ...]] = {}

    def set(self, key: Key, flows: Iterable[Flow]) -> None:
        """Replace all that `key` wanted."""
        alternatives: defaultdict[bytes, list[bytes]] = defaultdict(list)
        for table, priority, match, actions in flows:
            alternatives[identity(table.number, priority, match)].append(b"".join(actions))
        new = {name: each[0] if len(each) == 1 else combine(each) for name, each in alternatives.items()}
        old = self._by_key.pop(key, {})
        if new:
            self._by_key[key] = new
        for name in old.keys() - new.keys():
            self._keys[name] = tuple(other for other in self._keys[name] if other != key)
            self.dirty.add(name)
        alone = (key,)
        for name, encoded in new.items():
            if name not in old:
                self._keys[name] = self._keys.get(name, ()) + alone
            if old.get(name) != encoded:
                self._inherited.pop(name, None)
                self.dirty.add(name)

    def owner(self, flow_identity: bytes) -> int:
        return self.owners.get(flow_identity[0], Owner.CORE)

    def inherit(self, flow_identity: bytes, actions: bytes) -> None:
        if flow_identity not in self._keys:
            self._inherited[flow_identity] = actions
            self.dirty.add(flow_identity)

    def disinherit(self, owner: int) -> None:
        for name in [name for name in self._inherited if self.owner(name) == owner]:
            del self._inherited[name]
            self.dirty.add(name)

    def merge(self) -> None:
        """Update `wanted` once all keys are set, since one may take over a flow that another gives up."""
        for name in self.dirty:
            keys = self._keys.get(name)
            if not keys:
                self._keys.pop(name, None)
                self.wanted.pop(name, None)
                if name in self._inherited:
                    self.wanted[name] = self._inherited[name]
            elif len(keys) == 1:
                self.wanted[name] = self._by_key[keys[0]][name]
            else:
                try:
                    self.wanted[name] = combine(self._by_key[key][name] for key in keys)
                except ValueError:
                    raise Rejected({keys[-1]: f"they clash with those of {keys[0]}"}) from None

    def keys_of(self, flow_identity: bytes) -> tuple[Key, ...]:
        return self._keys.get(flow_identity, ())

    def blame(self, flow_identity: bytes) -> Key | None:
        """The key with the largest part in a flow."""
        keys = self.keys_of(flow_identity)
        return max(keys, key=lambda key: (len(self._by_key[key][flow_identity]), key), default=None)
