"""A source on a loop of its own, with the model that it has handed over."""

import asyncio
import concurrent.futures
import contextlib
import errno
import os
import threading

from dpagent.common import state_file
from dpagent.lab.waiting import wait_for
from dpagent.model.store import Store


class RunningSource:
    def __init__(self, make):
        """`make` gets the `apply` and `on_idle` of a source's constructor."""
        self.store, started = Store(), concurrent.futures.Future()

        async def run():
            self.source = make(self.store.apply, lambda: None)
            started.set_result((asyncio.get_running_loop(), asyncio.current_task()))
            with contextlib.suppress(asyncio.CancelledError):
                await self.source.run()

        self._thread = threading.Thread(target=asyncio.run, args=[run()], daemon=True)
        self._thread.start()
        self._loop, self._task = started.result(60)

    def ask(self, question):
        async def on_the_loop():
            return question(self.source)

        return asyncio.run_coroutine_threadsafe(on_the_loop(), self._loop).result(60)

    def until(self, condition):
        return wait_for("the source", lambda: self.ask(condition), 60)

    def until_warned(self, text):
        return self.until(lambda source: next((each for each in source.warnings if text in each), None))

    def until_content(self):
        self.until(lambda source: source.is_connected and source.is_idle and not source.warnings)

    def stop(self):
        if self._thread.is_alive():
            self._loop.call_soon_threadsafe(self._task.cancel)
            self._thread.join(60)


@contextlib.contextmanager
def full_disk(monkeypatch):
    def refuse(*arguments, **options):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(state_file, "replace_file", refuse)
        yield
