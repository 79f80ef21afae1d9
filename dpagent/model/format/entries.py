"""Cutting a YAML file into its entries by indentation alone, which is far quicker than parsing it.

A cut may be wrong, as inside a quoted text of several lines, so each is checked against a parse once.
That check rests on the line numbers in PyYAML's events.
"""

import itertools
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from dpagent.common.sequences import shared_ends
from dpagent.model.format.document import Node

_TOP_LEVEL = re.compile(r"\n(?=[^ #\n])")
_HEADING = re.compile(r"([a-z_]+):(?: +#.*| *)\n(?: *(?:#.*)?\n)*(?=( +)[^ #\n])")
_KEY = re.compile(r""" +(["']?)([A-Za-z0-9][A-Za-z0-9._-]*)\1 *:(?:\s|\Z)""")
_OTHER_LINE_BREAKS = re.compile("[\x85\u2028\u2029]")
# In characters: the most that an edit usually takes out of a block.
_USUAL_CUT = 4096


class NeedsWhole(Exception):
    """Only a reading of the whole model can tell what this means."""


class Block(NamedTuple):
    """A line at the left margin, and all that is indented under it."""

    text: str
    # Set where that line names a section whose entries follow in block style.
    section: str | None
    indent: str = ""
    first_entry: int = 0

    @property
    def between_entries(self) -> re.Pattern[str]:
        return re.compile(rf"\n(?={self.indent}[^ #\n])")


def _block(text: str) -> Block:
    heading = _HEADING.match(text)
    return Block(text, heading[1], heading[2], heading.end()) if heading else Block(text, None)


def cut(text: str) -> list[Block]:
    if not text.isascii() and _OTHER_LINE_BREAKS.search(text):
        raise NeedsWhole
    return list(map(_block, _TOP_LEVEL.split(text)))


def cut_like(text: str, earlier: Sequence[Block]) -> list[Block]:
    """At the same headings, without looking at each line. A new heading stays hidden in an entry."""
    blocks, start = [], 0
    for block, following in itertools.pairwise(earlier):
        heading = "\n" + following.text[: following.first_entry or None]
        # Most blocks are as long as they were, or nearly so.
        near = start + max(len(block.text) - _USUAL_CUT, 0)
        if (end := text.find(heading, near)) < 0 and (end := text.find(heading, start)) < 0:
            raise NeedsWhole
        blocks.append(_block_like(block, text, start, end))
        start = end + 1
    return [*blocks, _block_like(earlier[-1], text, start, len(text))]


def _block_like(earlier: Block, text: str, start: int, end: int) -> Block:
    is_same = end - start == len(earlier.text) and text.startswith(earlier.text, start)
    return earlier if is_same else _block(text[start:end])


def changed_entries(old: Block, new: Block) -> tuple[list[str], list[str]]:
    """Those that went, and those that came. A changed one is in both."""
    first, second = old.text, new.text
    head, tail = shared_ends(first, second)
    if not old.section or old[1:] != new[1:] or head < old.first_entry:
        raise NeedsWhole
    # Widen what differs to the nearest cuts that both texts share.
    start, between = _start_of_entry(old, head), old.between_entries
    after = between.search(first, len(first) - tail)
    tail = len(first) - after.start() if after else 0
    before, now = (Counter(between.split(text[start : len(text) - tail])) for text in (first, second))
    return list((before - now).elements()), list((now - before).elements())


def _start_of_entry(block: Block, shared: int) -> int:
    """The last cut that can be seen in so many characters."""
    end, reach = shared, 256
    while end > block.first_entry:
        start = max(shared - reach, block.first_entry)
        if cuts := [each.end() for each in block.between_entries.finditer(block.text, start, shared)]:
            return cuts[-1]
        end, reach = start, 8 * reach
    return block.first_entry


def entry_id(entry: str) -> str:
    if key := _KEY.match(entry):
        return key[2]
    raise NeedsWhole


def entries_of(block: Block) -> list[str]:
    return block.between_entries.split(block.text[block.first_entry :])


def check_cuts(blocks: Sequence[Block], root: Node) -> None:
    """Raises NeedsWhole unless each cut falls where the parser saw a section or an entry begin."""
    keys = root.value if isinstance(root.value, dict) else {}
    # Comments and a document's marker may come first.
    lines = first_lines((block.text for block in blocks), 1)
    if not keys or lines[-len(keys) :] != [node.line for node in keys.values()]:
        raise NeedsWhole
    for block, line in zip(blocks, lines, strict=True):
        if block.section:
            nodes, entries = keys[block.section].value, entries_of(block)
            first = line + block.text.count("\n", 0, block.first_entry)
            expected = list(zip(map(entry_id, entries), first_lines(entries, first), strict=True))
            if not isinstance(nodes, dict) or _places(nodes) != expected:
                raise NeedsWhole


def first_lines(pieces: Iterable[str], first: int) -> list[int]:
    return list(itertools.accumulate((piece.count("\n") + 1 for piece in pieces), initial=first))[:-1]


def _places(nodes: Mapping[str, Node]) -> list[tuple[str, int]]:
    return [(name, node.line) for name, node in nodes.items()]
