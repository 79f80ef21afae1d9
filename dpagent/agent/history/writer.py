"""Getting entries to the disk, off the loop. While the disk is full, the newest wait in memory."""

import asyncio
import itertools
from collections import defaultdict, deque
from collections.abc import Callable
from pathlib import Path

from dpagent.agent.history import journal
from dpagent.agent.history.journal import Entry
from dpagent.host.worker import Worker

_MOST_WAITING = 20_000


class Writer:
    def __init__(self, state_path: Path, on_news: Callable[[], None]) -> None:
        self._state_path = state_path
        self._on_news = on_news
        self._waiting: defaultdict[str, deque[Entry]] = defaultdict(lambda: deque(maxlen=_MOST_WAITING))
        self._files = asyncio.Lock()
        self._worker = Worker("history", self.flush, self._pass_ended)
        self.problem: str | None = None

    def add(self, entry: Entry) -> None:
        self._waiting[journal.journal_of(entry)].append(entry)
        if not self._worker.error:
            self._worker.request()

    def _pass_ended(self) -> None:
        problem = self._worker.error and f"the history can't be saved: {self._worker.error}"
        if problem != self.problem:
            self.problem = problem
            self._on_news()

    async def flush(self) -> None:
        async with self._files:
            while name := next((name for name, waiting in self._waiting.items() if waiting), None):
                batch = self._waiting.pop(name)
                try:
                    await asyncio.to_thread(journal.append, self._state_path, name, batch)
                except OSError:
                    batch.extend(self._waiting.get(name, ()))
                    self._waiting[name] = batch
                    raise

    async def entries(self) -> list[Entry]:
        async with self._files:
            saved = await asyncio.to_thread(list, journal.read(self._state_path))
            return [*saved, *itertools.chain(*self._waiting.values())]
