"""Cutting long chains into pieces, so that a change to one rule writes one piece. Pure.

Where a piece ends depends only on the rule there. So the other pieces stay as they are, and a new agent cuts
the same ones.
"""

import hashlib
import itertools
import json
import zlib
from collections import Counter
from collections.abc import Mapping
from enum import IntEnum
from typing import NamedTuple

import msgspec

from dpagent.common.sequences import Mapped
from dpagent.l3.nftables import Json
from dpagent.privileged.nft import PIECE_PREFIX

_LONGEST_WHOLE, _USUAL_PIECE = 32, 24
encode = msgspec.json.Encoder(order="deterministic").encode


class Unit(NamedTuple):
    """What is written as a whole: one piece, or a table less its pieces."""

    digest: str
    chains: list[Json]


class _Mark(IntEnum):
    ORDINARY = 0
    BEGINS_A_PIECE = 1
    # `return` would leave only the piece, and a helper needs an object in the table.
    UNMOVABLE = 2


def _hash(data: bytes, size: int = 12) -> str:
    return hashlib.blake2s(data, digest_size=size).hexdigest()


class Cutter:
    """For one version of a router's tables after another. It looks only at the rules that are new."""

    def __init__(self) -> None:
        self._tables: dict[str, _TableCutter] = {}

    def units(self, tables: Mapping[str, list[Json]]) -> dict[str, Unit]:
        """By the table's name, which for a piece is followed by a slash and its chain's."""
        self._tables = {name: self._tables.get(name) or _TableCutter(name) for name in tables}
        return {
            name: unit
            for table, chains in tables.items()
            for name, unit in self._tables[table].units(chains).items()
        }


class _TableCutter:
    def __init__(self, name: str) -> None:
        self._name = name
        self._chains: list[Json] | None = None
        self._units: dict[str, Unit] = {}
        self._long: dict[str, _ChainCutter] = {}

    def units(self, chains: list[Json]) -> dict[str, Unit]:
        if chains == self._chains:
            return self._units
        long = (chain["name"] for chain in chains if len(chain["rules"]) > _LONGEST_WHOLE)
        self._long = {name: self._long.get(name) or _ChainCutter(name) for name in long}
        units, rest = dict[str, Unit](), []
        for chain in chains:
            pieces = cutter.pieces(chain["rules"]) if (cutter := self._long.get(chain["name"])) else []
            rest.append(chain | {"rules": [_jump(pieces[-1])]} if pieces else chain)
            units |= {f"{self._name}/{each.chains[0]['name']}": each for each in pieces}
        units[self._name] = Unit(_hash(json.dumps(rest, sort_keys=True).encode()), rest)
        self._chains, self._units = chains, units
        return units


class _ChainCutter:
    def __init__(self, name: str) -> None:
        self._name = name.encode()
        self._marks = Mapped[list[Json], _Mark](id)
        # Each piece of the last version, by its identity.
        self._pieces: dict[bytes, Unit] = {}

    def pieces(self, rules: list[list[Json]]) -> list[Unit]:
        """The last one leads to the others. There are none if the chain must stay whole."""
        marks = self._marks(_mark, rules)
        if _Mark.UNMOVABLE in marks:
            return []
        starts = [0, *itertools.compress(itertools.count(1), marks[1:]), len(rules)]
        earlier, self._pieces, seen = self._pieces, {}, Counter[bytes]()
        for start, stop in itertools.pairwise(starts):
            seen[first := encode(rules[start]) if start else b""] += 1
            identity, own = b"%s %d %s" % (self._name, seen[first], first), rules[start:stop]
            piece = earlier.get(identity)
            if not piece or piece.chains[0]["rules"] != own:
                piece = _piece(identity, own, b"".join(map(encode, own)))
            self._pieces[identity] = piece
        # A piece of its own lists them, since pieces come and go.
        jumps = list(map(_jump, self._pieces.values()))
        return [*self._pieces.values(), _piece(self._name, jumps, encode(jumps))]


def _mark(rule: list[Json]) -> _Mark:
    if "return" in rule[-1] or "ct helper" in rule[-1]:
        return _Mark.UNMOVABLE
    return _Mark.ORDINARY if zlib.crc32(encode(rule)) % _USUAL_PIECE else _Mark.BEGINS_A_PIECE


def _jump(piece: Unit) -> list[Json]:
    return [{"jump": {"target": piece.chains[0]["name"]}}]


def _piece(identity: bytes, rules: list[list[Json]], text: bytes) -> Unit:
    return Unit(_hash(text), [{"name": PIECE_PREFIX + _hash(identity, 8), "rules": rules}])
