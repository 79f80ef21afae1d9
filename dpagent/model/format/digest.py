"""A fingerprint of what a model means.

It is a sum over the model's entries, so their order does not count, and a change costs only what it changes.
"""

import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from dpagent.model.format.canonical import WRITERS
from dpagent.model.format.document import Node
from dpagent.model.format.section import plain
from dpagent.model.resources import Model

_BYTES = 16
_MODULUS = 256**_BYTES
_encode = json.JSONEncoder(sort_keys=True, check_circular=False).encode
# What may have thousands of items. Each item is a term of its own.
_LONG_KEYS = {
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


def digest_of(entries: Iterable[Entry], model: Model, extensions: Mapping[str, Node]) -> Digest:
    """Entries that the model lacks count for nothing."""
    total = 0
    for section, name in entries:
        if name in getattr(model, section):
            for term in _terms(model, section, name, extensions):
                data = _encode([section, name, term]).encode()
                total += int.from_bytes(hashlib.blake2b(data, digest_size=_BYTES).digest())
    return Digest(total % _MODULUS)


def _terms(model: Model, section: str, name: str, extensions: Mapping[str, Node]) -> Iterator[object]:
    if section == "extensions":
        # As it is written, since a host that lacks the extension must get the same.
        fields = _text(plain(extensions[name])) or {}
        long_keys = (
            [key for key in fields if isinstance(fields[key], dict)] if isinstance(fields, dict) else []
        )
    else:
        fields, long_keys = _without_empty(WRITERS[section](model, name)), _LONG_KEYS.get(section, [])
    for key in long_keys:
        assert isinstance(fields, dict)
        items = fields.pop(key, ())
        yield from ([key, item] for item in (items.items() if isinstance(items, dict) else items))
    yield fields
    if section == "networks" and not (network := model.networks[name]).is_routed:
        # A port takes the first one that its host serves.
        yield [segment.id for segment in network.segments]


def _without_empty(fields: dict[str, Any]) -> dict[str, Any]:
    """So a later release may add a key, and the models that don't use it keep their digests."""
    return {
        key: _without_empty(value) if isinstance(value, dict) else value
        for key, value in fields.items()
        # Having no groups closes a port, where lacking the key opens it.
        if value not in ([], {}) or key == "security_groups"
    }


def _text(value: object) -> object:
    """Null is an absent key, and a lone value is a list of one."""
    if isinstance(value, dict):
        return {key: _text(each) for key, each in value.items() if each is not None}
    if isinstance(value, list):
        return _text(value[0]) if len(value) == 1 else list(map(_text, value))
    return value
