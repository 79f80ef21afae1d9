"""Reading text as people save it, and quoting it back to them."""

import difflib
import io
from collections.abc import Collection

import webencodings

_LONGEST_QUOTE = 80
_MOST_CANDIDATES = 500


class NotText(ValueError):
    def __init__(self, line: int, message: str) -> None:
        super().__init__(message)
        self.line = line


def decode(data: bytes) -> str:
    """Decode UTF-8, or UTF-16 with a byte-order mark, with any kind of line end."""
    try:
        text, _ = webencodings.decode(data, "utf-8", errors="strict")
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(error.encoding).count("\n") + 1
        message = f"byte {error.object[error.start]:#04x} is not valid {error.encoding.upper()}"
        raise NotText(line, f"{message}; save the file as UTF-8") from None
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise NotText(line, "the file holds a NUL byte, so it is damaged or not text; save it as UTF-8")
    return io.IncrementalNewlineDecoder(None, translate=True).decode(text.lstrip("\ufeff"), final=True)


def quote(value: object) -> str:
    """A user's value on one line, short enough to read."""
    text = str(value)
    return repr(text if len(text) <= _LONGEST_QUOTE else text[:_LONGEST_QUOTE] + "...")


def one_line(text: str) -> str:
    """So that a user's text can't start a line of its own, or steer a terminal."""
    if text.isprintable():
        return text
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)


def closest(word: str, known: Collection[str], likeness: float = 0.6) -> str | None:
    if len(known) > _MOST_CANDIDATES:
        return None
    matches = difflib.get_close_matches(word[:_LONGEST_QUOTE].lower(), known, n=1, cutoff=likeness)
    return matches[0] if matches else None


def suggestion(word: str, known: Collection[str], otherwise: str) -> str:
    match = closest(word, known)
    return f"did you mean {match!r}?" if match else otherwise
