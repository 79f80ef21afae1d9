"""The last good model, kept on disk so that a host can start without its source."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from dpagent.common.errors import Failure, explain
from dpagent.common.files import replace_file
from dpagent.model.format.canonical import canonical
from dpagent.model.format.problems import ModelError
from dpagent.model.format.reader import read_model
from dpagent.model.resources import Model
from dpagent.sources.model_files import Parse

FORMAT = 1

_T = TypeVar("_T")


def cache_path(state_path: Path) -> Path:
    # Not a name that a model file could have, in case someone keeps theirs in this folder.
    return state_path / "last-good-model"


def cloud_cache_path(state_path: Path) -> Path:
    return state_path / "last-good-cloud"


def extensions_cache_path(state_path: Path) -> Path:
    return state_path / "last-good-extensions"


def save(path: Path, model: Model) -> None:
    save_as(path, canonical(model))


def load(path: Path, parse: Parse = read_model) -> Model | None:
    return load_with(
        path, lambda data: parse([(str(path), json.dumps(data, ensure_ascii=False).encode())]).model
    )


def save_as(path: Path, data: dict[str, Any], *, sort_keys: bool = False) -> None:
    content = json.dumps({"format": FORMAT, "model": data}, separators=(",", ":"), sort_keys=sort_keys)
    try:
        replace_file(path, content, mode=0o600, durable=True)
    except OSError as error:
        raise Failure(f"the model is in force, but can't be saved as {path}: {error.strerror}") from None


def load_with(path: Path, read: Callable[[dict[str, Any]], _T]) -> _T | None:
    try:
        saved = json.loads(path.read_bytes())
        if saved["format"] != FORMAT:
            raise Failure(f"{path} has format {saved['format']!r}, and this dpagent reads format {FORMAT}")
        return read(saved["model"])
    except FileNotFoundError:
        return None
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError, ModelError) as error:
        raise Failure(f"the saved model {path} is damaged: {explain(error)}") from None
