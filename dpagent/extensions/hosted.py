"""The core's record of one running extension: what it has yet to answer, and what has gone wrong."""

import logging
import threading
import time
from collections.abc import Hashable, Iterable, Iterator, Set
from typing import Any

from dpagent.common import tally
from dpagent.extensions.agent_api import READY, STATUS
from dpagent.extensions.driver import RESOURCE, RESYNC, SECTION, VIEW, Driver
from dpagent.extensions.runner import START, Call, Wishes, describe
from dpagent.model.share import PortState, Verdict

LOG = logging.getLogger(__name__)

# When one of these fails, none of its ports or routers can be trusted.
_GENERAL = START, SECTION, VIEW
_DEADLINES_UNTIL_HUNG = 10


class Hosted:
    def __init__(self, driver: Driver[Any, Any], deadline: float, in_service: Set[str]) -> None:
        self.name = driver.context.name
        self.driver = driver
        # It has missed a deadline, and is not waited for until it has caught up.
        self.is_late = False
        self.is_ready = False
        self.has_section = False
        # What the core or the switch refused, each with the key that it was stated under.
        self.refusals: dict[Hashable, tuple[str, str]] = {}
        self._runner = driver.context.runner
        self._deadline = deadline
        self._seconds_until_hung = deadline * _DEADLINES_UNTIL_HUNG
        self._busy_since = 0.0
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
        if not self._pending:
            self._busy_since = time.monotonic()
        self._pending.update((call.key, call.serial) for call in calls if call.serial is not None)
        self._runner.submit(*calls)

    @property
    def seconds_until_late(self) -> float:
        return self._deadline - (time.monotonic() - self._busy_since)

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
        tally.extension_errors[self.name] += failure is not None
        if failure is None:
            self._failures.pop(key, None)
        elif self._failures.get(key) != failure:
            LOG.error("extension %s: %s", self.name, failure)
            self._failures[key] = failure

    def retry(self) -> None:
        """Don't wait out the pause of the calls that failed."""
        self._runner.retry_now()

    def becomes_ready(self) -> bool:
        """True once: when it has dealt with a whole model without a fault."""
        if self.is_ready or not self.is_sure:
            return False
        self.is_ready = not (self._pending or self._failures.keys() - {RESYNC} or self.refusals)
        return self.is_ready

    @property
    def is_sure(self) -> bool:
        return self.has_section and self._says_ready

    def _unanswered(self, resource_ids: Set[str], general: Iterable[str]) -> Set[str]:
        if any(key in self._pending for key in general):
            return resource_ids
        return {key[1] for key in self._pending if isinstance(key, tuple)} & resource_ids

    def faults(self, resource_ids: Set[str]) -> dict[str, str]:
        """The ports or routers that must stay down because it has failed on them."""
        if not self.driver.kind.fail_closed:
            return {}
        faults = (
            dict.fromkeys(self._unanswered(resource_ids, [SECTION]) - self._in_service, hang)
            if (hang := self._hang())
            else {}
        )
        faults |= {
            key[1]: why
            for key, why in self._failures.items()
            if isinstance(key, tuple) and key[0] == RESOURCE
        }
        faults |= dict(self.refusals.values())
        general = [self._failures[key] for key in _GENERAL if key in self._failures]
        general += [why for key, why in self.refusals.values() if key not in resource_ids]
        if general:
            faults = dict.fromkeys(resource_ids, general[0])
        return {name: f"extension {self.name}: {why}" for name, why in faults.items() if name in resource_ids}

    def held_ports(self, port_ids: Set[str]) -> dict[str, Verdict]:
        if not self.driver.kind.fail_closed:
            return {}
        unanswered = self._unanswered(port_ids, [SECTION]) if self.has_section else port_ids
        wait = Verdict(PortState.WAITING, f"extension {self.name} has yet to handle it")
        held = dict.fromkeys(unanswered - self._in_service, wait)
        return held | {name: Verdict(PortState.ERROR, why) for name, why in self.faults(port_ids).items()}

    def awaited(self, router_ids: Set[str]) -> Set[str]:
        """The routers that should stay as they are until it has answered."""
        is_patient = self.driver.kind.fail_closed or self.seconds_until_late > 0
        return self._unanswered(router_ids, [SECTION, VIEW]) if self.has_work and is_patient else frozenset()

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
