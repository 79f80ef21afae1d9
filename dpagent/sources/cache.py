"""The last good model, kept on disk so that a host can start without its source."""

import contextlib
import itertools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TypedDict

from dpagent.common.errors import Failure, explain
from dpagent.common.files import opened
from dpagent.common.state_file import StateFile, UnusableState
from dpagent.model.format.problems import ModelError
from dpagent.model.format.reader import Reading
from dpagent.sources.model_files import Parse

NOT_SAVED = "the model is in force, but can't be saved"


class _Sizes(TypedDict):
    """Of the model's files, which follow one another in the body."""

    sizes: list[int]


def cache_path(state_path: Path) -> Path:
    # Not a name that a model file could have, in case someone keeps theirs in this folder.
    return state_path / "last-good-model"


def cloud_cache_path(state_path: Path) -> Path:
    return state_path / "last-good-cloud"


def cloud_changes_path(state_path: Path) -> Path:
    return state_path / "last-good-cloud-changes"


def extensions_cache_path(state_path: Path) -> Path:
    return state_path / "last-good-extensions"


def lease_reports_path(state_path: Path) -> Path:
    return state_path / "leases-reported.json"


def messaging_lock_path(state_path: Path) -> Path:
    return state_path / "messaging-locks"


def save(path: Path, files: Sequence[tuple[str, bytes]]) -> None:
    with emptied_on_failure(path):
        sizes = _Sizes(sizes=[len(data) for _, data in files])
        StateFile(path, _Sizes, 2).save(sizes, b"".join(data for _, data in files))


def load(path: Path, parse: Parse) -> Reading | None:
    refuse_if_emptied(path)
    if not (saved := StateFile(path, _Sizes, 2).load_with_body()):
        return None
    sizes, body = saved[0]["sizes"], saved[1]
    if sum(sizes) != len(body):
        raise UnusableState(f"{path} is damaged: its checksum is wrong")
    ends = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    try:
        return parse([(f"{path} ({start})", body[start:end]) for start, end in ends])
    except ModelError as error:
        raise UnusableState(f"{path} is damaged: {explain(error)}") from None


@contextlib.contextmanager
def emptied_on_failure(path: Path) -> Iterator[None]:
    """An outdated copy could bring back a revoked rule. Emptying it works on a full disk, and makes room."""
    try:
        yield
    except OSError as error:
        outcome = "a restart would not find it"
        try:
            with contextlib.suppress(FileNotFoundError), opened(path, os.O_WRONLY | os.O_TRUNC) as outdated:
                os.fsync(outdated)
        except OSError:
            outcome = "remove that file, or a restart may bring back an older model"
        raise Failure(f"{path}: {error.strerror}; {outcome}") from None


def refuse_if_emptied(path: Path) -> None:
    with contextlib.suppress(OSError):
        if not path.stat().st_size:
            raise UnusableState(f"{path} is empty: a newer model could not be saved, or the file is damaged")
