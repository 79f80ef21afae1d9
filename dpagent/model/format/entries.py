"""Cutting a YAML file into its entries by indentation alone, which is far quicker than parsing it.

A cut may be wrong, as inside a quoted text of several lines, so each is checked against a parse once.
"""

import itertools
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from dpagent.model.format.document import Node

_TOP_LEVEL = re.compile(r"\n(?=[^ #\n])")
_HEADING = re.compile(r"([a-z_]+):(?: +#.*| *)\n(?: *(?:#.*)?\n)*(?=( +)[^ #\n])")
_KEY = re.compile(r""" +(["']?)([A-Za-z0-9][A-Za-z0-9._-]*)\1 *:(?:\s|\Z)""")
_OTHER_LINE_BREAKS = re.compile("[\x85\u2028\u2029]")


class NeedsWhole(Exception):
    """Only a reading of the whole model can tell what this means."""


class Block(NamedTuple):
    """A line at the left margin, and all that is indented under it."""

    text: str
    # Set where that line names a section whose entries follow in block style.
    section: str | None
    indent: str = ""
    first_entry: int = 0

    def entries(self) -> list[str]:
        return re.split(rf"\n(?={self.indent}[^ #\n])", self.text[self.first_entry :])


def cut(text: str) -> list[Block]:
    if not text.isascii() and _OTHER_LINE_BREAKS.search(text):
        raise NeedsWhole
    return [
        Block(each, heading[1], heading[2], heading.end())
        if (heading := _HEADING.match(each))
        else Block(each, None)
        for each in _TOP_LEVEL.split(text)
    ]


def entry_id(entry: str) -> str:
    if key := _KEY.match(entry):
        return key[2]
    raise NeedsWhole


def check_cuts(blocks: Sequence[Block], root: Node) -> None:
    """Raises NeedsWhole unless each cut falls where the parser saw a section or an entry begin."""
    keys = root.value if isinstance(root.value, dict) else {}
    # Comments and a document's marker may come first.
    lines = _first_lines((block.text for block in blocks), 1)
    if not keys or lines[-len(keys) :] != [node.line for node in keys.values()]:
        raise NeedsWhole
    for block, line in zip(blocks, lines, strict=True):
        if block.section:
            nodes, entries = keys[block.section].value, block.entries()
            first = line + block.text.count("\n", 0, block.first_entry)
            expected = list(zip(map(entry_id, entries), _first_lines(entries, first), strict=True))
            if not isinstance(nodes, dict) or _places(nodes) != expected:
                raise NeedsWhole


def _first_lines(pieces: Iterable[str], first: int) -> list[int]:
    return list(itertools.accumulate((piece.count("\n") + 1 for piece in pieces), initial=first))[:-1]


def _places(nodes: Mapping[str, Node]) -> list[tuple[str, int]]:
    return [(name, node.line) for name, node in nodes.items()]
