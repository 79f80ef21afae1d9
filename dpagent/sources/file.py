"""The standalone source: a model file that is read again whenever it changes."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from dpagent.common.errors import Failure
from dpagent.model.format.problems import ModelError
from dpagent.model.format.reader import Reading
from dpagent.model.resources import Model
from dpagent.model.store import Delta, difference
from dpagent.sources import cache
from dpagent.sources.feed import Feed
from dpagent.sources.model_files import Parse, read_files
from dpagent.sources.saved_files import SavedFiles
from dpagent.sources.watch import Activity, Watch

LOG = logging.getLogger(__name__)

_SECONDS_TO_SETTLE = 0.3
_SECONDS_UNTIL_OVERDUE = 5
_ERRORS_SHOWN = 20

_Files = list[tuple[str, bytes]]


class FileSource:
    kind = "file"
    lag_seconds = 0.0
    is_connected = True
    has_sections = True
    has_routers = True

    def __init__(
        self,
        path: Path,
        parse: Parse,
        cache_path: Path,
        apply: Callable[[Delta], None],
        on_idle: Callable[[], None],
    ) -> None:
        self.error: str | None = None
        self.digest: str | None = None
        self._warnings: list[str] = []
        self._path = path
        self._parse = parse
        self._saved = SavedFiles(cache_path)
        self._apply = apply
        self._on_idle = on_idle
        self._model: Model | None = None
        self._files: _Files = []
        self._saving = Feed(cache.NOT_SAVED, self._save, on_idle)
        self._unread_since: float | None = None
        self._watch = Watch(path)
        self._changed = asyncio.Event()
        self._complete = asyncio.Event()
        self._is_reading = False
        self.reload()

    @property
    def has_model(self) -> bool:
        return self._model is not None

    @property
    def is_idle(self) -> bool:
        self._read_events()
        return not self._changed.is_set() and not self._is_reading

    @property
    def age_seconds(self) -> float | None:
        if self.error or not self.has_model:
            return None
        return round(time.monotonic() - self._unread_since, 1) if self._unread_since else 0

    @property
    def warnings(self) -> list[str]:
        is_overdue = self._unread_since and time.monotonic() - self._unread_since >= _SECONDS_UNTIL_OVERDUE
        overdue = f"model {self._path} has changed but is not applied, since it is still being written"
        return [*self._warnings, *filter(None, [self._saving.warning, overdue if is_overdue else None])]

    def host_changed(self) -> None:
        """A file has nobody to tell."""

    def reload(self) -> None:
        self._watch.forget_writers()
        self._changed.set()
        self._complete.set()

    def _read_events(self) -> None:
        activity = self._watch.read()
        if activity:
            self._changed.set()
        if activity and not self._unread_since:
            self._unread_since = time.monotonic()
            asyncio.get_running_loop().call_later(_SECONDS_UNTIL_OVERDUE, self._wake_if_overdue)
        if activity is Activity.COMPLETE:
            self._complete.set()

    def _wake_if_overdue(self) -> None:
        if self._unread_since:
            self._on_idle()

    async def run(self) -> NoReturn:
        asyncio.get_running_loop().add_reader(self._watch.fileno(), self._read_events)
        await asyncio.gather(self._follow(), self._saving.run())
        raise AssertionError("each of those runs for ever")

    async def _follow(self) -> NoReturn:
        while True:
            await self._changed.wait()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._complete.wait(), _SECONDS_TO_SETTLE)
            self._complete.clear()
            self._is_reading = True
            while self._watch.is_being_written:
                self._changed.clear()
                await self._changed.wait()
            self._changed.clear()
            try:
                await self._read()
            except ModelError as error:
                await self._refuse(error)
            self._is_reading = False
            self._on_idle()

    async def _read_between_writes(self) -> _Files | None:
        """Only the reading must fit between two writes. Parsing is far slower, and works on a copy."""

        def read_twice() -> _Files | None:
            # The kernel may show a write before it sends the event. A pipe can be read only once.
            files = list(read_files(self._path))
            return files if self._path.is_fifo() or files == list(read_files(self._path)) else None

        self._watch.arm()
        files = await asyncio.to_thread(read_twice)
        if files is None:
            self._changed.set()
        return None if self._was_overtaken() else files

    async def _read(self) -> None:
        if (files := await self._read_between_writes()) is None:
            return
        self._unread_since = None
        try:
            (model, warnings, digest), delta = await asyncio.to_thread(self._parse_and_compare, files)
        except ModelError:
            # An empty file may have been a writer's first step.
            if self._was_overtaken() and not all(data for _, data in files):
                return
            raise
        self.error, self._warnings = None, [str(warning) for warning in warnings]
        self._model, self._files, self.digest = model, files, str(digest)
        self._apply(delta)
        LOG.info(
            "model %s: read, with %d networks and %d ports", self._path, len(model.networks), len(model.ports)
        )
        await self._saving.attempt()

    def _parse_and_compare(self, files: _Files) -> tuple[Reading, Delta]:
        reading = self._parse(files)
        return reading, difference(self._model or Model(), reading.model)

    async def _save(self) -> None:
        await asyncio.to_thread(self._saved.save, self._files)

    def _was_overtaken(self) -> bool:
        """A writer came while we read, so what we read may be half of one file."""
        self._read_events()
        return self._watch.was_written_since_armed

    async def _refuse(self, error: ModelError) -> None:
        if not self._watch.was_written_since_armed:
            self._unread_since = None
        lines = [str(problem) for problem in error.problems[:_ERRORS_SHOWN]]
        if len(error.problems) > _ERRORS_SHOWN:
            lines.append(f"and {len(error.problems) - _ERRORS_SHOWN} more, which 'dpagent check' lists")
        self.error = "\n".join(lines)
        for line in lines:
            LOG.error("model refused: %s", line)
        if self._model is None:
            try:
                if saved := await asyncio.to_thread(self._saved.load, self._parse):
                    LOG.warning("model %s: using the last good model", self._saved.path)
                    self._model, self.digest = saved.model, str(saved.digest)
                    self._apply(difference(Model(), saved.model))
            except Failure as failure:
                self._warnings = [str(failure)]
