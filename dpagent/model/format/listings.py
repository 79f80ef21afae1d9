"""The long lists and mappings inside entries, cut into items as a file is cut into entries.

So an edited entry is parsed only where it differs, and the rest of it keeps its nodes. Those keep their old
line numbers too, which do no harm, since only a reading of the whole reports faults.
"""

import re
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, replace
from typing import Any

from dpagent.common.sequences import gone_and_came, shared_ends
from dpagent.model.format.document import Node
from dpagent.model.format.entries import NeedsWhole, entry_id, first_lines

# Anything shorter is quick to parse again.
FEWEST_LINES = 20
# A line with only a key, and any remarks. Then the indent of the first item, and its dash if it has one.
_HEAD = re.compile(r" +[^\s#:]+:(?: +#.*| *)\n(?: *(?:#.*)?\n)*(?=( +)(?:(- )|[^ #\n]))")

# From the text of a key and its value to the value's node. Raises NeedsWhole or ModelError.
Parse = Callable[[str], Node]


@dataclass(frozen=True, slots=True)
class Listing:
    """A key whose value is a list or a mapping in block style."""

    node: Node
    head: str
    indent: str
    # Each item's text, and its node. Only those of a mapping have keys.
    texts: list[str]
    nodes: list[Node]
    keys: list[str]
    # The items that are long themselves, by their keys.
    inner: dict[str, "Listing"]

    def edited(self, text: str, parse: Parse) -> "Listing":
        """Raises NeedsWhole if all of the text has to be parsed."""
        is_list = isinstance(self.node.value, list)
        if _beginning(text) != (self.head, self.indent, is_list):
            raise NeedsWhole
        texts = _cut(text, self.head, self.indent, is_list)
        head, tail = shared_ends(self.texts, texts)
        was, now = slice(head, len(self.texts) - tail), slice(head, len(texts) - tail)
        nodes = dict(zip(self.texts[was], self.nodes[was], strict=True))
        # By their texts, which a list may have twice.
        came = list(dict.fromkeys(each for each in texts[now] if each not in nodes))
        keys = [] if is_list else self.keys[:head] + list(map(entry_id, texts[now])) + self.keys[was.stop :]
        found, inner = self._read(came, parse)
        nodes |= found

        in_order = self.nodes[:head] + [nodes[each] for each in texts[now]] + self.nodes[was.stop :]
        value = in_order if is_list else dict(zip(keys, in_order, strict=True))
        if len(value) < len(texts):
            raise NeedsWhole
        kept = {
            key: each
            for key, each in self.inner.items()
            if isinstance(value, dict) and value.get(key) is each.node
        }
        return Listing(
            replace(self.node, value=value), self.head, self.indent, texts, in_order, keys, kept | inner
        )

    def _read(self, texts: list[str], parse: Parse) -> tuple[dict[str, Node], dict[str, "Listing"]]:
        """The nodes of new items by their texts, and the listings of those that are long."""
        nodes, inner = {}, {}
        for text in texts if self.inner else ():
            if (key := entry_id(text)) in self.inner:
                inner[key] = self.inner[key].edited(text, lambda part: self._alone([part], parse).nodes[0])
                nodes[text] = inner[key].node
        if rest := [each for each in texts if each not in nodes]:
            parsed = self._alone(rest, parse)
            nodes.update(zip(rest, parsed.nodes, strict=True))
            inner |= parsed.inner
        return nodes, inner

    def _alone(self, texts: list[str], parse: Parse) -> "Listing":
        """With only these items."""
        text = self.head + "\n".join(texts)
        found = _listing(text, parse(text))
        # A line that is indented less could belong to something around the listing.
        if (
            not found
            or found.texts != texts
            or re.search(rf"\n(?!{self.indent}| *(#|$))", text[len(self.head) - 1 :], re.M)
        ):
            raise NeedsWhole
        return found


def _beginning(text: str) -> tuple[str, str, bool] | None:
    """All before the first item, the items' indent, and whether they are a list's."""
    return (found[0], found[1], bool(found[2])) if (found := _HEAD.match(text)) else None


def _cut(text: str, head: str, indent: str, is_list: bool) -> list[str]:
    # A list may be indented no further than its key.
    return re.split(rf"\n(?={indent}{'' if is_list else '(?!- )'}[^ #\n])", text[len(head) :])


def _listing(text: str, node: Node) -> Listing | None:
    """Only if each cut falls where the parser saw an item begin."""
    if not (beginning := _beginning(text)):
        return None
    head, indent, is_list = beginning
    texts, keys, inner = _cut(text, *beginning), [], {}
    if is_list and isinstance(node.value, list) and all(each.startswith(f"{indent}- ") for each in texts):
        nodes = node.value
    elif isinstance(node.value, dict) and _keys(texts) == list(node.value):
        keys, nodes = list(node.value), list(node.value.values())
    else:
        return None
    if first_lines(texts, node.line + head.count("\n")) != [each.line for each in nodes]:
        return None
    for key, item, child in zip(keys, texts, nodes, strict=False):
        if found := find_listing(item, child):
            inner[key] = found
    return Listing(node, head, indent, texts, nodes, keys, inner)


def _keys(texts: list[str]) -> list[str] | None:
    try:
        return list(map(entry_id, texts))
    except NeedsWhole:
        return None


def find_listing(text: str, node: Node) -> Listing | None:
    """None unless the text is long. The node must come straight from the parser."""
    return _listing(text, node) if text.count("\n") >= FEWEST_LINES else None


def changed_items(
    old: Node, new: Node, shapes: Mapping[str, type], free: Container[str] = ()
) -> tuple[Node, Node] | None:
    """Two short entries: one with the items that went, and one with those that came.

    `shapes` has the keys that hold items, each with `list` or `dict`. None if another key differs,
    unless it is in `free`.
    """
    before, after = fields_of(old), fields_of(new)
    if not after or before.keys() != after.keys():
        return None
    gone, came = dict(before), dict(after)
    for key, field in after.items():
        was, now = before[key].value, field.value
        if type(was) is type(now) is shapes.get(key):
            if not (items := _gone_and_came(was, now)):
                return None
            gone[key], came[key] = (replace(field, value=each) for each in items)
        elif field is not before[key] and key not in free:
            return None
    return replace(old, value=gone), replace(new, value=came)


def _gone_and_came(old: Any, new: Any) -> tuple[Any, Any] | None:
    """None if a list has an item twice."""
    if isinstance(new, dict):
        pairs = gone_and_came(list(old.items()), list(new.items()), lambda pair: id(pair[1]))
        return dict(pairs[0]), dict(pairs[1])
    gone, came = gone_and_came(old, new, id)
    return (gone, came) if len(old) - len(gone) + len(came) == len(new) else None


def fields_of(node: Node) -> dict[str, Node]:
    return node.value if isinstance(node.value, dict) else {}
