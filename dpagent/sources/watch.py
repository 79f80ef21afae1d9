"""Noticing, through inotify, when a model's path comes to hold something new."""

import contextlib
import os
from collections import defaultdict
from collections.abc import Iterator
from enum import IntEnum
from pathlib import Path

from inotify_simple import INotify, flags

from dpagent.sources.model_files import is_model_name, model_files

_ENTRY_EVENTS = flags.CREATE | flags.DELETE | flags.MOVED_FROM | flags.MOVED_TO
_CONTENT_EVENTS = flags.MODIFY | flags.CLOSE_WRITE | flags.ATTRIB
_MOST_LINKS = 40


class Activity(IntEnum):
    NONE = 0
    # A name came or went, which is often the first half of an editor's save.
    UNSETTLED = 1
    COMPLETE = 2


def _steps(path: Path) -> Iterator[Path]:
    """Every directory entry that resolving `path` looks at, through symbolic links too."""
    here, remaining, links = Path("/"), list(path.absolute().parts[1:]), 0
    while remaining:
        name = remaining.pop(0)
        entry = here.parent if name == ".." else here / name
        yield entry
        if links < _MOST_LINKS and os.path.islink(entry):
            links += 1
            here, remaining = Path("/"), [*(here / os.readlink(entry)).parts[1:], *remaining]
        else:
            here = entry


class Watch:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._inotify = INotify()
        self._names: dict[int, set[str]] = {}
        self._folder: int | None = None
        self.was_written_since_armed = False
        self._open_for_writing: set[tuple[int, str]] = set()

    def fileno(self) -> int:
        return int(self._inotify.fileno())

    @property
    def is_being_written(self) -> bool:
        return bool(self._open_for_writing)

    def forget_writers(self) -> None:
        self._open_for_writing.clear()

    def arm(self) -> None:
        """Follow the path as it resolves now. Call before each reading."""
        self.was_written_since_armed = False
        # The folder comes first, so that a file added while it is listed is not missed.
        self._folder = (
            self._add(self._path, _ENTRY_EVENTS | _CONTENT_EVENTS) if os.path.isdir(self._path) else None
        )
        names: defaultdict[int, set[str]] = defaultdict(set)
        with contextlib.suppress(OSError):
            self._follow(self._path, names)
            for file in model_files(self._path):
                self._follow(file, names)
        for descriptor in self._names.keys() - names.keys() - {self._folder}:
            with contextlib.suppress(OSError):
                self._inotify.rm_watch(descriptor)
        self._names = dict(names)
        self._open_for_writing = {entry for entry in self._open_for_writing if self._matters(*entry)}

    def _follow(self, path: Path, names: defaultdict[int, set[str]]) -> None:
        for entry in _steps(path):
            events = _ENTRY_EVENTS if os.path.isdir(entry) else _ENTRY_EVENTS | _CONTENT_EVENTS
            if (descriptor := self._add(entry.parent, events)) is not None:
                names[descriptor].add(entry.name)

    def _add(self, folder: Path, events: int) -> int | None:
        try:
            return int(self._inotify.add_watch(folder, events | flags.MASK_ADD))
        except OSError:
            # Its parent is watched, and will tell when it appears.
            return None

    def _matters(self, descriptor: int, name: str) -> bool:
        return name in self._names.get(descriptor, ()) or (descriptor == self._folder and is_model_name(name))

    def read(self) -> Activity:
        activity = Activity.NONE
        for descriptor, mask, _, name in self._inotify.read(timeout=0):
            if mask & flags.Q_OVERFLOW:
                self.forget_writers()
                activity = max(activity, Activity.UNSETTLED)
            elif not self._matters(descriptor, name):
                continue
            elif mask & flags.MODIFY:
                self._open_for_writing.add((descriptor, name))
                self.was_written_since_armed = True
                activity = max(activity, Activity.UNSETTLED)
            else:
                if not mask & flags.ATTRIB:
                    self._open_for_writing.discard((descriptor, name))
                complete = mask & (flags.CLOSE_WRITE | flags.MOVED_TO)
                activity = max(activity, Activity.COMPLETE if complete else Activity.UNSETTLED)
        return activity
