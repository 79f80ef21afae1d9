"""The standalone source: a model file that is read again whenever it changes."""

import asyncio
import contextlib
import logging
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from dpagent.common.errors import Failure
from dpagent.model.format.problems import ModelError
from dpagent.model.format.reader import Reading
from dpagent.model.resources import Model
from dpagent.model.store import Delta, difference
from dpagent.sources import cache
from dpagent.sources.model_files import Parse, read_files
from dpagent.sources.watch import News, Watch

LOG = logging.getLogger(__name__)

_SECONDS_TO_SETTLE = 0.3
_ERRORS_SHOWN = 20


class FileSource:
    kind = "file"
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
        self.warnings: list[str] = []
        self._path = path
        self._parse = parse
        self._cache = cache_path
        self._apply = apply
        self._on_idle = on_idle
        self._model: Model | None = None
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
        return None if self.error or not self.has_model else 0

    def host_changed(self) -> None:
        """A file has nobody to tell."""

    def reload(self) -> None:
        self._watch.forget_writers()
        self._changed.set()
        self._complete.set()

    def _read_events(self) -> None:
        news = self._watch.read()
        if news:
            self._changed.set()
        if news is News.COMPLETE:
            self._complete.set()

    async def run(self) -> NoReturn:
        asyncio.get_running_loop().add_reader(self._watch.fileno(), self._read_events)
        while True:
            await self._changed.wait()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._complete.wait(), _SECONDS_TO_SETTLE)
            self._complete.clear()
            while self._watch.is_being_written:
                self._changed.clear()
                self._is_reading = True
                await self._changed.wait()
            self._changed.clear()
            self._is_reading = True
            await self._read()
            self._is_reading = False
            self._on_idle()

    async def _read(self) -> None:
        self._watch.arm()
        try:
            files, (model, warnings), delta = await asyncio.to_thread(self._load)
        except ModelError as error:
            if not self._was_overtaken():
                await self._refuse(error)
            return
        if self._was_overtaken():
            return
        self.error, self.warnings = None, [str(warning) for warning in warnings]
        self._model = model
        self._apply(delta)
        LOG.info(
            "model %s: read, with %d networks and %d ports", self._path, len(model.networks), len(model.ports)
        )
        try:
            await asyncio.to_thread(cache.save, self._cache, files)
        except Failure as error:
            self.warnings.append(str(error))

    def _load(self) -> tuple[list[tuple[str, bytes]], Reading, Delta]:
        files = list(read_files(self._path))
        reading = self._parse(files)
        return files, reading, difference(self._model or Model(), reading.model)

    def _was_overtaken(self) -> bool:
        """A writer came while we read, so what we read may be half of one file."""
        self._read_events()
        return self._watch.was_written_since_armed

    async def _refuse(self, error: ModelError) -> None:
        lines = [str(problem) for problem in error.problems[:_ERRORS_SHOWN]]
        if len(error.problems) > _ERRORS_SHOWN:
            lines.append(f"and {len(error.problems) - _ERRORS_SHOWN} more, which 'dpagent check' lists")
        self.error = "\n".join(lines)
        for line in lines:
            LOG.error("model refused: %s", line)
        if self._model is None:
            try:
                if saved := await asyncio.to_thread(cache.load, self._cache, self._parse):
                    LOG.warning("model %s: using the last good model", self._cache)
                    self._model = saved
                    self._apply(difference(Model(), saved))
            except Failure as failure:
                self.warnings = [str(failure)]
