"""Finding and reading the file, or the folder of files, that holds a model."""

import os
import stat
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from dpagent.model.format.document import MAX_BYTES
from dpagent.model.format.problems import refusal
from dpagent.model.format.reader import Reading

# From (name, content) pairs to a model. Raises ModelError.
Parse = Callable[[Iterable[tuple[str, bytes]]], Reading]

_SUFFIXES = (".yaml", ".yml", ".json")


def is_model_name(name: str) -> bool:
    """In a folder, editors' hidden and backup files don't count."""
    return name.lower().endswith(_SUFFIXES) and not name.startswith(".")


def model_files(path: Path) -> list[Path]:
    return (
        sorted(path / name for name in os.listdir(path) if is_model_name(name)) if path.is_dir() else [path]
    )


def load_model(path: Path, parse: Parse) -> Reading:
    """Raises ModelError."""
    return parse(read_files(path))


def read_files(path: Path) -> Iterator[tuple[str, bytes]]:
    room, file = MAX_BYTES, path
    try:
        files = model_files(path)
        if not files:
            raise refusal(str(path), 1, f"the folder is empty: no file in it ends in {', '.join(_SUFFIXES)}")
        for file in files:
            data = _read(file, room)
            room -= len(data)
            yield str(file), data
    except OSError as error:
        raise refusal(str(file), 1, f"can't read the model: {error.strerror}") from None


def _read(file: Path, room: int) -> bytes:
    # Opening a named pipe that nobody writes to would otherwise never return.
    with open(file, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)) as stream:
        os.set_blocking(stream.fileno(), True)
        status = os.fstat(stream.fileno())
        too_large = stat.S_ISREG(status.st_mode) and status.st_size > room
        # Asking for all the room at once would map fresh memory each time, which costs more than reading.
        data = b"" if too_large else stream.read(status.st_size + 1)
        if len(data) > status.st_size:
            data += stream.read(room + 1 - len(data))
    if too_large or len(data) > room:
        raise refusal(str(file), 1, f"the model is larger than the limit of {MAX_BYTES >> 20} MiB")
    return data
