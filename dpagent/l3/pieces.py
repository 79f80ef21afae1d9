"""Cutting long chains into pieces, so that a change to one rule writes one piece. Pure.

Where a piece ends depends only on the rule there. So the other pieces stay as they are, and a new agent cuts
the same ones.
"""

import hashlib
import json
import zlib
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import msgspec

from dpagent.l3.nftables import Json
from dpagent.privileged.nft import PIECE_PREFIX

_LONGEST_WHOLE, _USUAL_PIECE = 128, 48
encode = msgspec.json.Encoder(order="deterministic").encode


class Unit(NamedTuple):
    """What is written as a whole: one piece, or a table less its pieces."""

    digest: str
    chains: list[Json]


def _hash(data: bytes, size: int = 12) -> str:
    return hashlib.blake2s(data, digest_size=size).hexdigest()


def units(tables: Mapping[str, list[Json]]) -> dict[str, Unit]:
    """By the table's name, which for a piece is followed by a slash and its chain's."""
    found: dict[str, Unit] = {}
    for table, chains in tables.items():
        rest = []
        for chain in chains:
            pieces = list(_cut(chain)) if _can_be_cut(chain) else []
            if pieces:
                # A piece of its own lists them, since pieces come and go.
                jumps = [_jump(each) for each in pieces]
                pieces.append(_piece(chain["name"].encode(), jumps, encode(jumps)))
            rest.append(chain | {"rules": [_jump(pieces[-1])]} if pieces else chain)
            found |= {f"{table}/{each.chains[0]['name']}": each for each in pieces}
        found[table] = Unit(_hash(json.dumps(rest, sort_keys=True).encode()), rest)
    return found


def _can_be_cut(chain: Json) -> bool:
    """`return` would leave only the piece, and a helper needs an object in the table."""
    rules = chain["rules"]
    return len(rules) > _LONGEST_WHOLE and not any(
        "return" in rule[-1] or "ct helper" in rule[-1] for rule in rules
    )


def _jump(piece: Unit) -> list[Json]:
    return [{"jump": {"target": piece.chains[0]["name"]}}]


def _piece(identity: bytes, rules: list[list[Json]], text: bytes) -> Unit:
    return Unit(_hash(text), [{"name": PIECE_PREFIX + _hash(identity, 8), "rules": rules}])


def _cut(chain: Json) -> Iterator[Unit]:
    rules, seen = chain["rules"], Counter[bytes]()
    texts = list(map(encode, rules))
    starts = [0, *(at for at in range(1, len(texts)) if zlib.crc32(texts[at]) % _USUAL_PIECE == 0)]
    for start, stop in zip(starts, [*starts[1:], len(rules)], strict=True):
        seen[first := texts[start] if start else b""] += 1
        identity = b"%s %d %s" % (chain["name"].encode(), seen[first], first)
        yield _piece(identity, rules[start:stop], b"".join(texts[start:stop]))
