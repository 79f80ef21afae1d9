"""The shapes of the model's values, as JSON Schema.

An editor sees a value after YAML has guessed its type, where the agent reads the text. So a MAC may be a
number here, an id may be `false`, and a number may be quoted.
"""

import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from dpagent.model import protocols, values

Shape = Mapping[str, Any]


class Key(NamedTuple):
    shape: Shape
    description: str
    is_required: bool = False


Keys = Mapping[str, Key]


def _any_case(words: Iterable[str]) -> str:
    """JSON Schema's patterns take no flags."""

    def letter(each: str) -> str:
        return f"[{each.lower()}{each.upper()}]" if each.isalpha() else re.sub(r"([^\w -])", r"\\\1", each)

    return "|".join("".join(map(letter, word)) for word in words)


def _text(pattern: str, *other_types: str) -> Shape:
    return {"type": ["string", *other_types], "pattern": rf"^\s*(?:{pattern})\s*$"}


def number(lowest: int, highest: int) -> Shape:
    return {**_text(values.NUMBER.pattern, "integer"), "minimum": lowest, "maximum": highest}


def one_of(words: Iterable[str]) -> Shape:
    words = list(words)
    # The first form is the one that editors offer.
    usual = [int(word) if word.isdecimal() else word for word in words]
    booleans = (
        [{"type": "boolean"}] if any(word in values.BOOLEANS for word in words if word.isalpha()) else []
    )
    return {"anyOf": [{"enum": usual}, _text(_any_case(words)), *booleans]}


TEXT: Shape = {"type": ["string", "number", "boolean"]}
ID: Shape = {**TEXT, "pattern": f"^{values.ID.pattern}$"}
BOOLEAN: Shape = {**_text(_any_case(values.BOOLEANS), "boolean", "integer"), "minimum": 0, "maximum": 1}
MAC = _text("[0-9a-fA-F:.-]{11,17}", "number")
_ADDRESS = r"(?:[0-9]{1,3}\.){3}[0-9]{1,3}|[0-9a-fA-F]*:[0-9a-fA-F:.]+"
ADDRESS = _text(_ADDRESS, "integer")
PREFIX = _text(f"(?:{_ADDRESS})(?:/[0-9.]+)?", "integer")
CIDR = _text(f"(?:{_ADDRESS})/[0-9.]+")
PROTOCOL: Shape = {"anyOf": [*one_of(["any", "ip", *protocols.BY_NAME])["anyOf"], number(0, 255)]}


def _also(kind: str, shape: Shape, **keywords: object) -> Shape:
    """Each keyword heeds only its own type. Editors explain a fault better that way than under `anyOf`."""
    if "type" in shape:
        return {**shape, "type": list(dict.fromkeys([*shape["type"], kind])), **keywords}
    return {**shape, "anyOf": [*shape["anyOf"], {"type": kind, **keywords}]} if "anyOf" in shape else shape


def list_of(item: Shape) -> Shape:
    """A lone value is a list of one."""
    return _also("array", item, items=item)


def by_id(entry: Shape) -> Shape:
    return {
        "type": ["object"],
        "propertyNames": {"pattern": ID["pattern"]},
        "additionalProperties": _also("null", entry)
        if "properties" in entry and "required" not in entry
        else entry,
    }


def mapping(keys: Keys, *, is_closed: bool = True) -> Shape:
    """Null stands for a key that is absent."""
    properties = {
        name: {"description": key.description, **(key.shape if key.is_required else _also("null", key.shape))}
        for name, key in keys.items()
    }
    required = [name for name, key in keys.items() if key.is_required]
    shape = {"type": ["object"], "properties": properties, "additionalProperties": not is_closed}
    return shape | {"required": required} if required else shape
