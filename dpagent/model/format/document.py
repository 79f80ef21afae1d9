"""YAML or JSON as a tree of text with line numbers.

The tree is built from the parser's events, because PyYAML's own loaders guess types, let a
duplicate key win, and recurse and expand aliases without bound.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum
from typing import Any

import yaml

from dpagent.common.text import NotText, decode, quote
from dpagent.model.format.problems import ModelError, Problems, refusal

VERSION = 1
MAX_BYTES = 64 * 1024 * 1024
MAX_VALUES = 2_500_000
MAX_DEPTH = 32
MAX_TEXT = 4096

_Loader = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
_CORE_TAGS = {f"tag:yaml.org,2002:{name}" for name in ("str", "int", "bool", "null", "map", "seq", "merge")}
_MERGE_KEY = "<<"
_BLOCK_STYLES = "|", ">"


class Nothing(Enum):
    BLANK = "nothing"
    NULL = "null"


_NOTHING = {"": Nothing.BLANK} | dict.fromkeys(("~", "null", "Null", "NULL"), Nothing.NULL)


@dataclass(slots=True)
class Node:
    """A value. Under a key, `line` is the key's."""

    value: "str | Nothing | list[Node] | dict[str, Node]"
    file: str
    line: int


class DocumentParser:
    """Parses the files of one model. The size limits hold for them together."""

    def __init__(self, problems: Problems, values: int = 0) -> None:
        self.values = values
        # Anchors, tags and block scalars can mean more than an entry's own text says.
        self.is_plain = True
        self._problems = problems
        self._file = ""
        self._anchors: dict[str, tuple[Node, int]] = {}
        self._words: dict[str, str] = {}

    def parse(self, file: str, data: bytes) -> Node:
        self._file, self._anchors = file, {}
        try:
            text = decode(data)
        except NotText as error:
            raise refusal(file, error.line, str(error)) from None
        try:
            return self._only_document(iter(_Loader(text).get_event, None))
        except yaml.MarkedYAMLError as error:
            raise self._syntax_error(error, text) from None
        except yaml.reader.ReaderError as error:
            line = text.count("\n", 0, max(text.find(chr(error.character)), 0)) + 1
            raise refusal(file, line, f"character {error.character:#x} is not allowed; remove it") from None

    def _syntax_error(self, error: yaml.MarkedYAMLError, text: str) -> ModelError:
        last_line = text.rstrip().count("\n") + 1
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        message = f"not valid YAML: {error.problem}"
        if error.context and error.context_mark:
            message += f" ({error.context} from line {min(error.context_mark.line + 1, last_line)})"
        if line > last_line:
            message += "; is the file cut short?"
        else:
            lines = text.split("\n", line)[:line]
            message += f" at {quote(lines[-1].strip(' '))}"
            if "\t" in lines[-1]:
                message += "; this line has a tab, and YAML is indented with spaces"
            elif any("\u00a0" in each for each in lines[-2:]):
                message += "; this line or the one above has a no-break space, so type a plain one"
        return refusal(self._file, min(line, last_line), message)

    def _only_document(self, events: Iterator[Any]) -> Node:
        root = Node(Nothing.BLANK, self._file, 1)
        for event in events:
            if isinstance(event, yaml.NodeEvent):
                node = self._node(event, events, 0)
                if root.value is Nothing.BLANK:
                    root = node
                elif node.value is not Nothing.BLANK:
                    raise refusal(self._file, node.line, "a second document; give it a file of its own")
        return root

    def _node(self, event: Any, events: Iterator[Any], depth: int) -> Node:
        node = Node(Nothing.BLANK, self._file, event.start_mark.line + 1)
        kind, before = type(event), self.values
        if kind is yaml.AliasEvent:
            return self._alias(event.anchor, node)
        self._count(1, node)
        if tag := event.tag:
            self.is_plain = False
            if tag not in _CORE_TAGS:
                self._problems.error(node, f"the tag {quote(tag)} is not supported; write a plain value")
        if kind is yaml.ScalarEvent:
            text = self._text(event, node)
            node.value = text if event.style else _NOTHING.get(text, text)
            if event.style in _BLOCK_STYLES:
                self.is_plain = False
        elif depth >= MAX_DEPTH:
            raise refusal(self._file, node.line, f"nested deeper than the limit of {MAX_DEPTH} levels")
        elif kind is yaml.SequenceStartEvent:
            node.value = self._sequence(events, depth + 1)
        else:
            node.value = self._mapping(events, depth + 1)
        if event.anchor:
            self.is_plain = False
            self._anchors[event.anchor] = node, self.values - before
        return node

    def _text(self, event: Any, node: Node) -> str:
        text: str = event.value
        if len(text) > MAX_TEXT:
            raise refusal(self._file, node.line, f"{quote(text)} is over the limit of {MAX_TEXT} characters")
        return self._words.setdefault(text, text)

    def _alias(self, anchor: str, node: Node) -> Node:
        if anchor not in self._anchors:
            raise refusal(self._file, node.line, f"the alias {quote(anchor)} has no finished anchor above it")
        original, size = self._anchors[anchor]
        self._count(size, node)
        node.value = original.value
        return node

    def _count(self, values: int, node: Node) -> None:
        self.values += values
        if self.values > MAX_VALUES:
            message = f"the model is over the limit of {MAX_VALUES:,} values, with its aliases expanded"
            raise refusal(self._file, node.line, message)

    def _sequence(self, events: Iterator[Any], depth: int) -> list[Node]:
        items = []
        while type(event := next(events)) is not yaml.SequenceEndEvent:
            items.append(self._node(event, events, depth))
        return items

    def _mapping(self, events: Iterator[Any], depth: int) -> dict[str, Node]:
        entries: dict[str, Node] = {}
        merged: list[Node] = []
        while type(event := next(events)) is not yaml.MappingEndEvent:
            key = self._node(event, events, depth)
            name = event.value if type(event) is yaml.ScalarEvent else key.value
            node = self._node(next(events), events, depth)
            node.line = key.line
            if not isinstance(name, str):
                self._problems.error(key, "a key must be text, not a list or a mapping")
            elif name == _MERGE_KEY:
                merged += node.value if isinstance(node.value, list) else [node]
            elif name in entries:
                self._problems.error(key, f"duplicate key {quote(name)}, first on line {entries[name].line}")
            else:
                entries[name] = node
        for source in merged:
            if isinstance(source.value, dict):
                for name, node in source.value.items():
                    entries.setdefault(name, node)
            else:
                self._problems.error(source, "'<<' merges a mapping or a list of mappings")
        return entries
