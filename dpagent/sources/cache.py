"""The last good model, kept on disk so that a host can start without its source."""

import json
from pathlib import Path

from dpagent.common.errors import Failure, explain
from dpagent.common.files import replace_file
from dpagent.model.format.canonical import canonical
from dpagent.model.format.problems import ModelError
from dpagent.model.format.reader import read_model
from dpagent.model.resources import Model

FORMAT = 1


def cache_path(state_path: Path) -> Path:
    # Not a name that a model file could have, in case someone keeps theirs in this folder.
    return state_path / "last-good-model"


def save(path: Path, model: Model) -> None:
    content = json.dumps({"format": FORMAT, "model": canonical(model)}, separators=(",", ":"))
    try:
        replace_file(path, content, mode=0o600, durable=True)
    except OSError as error:
        raise Failure(f"the model is in force, but can't be saved as {path}: {error.strerror}") from None


def load(path: Path) -> Model | None:
    try:
        saved = json.loads(path.read_bytes())
        if saved["format"] != FORMAT:
            raise Failure(f"{path} has format {saved['format']!r}, and this dpagent reads format {FORMAT}")
        return read_model([(str(path), json.dumps(saved["model"], ensure_ascii=False).encode())]).model
    except FileNotFoundError:
        return None
    except (OSError, ValueError, LookupError, TypeError, RecursionError, ModelError) as error:
        raise Failure(f"the saved model {path} is damaged: {explain(error)}") from None
