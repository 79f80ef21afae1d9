"""The last good model, kept on disk so that a host can start without its source."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from dpagent.common.errors import Failure
from dpagent.common.files import opened
from dpagent.common.state_file import UnusableState

NOT_SAVED = "the model is in force, but can't be saved"


def cache_path(state_path: Path) -> Path:
    # Not a name that a model file could have, in case someone keeps theirs in this folder.
    return state_path / "last-good-model"


def cloud_cache_path(state_path: Path) -> Path:
    return state_path / "last-good-cloud"


def changes_path(whole_copy: Path) -> Path:
    return whole_copy.with_name(f"{whole_copy.name}-changes")


def cloud_changes_path(state_path: Path) -> Path:
    return changes_path(cloud_cache_path(state_path))


def extensions_cache_path(state_path: Path) -> Path:
    return state_path / "last-good-extensions"


def lease_reports_path(state_path: Path) -> Path:
    return state_path / "leases-reported.json"


def messaging_lock_path(state_path: Path) -> Path:
    return state_path / "messaging-locks"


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
