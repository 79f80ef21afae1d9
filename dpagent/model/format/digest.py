"""A fingerprint of what a model means.

It is a sum over the model's entries, so their order does not count, and a change costs only what it changes.
"""

import functools
import hashlib
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from dpagent.common.memo import Memo
from dpagent.common.sequences import Mapped
from dpagent.model.format.canonical import WRITERS
from dpagent.model.format.document import Node, Nothing
from dpagent.model.resources import Model

_BYTES = 16
_MODULUS = 256**_BYTES
_encode = json.JSONEncoder(sort_keys=True, check_circular=False).encode
# What may have thousands of items. Each item is a term of its own.
LONG_KEYS = {
    "security_groups": ["rules"],
    "address_groups": ["addresses"],
    "routers": ["floating_ips", "routes"],
}

# A section's name, and an id in it.
Entry = tuple[str, str]


@dataclass(frozen=True, slots=True)
class Digest:
    total: int = 0

    def __str__(self) -> str:
        return f"{self.total:0{2 * _BYTES}x}"

    def __add__(self, other: "Digest") -> "Digest":
        return Digest((self.total + other.total) % _MODULUS)

    def __sub__(self, other: "Digest") -> "Digest":
        return Digest((self.total - other.total) % _MODULUS)


def digest_of(entries: Iterable[Entry], model: Model) -> Digest:
    """Entries that the model lacks count for nothing. For extensions, see `SectionDigest`."""
    terms = (
        _number(section, name, term)
        for section, name in entries
        if name in getattr(model, section)
        for term in _terms(model, section, name)
    )
    return Digest(sum(terms) % _MODULUS)


def _number(section: str, name: str, term: object) -> int:
    data = _encode([section, name, term]).encode()
    return int.from_bytes(hashlib.blake2b(data, digest_size=_BYTES).digest())


def _terms(model: Model, section: str, name: str) -> Iterator[object]:
    yield from _split(_without_empty(WRITERS[section](model, name)), LONG_KEYS.get(section, []))
    if section == "networks" and not (network := model.networks[name]).is_routed:
        # A port takes the first one that its host serves.
        yield [segment.id for segment in network.segments]


def _split(fields: dict[str, Any], long_keys: Iterable[str]) -> Iterator[object]:
    for key in long_keys:
        items = fields.pop(key, ())
        yield from ([key, item] for item in (items.items() if isinstance(items, dict) else items))
    yield fields


class SectionDigest:
    """Of one version of an extension's section after another.

    It takes the section as it is written, since a host that lacks the extension must get the same.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self._entries: dict[str, Mapped[tuple[str, Node], int]] = {}
        # Each item of a list as it is written, by the id of its node.
        self._items = Memo[tuple[Node, object]]()

    def of(self, node: Node) -> Digest:
        self._items.begin(None)
        fields = node.value if isinstance(node.value, dict) else {}
        mappings = {key: each.value for key, each in fields.items() if isinstance(each.value, dict)}
        self._entries = {key: self._entries.get(key) or Mapped(lambda pair: id(pair[1])) for key in mappings}
        total = sum(
            sum(self._entries[key](functools.partial(self._of_entry, key), list(entries.items())))
            for key, entries in mappings.items()
        )
        others = {key: each for key, each in fields.items() if key not in mappings}
        rest = self._written(replace(node, value=others) if mappings else node) or {}
        terms = (
            _split(rest, [key for key in rest if isinstance(rest[key], dict)])
            if isinstance(rest, dict)
            else [rest]
        )
        return Digest((total + sum(_number("extensions", self._name, each) for each in terms)) % _MODULUS)

    def _of_entry(self, key: str, entry: tuple[str, Node]) -> int:
        name, node = entry
        if isinstance(node.value, Nothing):
            return 0
        return _number("extensions", self._name, [key, [name, self._written(node)]])

    def _written(self, node: Node) -> object:
        """Null is an absent key, and a lone value is a list of one."""
        if isinstance(node.value, dict):
            given = (pair for pair in node.value.items() if not isinstance(pair[1].value, Nothing))
            return {key: self._written(each) for key, each in given}
        if isinstance(node.value, list):
            items = [self._items.get(id(each), self._with_node, each)[1] for each in node.value]
            return items[0] if len(items) == 1 else items
        return None if isinstance(node.value, Nothing) else node.value

    def _with_node(self, node: Node) -> tuple[Node, object]:
        """While the node is held, no other can get its id."""
        return node, self._written(node)


def _without_empty(fields: dict[str, Any]) -> dict[str, Any]:
    """So a later release may add a key, and the models that don't use it keep their digests."""
    return {
        key: _without_empty(value) if isinstance(value, dict) else value
        for key, value in fields.items()
        # Having no groups closes a port, where lacking the key opens it.
        if value not in ([], {}) or key == "security_groups"
    }
