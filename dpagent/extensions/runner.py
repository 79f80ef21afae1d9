"""Calling one extension on a thread of its own, one call at a time."""

import heapq
import itertools
import logging
import math
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any, NamedTuple

from dpagent.common.backoff import Backoff
from dpagent.common.errors import explain

LOG = logging.getLogger(__name__)

_SECONDS_BETWEEN_NOTICES = 0.05
_OWN_FOLDER = Path(__file__).parent


class Call(NamedTuple):
    """A call that waits its turn is replaced by a newer one with its key."""

    key: Hashable
    label: str
    function: Callable[[], object]
    # The core waits for a call that has one.
    serial: int | None = None
    is_retried: bool = True
    # The port or router that it is about. With None it is about all of them, and with "" about none.
    resource_id: str | None = None

    @property
    def topic(self) -> Hashable:
        """A call that succeeds mends the failure of an earlier one with its topic."""
        return self.key[:2] if isinstance(self.key, tuple) else self.key


# No other call is made until this one has succeeded.
START = "start"
# What the extension has stated, each under a key whose first part says what it is.
Statements = dict[tuple[Any, ...], Any]


class Outcome(NamedTuple):
    call: Call | None
    stated: Statements
    error: BaseException | None = None


def describe(call: Call, error: BaseException) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    theirs = [frame for frame in frames if Path(frame.filename).parent != _OWN_FOLDER]
    place = f" ({Path(theirs[-1].filename).name}:{theirs[-1].lineno})" if theirs else ""
    return f"{call.label} raised {type(error).__name__}: {explain(error)[:500]}{place}"


class Timer:
    def __init__(self, call: Call, period: float | None) -> None:
        self._call: Call | None = call
        self._period = period

    def cancel(self) -> None:
        self._call = None


class Runner:
    """`notify` is called, on any thread, when there are outcomes to collect."""

    def __init__(self, notify: Callable[[], object], clock: Callable[[], float] = time.monotonic) -> None:
        self.outcomes: deque[Outcome] = deque()
        self.before_call: Callable[[], None] = lambda: None
        # The call in progress, and when it began.
        self.current: tuple[Call, float] | None = None
        self.has_called_neutron = False
        self.clock = clock
        self._notify = notify
        self._condition = threading.Condition()
        self._queue: dict[Hashable, Call] = {}
        self._timers: list[tuple[float, int, Timer]] = []
        self._order = itertools.count()
        self._retries: dict[Hashable, tuple[Timer, Backoff]] = {}
        self._failing: set[Hashable] = set()
        self._has_started = False
        self._staged = threading.local()

    @property
    def backlog(self) -> int:
        return len(self._queue)

    def submit(self, *calls: Call) -> None:
        with self._condition:
            self._queue.update((call.key, call) for call in calls)
            self._condition.notify()

    def call_later(self, seconds: float, call: Call, *, repeat: bool = False) -> Timer:
        timer = Timer(call, seconds if repeat else None)
        with self._condition:
            heapq.heappush(self._timers, (self.clock() + seconds, next(self._order), timer))
            self._condition.notify()
        return timer

    def retry_now(self) -> None:
        """Don't wait out the pause of the calls that failed."""
        # The same timers, so that a newer call with the key still cancels them.
        with self._condition:
            for timer, _ in self._retries.copy().values():
                heapq.heappush(self._timers, (self.clock(), next(self._order), timer))
            self._condition.notify()

    def state(self, key: tuple[Any, ...], value: object) -> None:
        """Within a call, statements take effect together when it returns, and not at all if it raises."""
        if (staged := getattr(self._staged, "stated", None)) is not None:
            staged[key] = value
        else:
            self.outcomes.append(Outcome(None, {key: value}))
            self._notify()

    def run(self) -> None:
        has_news, noticed = False, self.clock()
        while True:
            if call := self.next_call():
                has_news |= self.make(call)
            if has_news and (not call or self.clock() - noticed > _SECONDS_BETWEEN_NOTICES):
                has_news, noticed = False, self.clock()
                self._notify()
            with self._condition:
                if not call and self._first_key() is None:
                    pause = self._timers[0][0] - self.clock() if self._timers else math.inf
                    self._condition.wait(min(pause, threading.TIMEOUT_MAX))

    def _first_key(self) -> Hashable | None:
        key = next(iter(self._queue), None) if self._has_started else START
        return key if key in self._queue else None

    def next_call(self) -> Call | None:
        with self._condition:
            now = self.clock()
            while self._timers and self._timers[0][0] <= now:
                timer = heapq.heappop(self._timers)[2]
                if call := timer._call:
                    self._queue.setdefault(call.key, call)
                    if timer._period:
                        heapq.heappush(self._timers, (now + timer._period, next(self._order), timer))
            return self._queue.pop(self._first_key(), None)

    def make(self, call: Call) -> bool:
        """Says whether the core has to hear of the outcome."""
        stated: Statements = {}
        self._staged.stated = stated
        began, self.has_called_neutron = self.clock(), False
        self.current = call, began
        try:
            self.before_call()
            call.function()
            outcome = Outcome(call, stated)
        except BaseException as error:
            LOG.debug("%s failed", call.label, exc_info=True)
            outcome = Outcome(call, {}, error)
        self._staged.stated = self.current = None
        is_news = bool(stated or outcome.error or call.serial is not None or call.topic in self._failing)
        # The core may have taken a slow call for a hung one.
        is_news |= self.clock() - began > _SECONDS_BETWEEN_NOTICES
        self._plan_retry(outcome, call)
        if is_news:
            self.outcomes.append(outcome)
        return is_news

    def _plan_retry(self, outcome: Outcome, call: Call) -> None:
        timer, backoff = self._retries.pop(call.key, (None, Backoff(1, 60)))
        if timer:
            timer.cancel()
        if not outcome.error:
            self._has_started = True
            self._failing.discard(call.topic)
            return
        self._failing.add(call.topic)
        if call.key == START:
            # The next attempt sets its own.
            with self._condition:
                self._timers.clear()
        if call.is_retried:
            self._retries[call.key] = self.call_later(backoff.next_pause(), call), backoff
