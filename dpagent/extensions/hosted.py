"""The core's record of one running extension: what it has yet to answer, and what has gone wrong."""

import logging
import threading
import time
from collections.abc import Hashable, Iterable, Iterator, Set
from typing import Any

from dpagent.extensions.agent_api import READY, STATUS
from dpagent.extensions.driver import RESOURCE, RESYNC, SECTION, VIEW, L2Driver
from dpagent.extensions.runner import START, Call, Wishes, describe
from dpagent.model.share import PortState, Verdict

LOG = logging.getLogger(__name__)

# When one of these fails, none of its ports or routers can be trusted.
_GENERAL = START, SECTION, VIEW


class Hosted:
    def __init__(self, driver: L2Driver, seconds_until_hung: float, in_service: Set[str]) -> None:
        self.name = driver.context.name
        self.driver = driver
        # It has missed a deadline, and is not waited for until it has caught up.
        self.is_late = False
        self.is_ready = False
        self.has_section = False
        # What the core or the switch refused, each with the key that it was stated under.
        self.refusals: dict[Hashable, tuple[str, str]] = {}
        self._runner = driver.context.runner
        self._seconds_until_hung = seconds_until_hung
        self._pending: dict[Hashable, int] = {}
        self._failures: dict[Hashable, str] = {}
        self._lines: dict[str, tuple[str, bool]] = {}
        self._says_ready = True
        # These worked before this start, so a slow start does not hold them down.
        self._in_service = set(in_service)
        self.submit([driver.start()])
        threading.Thread(target=self._runner.run, name=f"extension {self.name}", daemon=True).start()

    def submit(self, calls: Iterable[Call]) -> None:
        calls = list(calls)
        self._pending.update((call.key, call.serial) for call in calls if call.serial is not None)
        self._runner.submit(*calls)

    @property
    def seconds_until_hung(self) -> float:
        current = self._runner.current
        return self._seconds_until_hung - (time.monotonic() - current[1] if current else 0)

    @property
    def has_work(self) -> bool:
        """Whether an answer is worth waiting for."""
        return bool(self._pending) and START not in self._failures and self.seconds_until_hung > 0

    def collect(self) -> Iterator[Wishes]:
        while self._runner.outcomes:
            outcome = self._runner.outcomes.popleft()
            if call := outcome.call:
                if self._pending.get(call.key, -1) == call.serial:
                    del self._pending[call.key]
                self._note(call, describe(outcome) if outcome.error else None)
            for (kind, *key), wish in outcome.wishes.items():
                if kind == READY:
                    self._says_ready = wish
                elif kind == STATUS and wish:
                    self._lines[key[0]] = wish
                elif kind == STATUS:
                    self._lines.pop(key[0], None)
            yield outcome.wishes
        self.is_late &= bool(self._pending)

    def _note(self, call: Call, failure: str | None) -> None:
        # A message is not tried again. The next one of its kind decides.
        key = call.key[:2] if isinstance(call.key, tuple) else call.key
        if isinstance(key, tuple) and key[0] == RESOURCE:
            self._in_service.discard(key[1])
        if failure is None:
            self._failures.pop(key, None)
        elif self._failures.get(key) != failure:
            LOG.error("extension %s: %s", self.name, failure)
            self._failures[key] = failure

    def becomes_ready(self) -> bool:
        """True once: when it has dealt with a whole model without a fault."""
        if self.is_ready or not self.has_section or not self._says_ready:
            return False
        self.is_ready = not (self._pending or self._failures.keys() - {RESYNC} or self.refusals)
        return self.is_ready

    def holds(self, resource_ids: Set[str]) -> dict[str, Verdict]:
        """The ports or routers that must stay down for it."""
        if not self.driver.kind.fail_closed:
            return {}
        faults = {
            key[1]: why
            for key, why in self._failures.items()
            if isinstance(key, tuple) and key[0] == RESOURCE
        }
        faults |= dict(self.refusals.values())
        general = [self._failures[key] for key in _GENERAL if key in self._failures]
        general += [why for key, why in self.refusals.values() if key not in resource_ids]
        if general:
            faults = dict.fromkeys(resource_ids, general[0])
        unanswered: Iterable[str] = (key[1] for key in self._pending if isinstance(key, tuple))
        if not self.has_section or (self.is_late and SECTION in self._pending):
            unanswered = resource_ids
        wait = Verdict(
            PortState.ERROR if self._hang() else PortState.WAITING,
            f"extension {self.name} has yet to handle it",
        )
        held = {name: wait for name in unanswered if name not in self._in_service}
        held |= {
            name: Verdict(PortState.ERROR, f"extension {self.name}: {why}") for name, why in faults.items()
        }
        return {name: verdict for name, verdict in held.items() if name in resource_ids}

    def _hang(self) -> str | None:
        current = self._runner.current
        if current and self.seconds_until_hung <= 0:
            return f"it is hung: {current[0]} has not returned for over {self._seconds_until_hung:g} seconds"
        return None

    def status(self, problem: str | None) -> dict[str, Any]:
        errors = [
            self._hang(),
            *self._failures.values(),
            *(why for _, why in self.refusals.values()),
            problem,
        ]
        error = next(filter(None, errors), None)
        lines = [self._lines[key] for key in sorted(self._lines)]
        return {
            "name": self.name,
            "state": "error" if error else "active" if self.is_ready else "starting",
            "reason": error or "; ".join(line for line, is_problem in lines if is_problem) or None,
            "details": [line for line, _ in lines],
        }
