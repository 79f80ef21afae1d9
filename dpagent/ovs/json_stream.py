"""A parser for python-ovs's JSON-RPC stream, on the standard library's C decoder."""

import json
import re
from typing import Any

import ovs.json

# A message is an object, so it can end only where the text does or where another object starts.
_POSSIBLE_END = re.compile(r"\}\s*(?:\{|\Z)")
_DECODER = json.JSONDecoder()


class MessageParser:
    """Has the interface of `ovs.json.Parser`, as far as `ovs.jsonrpc` uses it."""

    def __init__(self) -> None:
        self._chunks: list[str] = []
        self._message: Any = None

    def feed(self, chunk: str) -> int:
        """Returns how much of the chunk belonged to this message."""
        self._chunks.append(chunk)
        if not _POSSIBLE_END.search(chunk):
            return len(chunk)
        text = "".join(self._chunks).lstrip()
        try:
            self._message, end = _DECODER.raw_decode(text)
        except json.JSONDecodeError:
            return len(chunk)
        return len(chunk) - (len(text) - end)

    def is_done(self) -> bool:
        return self._message is not None

    def finish(self) -> Any:
        return self._message


def install() -> None:
    """The wheel's own parser is pure Python, and adds over a second to a start with 5,000 ports."""
    if ovs.json.PARSER != ovs.json.PARSER_C:
        ovs.json.Parser = MessageParser
