"""Reading the fields of one mapping by its schema, reporting each fault and going on."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import TypeVar

from dpagent.common.text import quote, suggestion
from dpagent.model import values
from dpagent.model.format.document import Node, Nothing
from dpagent.model.format.problems import Problems

_T = TypeVar("_T")


def _describe(node: Node) -> str:
    if isinstance(node.value, str):
        return quote(node.value)
    if isinstance(node.value, Nothing):
        return node.value.value
    return "a list" if isinstance(node.value, list) else "a mapping"


class _UnknownId(ValueError):
    def __init__(self, kind: str, unknown: str, known: Collection[str]) -> None:
        super().__init__(f"is not a known {kind}")
        self.id = unknown
        self.known = known


class Record:
    """A mapping with known keys. `sound` stays true until one of its fields is found wrong."""

    def __init__(self, node: Node, label: str, keys: Collection[str], problems: Problems) -> None:
        self.node = node
        self.label = label
        # The label of the whole resource, which holds what any of its parts claims.
        self.resource = label
        self.problems = problems
        self.sound = True
        self._fields: dict[str, Node] = {}
        self._is_mapping = isinstance(node.value, dict | Nothing)
        if isinstance(node.value, dict):
            self._fields = node.value
        elif not self._is_mapping:
            self.fail(node, f"expected a mapping of {', '.join(keys)}, not {_describe(node)}")
        for key, field in self._fields.items():
            if key not in keys:
                hint = suggestion(key, keys, f"the keys are {', '.join(keys)}")
                self.fail(field, f"unknown key {quote(key)}; {hint}")

    def fail(self, place: Node, message: str) -> None:
        self.sound = False
        self.problems.error(place, f"{self.label}: {message}")

    def at(self, key: str) -> Node:
        """Where to report a fault of this field."""
        return self._fields.get(key, self.node)

    def has(self, key: str) -> bool:
        return key in self._fields and not isinstance(self._fields[key].value, Nothing)

    def refuse_blank(self, key: str, remedy: str) -> None:
        """For keys that would delete or open something if a file cut short left them blank."""
        if key in self._fields and self._fields[key].value is Nothing.BLANK:
            self.fail(self._fields[key], f"{key} has no value; {remedy}")

    def convert(self, node: Node, name: str, convert: Callable[[str], _T]) -> _T | None:
        if not isinstance(node.value, str):
            self.fail(node, f"{name} takes a single value, not {_describe(node)}")
            return None
        try:
            return convert(node.value)
        except _UnknownId as error:
            self.fail(
                node, f"{name} {quote(node.value)} {error}; {self.problems.hint(error.id, error.known)}"
            )
        except ValueError as error:
            self.fail(node, f"{name} {quote(node.value)} {error}")
        return None

    def get(self, key: str, convert: Callable[[str], _T]) -> _T | None:
        return self.convert(self._fields[key], key, convert) if self.has(key) else None

    def need(self, key: str, convert: Callable[[str], _T]) -> _T | None:
        if self._is_mapping and not self.has(key):
            self.fail(self.at(key), f"{key} is missing")
        return self.get(key, convert)

    def switch(self, key: str) -> bool:
        """A boolean that is true unless it is given as false."""
        return self.get(key, values.boolean) is not False

    def items(self, key: str) -> list[Node]:
        """A list's items. A lone value is a list of one."""
        if not self.has(key):
            return []
        node = self._fields[key]
        return node.value if isinstance(node.value, list) else [node]

    def each(self, key: str, convert: Callable[[str], _T]) -> Iterator[tuple[_T, Node]]:
        for node in self.items(key):
            if (value := self.convert(node, key, convert)) is not None:
                yield value, node

    def part(self, node: Node, key: str, keys: Collection[str]) -> "Record":
        part = Record(node, f"{self.label}: {key}", keys, self.problems)
        part.resource = self.resource
        return part

    def records(self, key: str, keys: Collection[str]) -> Iterator["Record"]:
        return (self.part(node, key, keys) for node in self.items(key))

    def entries(self, key: str) -> dict[str, Node]:
        """A mapping whose keys are ids."""
        nodes = self.unchecked_entries(key)
        for name, node in nodes.items():
            self.check_id(key, name, node)
        return nodes

    def unchecked_entries(self, key: str) -> dict[str, Node]:
        if not self.has(key):
            return {}
        section = self._fields[key]
        if not isinstance(section.value, dict):
            self.fail(section, f"{key} takes a mapping with ids as keys, not {_describe(section)}")
            return {}
        return section.value

    def check_id(self, key: str, name: str, node: Node) -> None:
        try:
            values.identifier(name)
        except ValueError as error:
            self.fail(node, f"{key}: {quote(name)} {error}")


def reference(kind: str, known: Collection[str]) -> Callable[[str], str]:
    def convert(text: str) -> str:
        if text not in known:
            raise _UnknownId(kind, text, known)
        return text

    return convert


class Claims:
    """Things that only one resource may have, such as an id, a VLAN or an address."""

    def __init__(self) -> None:
        self._holders: dict[object, tuple[str, Node]] = {}
        self._held: defaultdict[str, set[object]] = defaultdict(set)

    def named(self, kind: str) -> list[str]:
        """The ids that were claimed as (kind, id)."""
        things = (thing for thing in self._holders if isinstance(thing, tuple) and thing[0] == kind)
        return [thing[1] for thing in things if isinstance(thing[1], str)]

    def claim(self, thing: object, record: Record, place: Node, name: str, value: object) -> None:
        if thing in self._holders:
            holder, first = self._holders[thing]
            record.fail(
                place, f"{name} {quote(value)} is already used by {holder} ({first.file}:{first.line})"
            )
        else:
            self._holders[thing] = record.label, place
            self._held[record.resource].add(thing)

    def release(self, kind: str, ids: Iterable[str]) -> None:
        for name in ids:
            for thing in self._held.pop(f"{kind} {quote(name)}", ()):
                del self._holders[thing]

    def release_like(self, others: "Claims") -> None:
        """Release what the same resources hold there."""
        for resource, things in others._held.items():
            self._held[resource] -= things
            for thing in things:
                del self._holders[thing]
