"""Saved state: a line of JSON with a `format` number beside the value's fields, then perhaps a raw body."""

import contextlib
import json
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, TypeVar

import msgspec

from dpagent.common.errors import Failure, explain
from dpagent.common.files import replace_file

T = TypeVar("T")


class UnusableState(Failure):
    """A state file is damaged, or has a format that this version does not know."""


@dataclass(frozen=True)
class StateFile(Generic[T]):
    path: Path
    # A dataclass, struct or typed dict. What is read is checked against its annotations.
    schema: type[T]
    format: int
    # For each older format, a function that turns its fields into today's.
    upgrades: Mapping[int, Callable[[dict[str, Any]], dict[str, Any]]] = field(default_factory=dict)
    # For a large struct that has no float: it is written several times faster, with its keys unsorted.
    is_large: bool = False

    def save(self, value: T, body: bytes | None = None, *, durable: bool = True) -> None:
        """Replaces the file in one step, unless it would not change. Raises OSError."""
        line = self._line(
            value, {"format": self.format} | ({} if body is None else {"crc32": zlib.crc32(body)})
        )
        replace_file(self.path, line if body is None else line + b"\n" + body, mode=0o600, durable=durable)

    def _line(self, value: T, more: dict[str, int]) -> bytes:
        if self.is_large and isinstance(value, msgspec.Struct):
            with contextlib.suppress(UnicodeError):
                return msgspec.json.encode(msgspec.structs.asdict(value) | more)
        # Not msgspec's JSON, which has no NaN or lone surrogate: released files may hold both.
        fields = msgspec.to_builtins(value, str_keys=True) | more
        return json.dumps(fields, separators=(",", ":"), sort_keys=True).encode()

    def load(self) -> T | None:
        """None if nothing was saved. Raises UnusableState, and leaves the file as it is."""
        return saved[0] if (saved := self.load_with_body()) else None

    def load_with_body(self) -> tuple[T, bytes] | None:
        try:
            line, _, body = self.path.read_bytes().partition(b"\n")
            fields = msgspec.convert(json.loads(line), dict[str, Any])
            if (found := fields.pop("format", None)) is None:
                raise ValueError("it names no format")
            if found != self.format and found not in self.upgrades:
                raise UnusableState(
                    f"{self.path} has format {found!r}, and this dpagent reads format {self.format}"
                )
            if fields.pop("crc32", zlib.crc32(b"")) != zlib.crc32(body):
                raise ValueError("its checksum is wrong")
            if found != self.format:
                fields = self.upgrades[found](fields)
            return msgspec.convert(fields, self.schema, str_keys=True), body
        except FileNotFoundError:
            return None
        except OSError as error:
            raise UnusableState(f"{self.path} can't be read: {error.strerror}") from None
        except (ValueError, LookupError, TypeError, RecursionError, msgspec.ValidationError) as error:
            raise UnusableState(f"{self.path} is damaged: {explain(error)}") from None
