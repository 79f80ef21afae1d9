"""The long lists inside entries, such as a group's rules, cut into items as a file is cut into entries."""

import re
from typing import NamedTuple

from dpagent.model.format.document import Node
from dpagent.model.format.entries import Block, NeedsWhole, changed_entries, first_lines

# By section.
LISTS = {"address_groups": "addresses", "security_groups": "rules"}
# An entry with fewer is quick to read again.
FEWEST_ITEMS = 20


class Listing(NamedTuple):
    """Where the items are in an entry's text."""

    head: str
    indent: str
    tail: str
    # The lines that an item needs above it: the entry's id, and the list's key.
    keys: str
    is_long: bool

    def entry_with(self, items: list[str]) -> str:
        """One that has nothing else."""
        return "\n".join([self.keys, *items])

    def items_of(self, entry: str) -> Block:
        """Raises NeedsWhole if anything else has changed."""
        end = len(entry) - len(self.tail)
        if not (
            entry.startswith(f"{self.head}{self.indent}- ")
            and entry.endswith(self.tail)
            and len(self.head) < end
        ):
            raise NeedsWhole
        return Block(entry[:end], "items", self.indent, len(self.head))

    def changed_items(self, old: str, new: str) -> tuple[list[str], list[str]]:
        """Those that went, and those that came."""
        return changed_entries(self.items_of(old), self.items_of(new))


def find_listing(entry: str, node: Node, key: str) -> Listing | None:
    """Only if each cut falls where the parser saw an item begin."""
    field = node.value.get(key) if isinstance(node.value, dict) else None
    if not (field and isinstance(field.value, list) and field.value):
        return None
    assert isinstance(node.value, dict)
    lines = entry.split("\n")
    first = field.value[0].line - node.line
    end = min(
        (each.line - node.line for each in node.value.values() if each.line > field.line), default=len(lines)
    )
    if not (first > field.line - node.line > 0 and (dash := re.match(r"( +)- ", lines[first]))):
        return None
    head, tail = "\n".join([*lines[:first], ""]), "\n".join(["", *lines[end:]])
    listing = Listing(
        head, dash[1], tail, f"{lines[0]}\n{lines[field.line - node.line]}", len(field.value) >= FEWEST_ITEMS
    )
    block = Block("\n".join(lines[first:end]), "items", listing.indent)
    items = block.between_entries.split(block.text)
    starts = first_lines(items, field.value[0].line)
    is_sound = starts == [each.line for each in field.value] and all(
        each.startswith(dash[0]) for each in items
    )
    return listing if is_sound else None
