"""The last good model, kept on disk so that a host can start without its source."""

import itertools
import json
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from dpagent.common.errors import Failure, explain
from dpagent.common.files import replace_file
from dpagent.model.format.problems import ModelError
from dpagent.model.resources import Model
from dpagent.sources.model_files import Parse

_FILES_FORMAT, _CLOUD_FORMAT = 2, 1

_T = TypeVar("_T")


def cache_path(state_path: Path) -> Path:
    # Not a name that a model file could have, in case someone keeps theirs in this folder.
    return state_path / "last-good-model"


def cloud_cache_path(state_path: Path) -> Path:
    return state_path / "last-good-cloud"


def extensions_cache_path(state_path: Path) -> Path:
    return state_path / "last-good-extensions"


def lease_reports_path(state_path: Path) -> Path:
    return state_path / "leases-reported.json"


def messaging_lock_path(state_path: Path) -> Path:
    return state_path / "messaging-locks"


def save(path: Path, files: Sequence[tuple[str, bytes]]) -> None:
    """A line of JSON, and then the model's files as they were."""
    body = b"".join(data for _, data in files)
    head = {"format": _FILES_FORMAT, "sizes": [len(data) for _, data in files], "crc32": zlib.crc32(body)}
    _write(path, json.dumps(head).encode() + b"\n" + body)


def load(path: Path, parse: Parse) -> Model | None:
    def read(head: dict[str, Any], body: bytes) -> Model:
        if zlib.crc32(body) != head["crc32"] or sum(head["sizes"]) != len(body):
            raise ValueError("its checksum is wrong")
        ends = itertools.pairwise(itertools.accumulate(head["sizes"], initial=0))
        return parse([(f"{path} ({start})", body[start:end]) for start, end in ends]).model

    return _read(path, _FILES_FORMAT, read)


def save_cloud(path: Path, stored: dict[str, Any]) -> None:
    content = {"format": _CLOUD_FORMAT, "model": stored}
    _write(path, json.dumps(content, separators=(",", ":"), sort_keys=True).encode())


def load_cloud(path: Path, restore: Callable[[dict[str, Any]], _T]) -> _T | None:
    return _read(path, _CLOUD_FORMAT, lambda head, body: restore(head["model"]))


def _write(path: Path, content: bytes) -> None:
    try:
        replace_file(path, content, mode=0o600, durable=True)
    except OSError as error:
        raise Failure(f"the model is in force, but can't be saved as {path}: {error.strerror}") from None


def _read(path: Path, version: int, read: Callable[[dict[str, Any], bytes], _T]) -> _T | None:
    try:
        line, _, body = path.read_bytes().partition(b"\n")
        head = json.loads(line)
        if head["format"] != version:
            raise Failure(f"{path} has format {head['format']!r}, and this dpagent reads format {version}")
        return read(head, body)
    except FileNotFoundError:
        return None
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError, ModelError) as error:
        raise Failure(f"the saved model {path} is damaged: {explain(error)}") from None
