"""Which entries of a model's files have changed since the last reading, and their new nodes."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from dpagent.common.text import decode
from dpagent.model.format.digest import Entry
from dpagent.model.format.document import DocumentParser, Node
from dpagent.model.format.entries import (
    Block,
    NeedsWhole,
    changed_entries,
    check_cuts,
    cut,
    cut_like,
    entries_of,
    entry_id,
)
from dpagent.model.format.listings import Listing, find_listing
from dpagent.model.format.problems import ModelError, Problems
from dpagent.model.format.reader import Whole
from dpagent.model.format.record import Record

_WITH_LONG_ENTRIES = "address_groups", "security_groups", "routers", "extensions"


class Edit(NamedTuple):
    # None for an entry that is gone.
    node: Node | None
    # Set for a long entry that was parsed only in part. The two nodes share all that is unchanged.
    earlier: Node | None = None


# By section and id.
Edits = defaultdict[str, dict[str, Edit]]


class EditFinder:
    """Of no further use once it has raised NeedsWhole or ModelError."""

    def __init__(self, files: list[tuple[str, bytes]], whole: Whole) -> None:
        if not whole.parser.is_plain:
            raise NeedsWhole
        # By section.
        self.ids = {section: set(nodes) for section, nodes in whole.sections.items()}
        self._values = whole.parser.values
        self._files: dict[str, list[Block]] = {}
        self._listings: dict[Entry, Listing] = {}
        for (name, data), root in zip(files, whole.roots, strict=True):
            self._files[name] = cut(decode(data))
            check_cuts(self._files[name], root)
            for block in self._files[name]:
                if block.section in _WITH_LONG_ENTRIES:
                    texts = {entry_id(each): each for each in entries_of(block)}
                    self._note_listings(block.section, texts, whole.sections[block.section])

    def edits(self, files: list[tuple[str, bytes]]) -> Edits:
        edits = Edits(dict)
        for section, texts in self._changed_texts(files).items():
            own, unparsed = edits[section], {}
            for name, text in texts.items():
                listing = self._listings.pop((section, name), None)
                if text is None:
                    own[name] = Edit(None)
                elif listing and (edited := self._edited(section, name, listing, text)):
                    self._listings[section, name], own[name] = edited, Edit(edited.node, listing.node)
                else:
                    unparsed[name] = text
            nodes = self._parse(section, unparsed) if unparsed else {}
            own |= {name: Edit(node) for name, node in nodes.items()}
            if section in _WITH_LONG_ENTRIES:
                self._note_listings(section, unparsed, nodes)
        return edits

    def _edited(self, section: str, name: str, listing: Listing, text: str) -> Listing | None:
        with contextlib.suppress(NeedsWhole, ModelError):
            return listing.edited(text, lambda part: self._parse(section, {name: part})[name])
        return None

    def _note_listings(self, section: str, texts: Mapping[str, str], nodes: Mapping[str, Node]) -> None:
        for name, text in texts.items():
            if listing := find_listing(text, nodes[name]):
                self._listings[section, name] = listing

    def _changed_texts(self, files: list[tuple[str, bytes]]) -> dict[str, dict[str, str | None]]:
        """By section and id. An entry that is gone has None."""
        if [name for name, _ in files] != list(self._files):
            raise NeedsWhole
        changes = [change for name, data in files for change in self._follow(name, data)]
        texts = defaultdict[str, dict[str, str | None]](dict)
        for section, gone, _ in changes:
            texts[section] |= dict.fromkeys(map(entry_id, gone))
            self.ids[section].difference_update(map(entry_id, gone))
        for section, _, came in changes:
            for entry in came:
                if (name := entry_id(entry)) in self.ids[section]:
                    raise NeedsWhole
                texts[section][name] = entry
                self.ids[section].add(name)
        return texts

    def _follow(self, name: str, data: bytes) -> Iterator[tuple[str, list[str], list[str]]]:
        """Each changed section of a file, with the entries that went and that came."""
        earlier = self._files[name]
        self._files[name] = cut_like(decode(data), earlier)
        for old, new in zip(earlier, self._files[name], strict=True):
            if old.text != new.text:
                yield old.section or "", *changed_entries(old, new)

    def _parse(self, section: str, texts: Mapping[str, str]) -> dict[str, Node]:
        text, problems = "\n".join([f"{section}:", *texts.values()]), Problems()
        parser = DocumentParser(problems, self._values)
        root = Record(parser.parse("", text.encode()), "model", [section], problems)
        check_cuts(cut(text), root.node)
        nodes = root.entries(section)
        problems.raise_if_any()
        if not parser.is_plain or nodes.keys() != texts.keys():
            raise NeedsWhole
        # An upper bound, which a reading of the whole corrects when it reaches the limit.
        self._values = parser.values
        return nodes
