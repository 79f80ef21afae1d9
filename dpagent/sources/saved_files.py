"""The last good model's files, saved as a whole copy and a small file of the changes since. It blocks."""

import contextlib
import itertools
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, TypedDict

from dpagent.common.errors import explain
from dpagent.common.files import sync_folder
from dpagent.common.sequences import shared_ends
from dpagent.common.state_file import StateFile, UnusableState
from dpagent.model.format.document import MAX_BYTES
from dpagent.model.format.problems import ModelError
from dpagent.model.format.reader import Reading
from dpagent.sources import cache
from dpagent.sources.model_files import Parse

# What a write costs besides its bytes, in bytes. So a model that is smaller is always saved whole.
_COST_OF_A_WRITE = 16_384


class _Whole(TypedDict):
    # Of the model's files, which follow one another in the body.
    sizes: list[int]


class _Changes(TypedDict):
    # The size and the checksum of the body that they apply to.
    base: tuple[int, int]
    # Each keeps a head and a tail of these lengths, and puts so many bytes of this file's body between them.
    splices: list[tuple[int, int, int]]
    sizes: list[int]


class _Saved(NamedTuple):
    """What the two files say together."""

    text: bytes
    changes: _Changes
    inserted: bytes = b""


def _unchanged(text: bytes, sizes: list[int]) -> _Saved:
    return _Saved(text, _Changes(base=(len(text), zlib.crc32(text)), splices=[], sizes=sizes))


def _changed(saved: _Saved, text: bytes, sizes: list[int]) -> _Saved:
    head, tail = shared_ends(saved.text, text)
    middle = text[head : len(text) - tail]
    splices = [*saved.changes["splices"], (head, tail, len(middle))]
    return _Saved(
        text, _Changes(base=saved.changes["base"], splices=splices, sizes=sizes), saved.inserted + middle
    )


def _replayed(text: bytes, changes: _Changes, inserted: bytes) -> _Saved:
    result, start = bytearray(text), 0
    for head, tail, length in changes["splices"]:
        result[head : len(result) - tail] = inserted[start : start + length]
        start += length
    return _Saved(bytes(result), changes, inserted)


class SavedFiles:
    def __init__(self, path: Path) -> None:
        self.path = path
        # Format 2 is the same, but those who read it know of no changes.
        self._whole = StateFile(path, _Whole, 3, {2: dict})
        self._changes = StateFile(cache.changes_path(path), _Changes, 1)
        self._saved: _Saved | None = None
        self._stamp: object = None
        # What the changes have cost since the whole copy was written.
        self._spent = 0

    def load(self, parse: Parse) -> Reading | None:
        cache.refuse_if_emptied(self.path)
        if not (saved := self._read()):
            return None
        ends = itertools.pairwise(itertools.accumulate(saved.changes["sizes"], initial=0))
        try:
            return parse([(f"{self.path} ({start})", saved.text[start:end]) for start, end in ends])
        except ModelError as error:
            raise UnusableState(f"{self.path} is damaged: {explain(error)}") from None

    def _read(self) -> _Saved | None:
        if not (whole := self._whole.load_with_body()):
            return None
        saved, changes = _unchanged(whole[1], whole[0]["sizes"]), self._changes.load_with_body()
        # Those of an earlier copy are left if the agent ends right after it has written a new one.
        if changes and changes[0]["base"] == saved.changes["base"]:
            saved = _replayed(saved.text, *changes)
        if sum(saved.changes["sizes"]) != len(saved.text):
            raise UnusableState(f"{self.path} is damaged: its checksum is wrong")
        return saved

    def save(self, files: Sequence[tuple[str, bytes]]) -> None:
        text, sizes = b"".join(data for _, data in files), [len(data) for _, data in files]
        saved, self._saved = self._on_disk(), None
        with cache.emptied_on_failure(self.path):
            if not (saved and (saved.text, saved.changes["sizes"]) == (text, sizes)):
                saved = (saved and self._save_changes(saved, text, sizes)) or self._save_whole(text, sizes)
        self._saved, self._stamp = saved, self._current_stamp()

    def _on_disk(self) -> _Saved | None:
        if self._saved and self._stamp == self._current_stamp():
            return self._saved
        # A copy that is merely found may have an older format, so no change is added to it.
        self._spent = MAX_BYTES
        try:
            return self._read()
        except UnusableState:
            return None

    def _current_stamp(self) -> object:
        """It tells when someone else has removed or written a file."""
        stamps = []
        for file in (self._whole, self._changes):
            with contextlib.suppress(OSError):
                status = file.path.stat()
                stamps.append((status.st_ino, status.st_size, status.st_mtime_ns))
        return stamps

    def _save_changes(self, saved: _Saved, text: bytes, sizes: list[int]) -> _Saved | None:
        """None once they have cost as much as a whole copy."""
        changed = _changed(saved, text, sizes)
        self._spent += _COST_OF_A_WRITE + len(changed.inserted)
        if self._spent >= len(text):
            return None
        self._changes.save(changed.changes, changed.inserted)
        return changed

    def _save_whole(self, text: bytes, sizes: list[int]) -> _Saved:
        self._whole.save(_Whole(sizes=sizes), text)
        with contextlib.suppress(FileNotFoundError):
            self._changes.path.unlink()
            sync_folder(self.path.parent)
        self._spent = 0
        return _unchanged(text, sizes)
