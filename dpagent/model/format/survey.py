"""Learning the keys of an extension's section from its reader.

The reader's calls are the only declaration of those keys. So it is run on made-up sections, which note what
they are asked for.
"""

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from dpagent.model import values
from dpagent.model.format import shapes
from dpagent.model.format.document import Node, Nothing
from dpagent.model.format.problems import Problems
from dpagent.model.format.section import Section, SectionReader, SectionReading
from dpagent.model.format.shapes import Key, Shape

_T = TypeVar("_T")
# A reader may call itself for as long as there are children.
_DEEPEST = 6
_SAMPLES = ("1", "192.0.2.1", "02:00:00:00:00:01", "a")
# By converter: the shape, and words for a key that has no description.
_KNOWN: Mapping[object, tuple[Shape, str]] = {
    Section.address: (shapes.ADDRESS, "An IP address."),
    Section.boolean: (shapes.BOOLEAN, "true or false."),
    Section.identifier: (shapes.ID, "An id."),
    Section.mac: (shapes.MAC, "A MAC."),
    Section.network: (shapes.ID, "A network's id."),
    Section.port: (shapes.ID, "A port's id."),
    Section.port_range: (shapes.TEXT, "A port, or a range such as 8000:8099."),
    Section.prefix: (shapes.PREFIX, "An address or a CIDR."),
    Section.protocol: (shapes.PROTOCOL, "An IP protocol's name or number."),
    Section.router: (shapes.ID, "A router's id."),
}


class _Run(NamedTuple):
    has_optional_keys: bool
    # Which word each keyword has.
    choice: int


@dataclass
class _Findings:
    """What was asked of one mapping, in all runs."""

    # For each key, the shapes that it was read as, with their words. None of them if only `has` was asked.
    values: dict[str, list[tuple[Shape, str]]] = field(default_factory=dict)
    # For each key that holds mappings: how it holds them, and what was asked of them.
    parts: dict[str, tuple[Callable[[Shape], Shape], "_Findings"]] = field(default_factory=dict)
    needed_by_visit: list[set[str]] = field(default_factory=list)
    is_complete: bool = True


class _MadeUp(Section):
    def __init__(self, findings: _Findings, run: _Run, choices: set[int], depth: int = 0) -> None:
        super().__init__(Node(Nothing.NULL, "", 0), "", SectionReading(None, Problems()))
        self._findings, self._run, self._choices, self._depth = findings, run, choices, depth
        self._needed: set[str] = set()
        findings.needed_by_visit.append(self._needed)
        findings.is_complete = depth < _DEEPEST

    def has(self, key: str) -> bool:
        self._findings.values.setdefault(key, [])
        return self._run.has_optional_keys and self._findings.is_complete

    def get(self, key: str, convert: Callable[[str], _T]) -> _T | None:
        self._note(key, *_shape_of(convert))
        return self._sample(convert) if self.has(key) else None

    def need(self, key: str, convert: Callable[[str], _T]) -> _T | None:
        self._note(key, *_shape_of(convert))
        self._needed.add(key)
        return self._sample(convert)

    def each(self, key: str, convert: Callable[[str], _T]) -> list[_T]:
        shape, words = _shape_of(convert)
        self._note(key, shapes.list_of(shape), f"A list. Each item: {words}")
        sample = self._sample(convert) if self.has(key) else None
        return [] if sample is None else [sample]

    def child(self, key: str) -> Section:
        return self._part(key, lambda shape: shape)

    def children(self, key: str) -> list[Section]:
        return [self._part(key, shapes.list_of)] if self._findings.is_complete else []

    def entries(self, key: str) -> dict[str, Section]:
        return {"a": self._part(key, shapes.by_id)} if self._findings.is_complete else {}

    def read_children(self, key: str, read: Callable[[Section], _T]) -> list[_T]:
        return list(map(read, self.children(key)))

    def read_entries(self, key: str, read: Callable[[Section], _T]) -> dict[str, _T]:
        return {name: read(entry) for name, entry in self.entries(key).items()}

    def fail(self, message: str, key: str = "") -> None:
        """Made-up values need not make sense together."""

    def _note(self, key: str, shape: Shape, words: str) -> None:
        if (shape, words) not in (known := self._findings.values.setdefault(key, [])):
            known.append((shape, words))

    def _part(self, key: str, holder: Callable[[Shape], Shape]) -> Section:
        self._findings.values.setdefault(key, [])
        _, findings = self._findings.parts.setdefault(key, (holder, _Findings()))
        return _MadeUp(findings, self._run, self._choices, self._depth + 1)

    def _sample(self, convert: Callable[[str], _T]) -> _T | None:
        texts: tuple[str, ...] = _SAMPLES
        if isinstance(convert, values.Number):
            texts = (str(convert.lowest),)
        elif isinstance(convert, values.OneOf) or convert is values.boolean:
            words = getattr(convert, "words", ("true", "false"))
            self._choices.add(len(words))
            texts = (words[self._run.choice % len(words)],)
        for text in texts:
            with contextlib.suppress(ValueError):
                return convert(text)
        return None


def _shape_of(convert: Any) -> tuple[Shape, str]:
    if isinstance(convert, values.Number):
        lowest, highest = convert.lowest, convert.highest
        return shapes.number(lowest, highest), f"A whole number from {lowest} to {highest}."
    if isinstance(convert, values.OneOf):
        return shapes.one_of(convert.words), f"One of {', '.join(convert.words)}."
    function = getattr(convert, "__func__", convert)
    return next(
        (found for each, found in _KNOWN.items() if each is function), (shapes.TEXT, "A single value.")
    )


def survey(reader: SectionReader, descriptions: Mapping[str, str]) -> Shape:
    """If the reader refuses what is made up for it, other keys than those seen are allowed too."""
    findings, choices, choice, is_closed = _Findings(), {1}, 0, True
    # Which keys it asks for may depend on which are there, and on a keyword's value.
    while choice < max(choices):
        for has_optional_keys in (True, False):
            try:
                reader(_MadeUp(findings, _Run(has_optional_keys, choice), choices))
            except ValueError:
                is_closed &= not has_optional_keys
        choice += 1
    return _mapping(findings, descriptions, "", is_closed)


def _mapping(findings: _Findings, descriptions: Mapping[str, str], parent: str, is_closed: bool) -> Shape:
    keys = {}
    for name, found in findings.values.items():
        shape, words = found[0] if len(found) == 1 else ({}, "Its form depends on the other keys.")
        if name in findings.parts:
            holder, part = findings.parts[name]
            shape = {} if found else holder(_mapping(part, descriptions, name, is_closed))
            words = f"Its keys: {', '.join(part.values)}."
        description = descriptions.get(f"{parent}.{name}") or descriptions.get(name) or words
        keys[name] = Key(shape, description, all(name in needed for needed in findings.needed_by_visit))
    return shapes.mapping(keys, is_closed=is_closed and findings.is_complete)
