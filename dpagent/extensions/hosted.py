"""The core's record of one running extension: what it has yet to answer, and what has gone wrong."""

import logging
import threading
import time
from collections.abc import Hashable, Iterable, Iterator, Set
from enum import Enum, auto
from typing import Any

from dpagent.common import tally
from dpagent.extensions.agent_api import READY, STATUS
from dpagent.extensions.driver import RESOURCE, RESYNC, SECTION, VIEW, Driver
from dpagent.extensions.neutron import NeutronError
from dpagent.extensions.runner import START, Call, Statements, describe
from dpagent.model.share import PortState, Verdict

LOG = logging.getLogger(__name__)

_DEADLINES_UNTIL_HUNG = 10
_DEADLINES_HELD_FOR_A_MESSAGE = 5


class EarlierFlows(Enum):
    """What has become of the flows that an extension had before this start."""

    NONE = auto()
    KEPT = auto()
    LOST = auto()


class Hosted:
    def __init__(self, driver: Driver[Any, Any], deadline: float, in_service: Set[str]) -> None:
        self.name = driver.context.name
        self.driver = driver
        # It has missed a deadline, and is not waited for until it has caught up.
        self.is_late = False
        self.is_ready = False
        self.has_section = False
        self.earlier_flows = EarlierFlows.NONE
        self.fail_closed = driver.kind.fail_closed
        # What the core or the switch refused, each with the key that it was stated under.
        self.refusals: dict[Hashable, tuple[str, str]] = {}
        self._runner = driver.context.runner
        self._deadline = deadline
        self.hang_limit = deadline * _DEADLINES_UNTIL_HUNG
        self._busy_since = 0.0
        self._pending: dict[Hashable, int] = {}
        # By topic: why calls have failed, and what a fail-closed extension holds down for it (None is all).
        self._failures: dict[Hashable, str] = {}
        self._holds: dict[Hashable, tuple[str | None, str]] = {}
        self._lines: dict[str, tuple[str, bool]] = {}
        self._says_ready = True
        # These worked before this start, and have not been handled since.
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
        return self.hang_limit - (time.monotonic() - current[1] if current else 0)

    @property
    def has_work(self) -> bool:
        """Whether an answer is worth waiting for."""
        return bool(self._pending) and START not in self._failures and self.seconds_until_hung > 0

    def collect(self) -> Iterator[Statements]:
        while self._runner.outcomes:
            outcome = self._runner.outcomes.popleft()
            if call := outcome.call:
                if self._pending.get(call.key, -1) == call.serial:
                    del self._pending[call.key]
                self._note(call, outcome.error)
            for (kind, *key), value in outcome.stated.items():
                if kind == READY:
                    self._says_ready = value
                elif kind == STATUS and value:
                    self._lines[key[0]] = value
                elif kind == STATUS:
                    self._lines.pop(key[0], None)
            yield outcome.stated
        self.is_late &= bool(self._pending)

    def _note(self, call: Call, error: BaseException | None) -> None:
        if call.key == (RESOURCE, call.resource_id):
            self._in_service -= {call.resource_id}
        tally.extension_errors[self.name] += error is not None
        if error is None:
            self._failures.pop(call.topic, None)
            self._holds.pop(call.topic, None)
            return
        why = describe(call, error)
        if self._failures.get(call.topic) != why:
            LOG.error("extension %s: %s", self.name, why)
        self._failures[call.topic] = why
        # What works goes on working while Neutron is away.
        is_outage = isinstance(error, NeutronError) and (call.serial is None or call.key == RESYNC)
        if self.fail_closed and not is_outage and call.resource_id != "":
            self._hold(call, why)

    def _hold(self, call: Call, why: str) -> None:
        if not call.is_retried:
            # A message does not come again, so a later call makes up for it, and ends the hold.
            call = self.driver.resource(call.resource_id) if call.resource_id else self.driver.resync()
            if call.topic not in self._holds:
                self._runner.call_later(self._deadline * _DEADLINES_HELD_FOR_A_MESSAGE, call)
        self._holds[call.topic] = call.resource_id, why

    def becomes_ready(self) -> bool:
        """True once: when it has dealt with a whole model without a fault."""
        if self.is_ready or not self.is_sure:
            return False
        self.is_ready = not (self._pending or self._failures.keys() - {RESYNC} or self.refusals)
        if self.is_ready:
            self._in_service, self.earlier_flows = set(), EarlierFlows.NONE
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
        if not self.fail_closed:
            return {}
        faults: dict[str, str] = {}
        if (current := self._runner.current) and (hang := self._hang()):
            is_general = current[0].resource_id is None and not self._runner.has_called_neutron
            stuck = resource_ids if is_general else self._unanswered(resource_ids, [SECTION])
            spared = self._in_service if self.earlier_flows is EarlierFlows.KEPT else set()
            faults = dict.fromkeys(stuck - spared, hang)
        refused = ((key if key in resource_ids else None, why) for key, why in self.refusals.values())
        for name, why in (*refused, *self._holds.values()):
            faults |= dict.fromkeys(resource_ids if name is None else {name} & resource_ids, why)
        return {name: f"extension {self.name}: {why}" for name, why in faults.items()}

    def held_ports(self, port_ids: Set[str]) -> dict[str, Verdict]:
        if not self.fail_closed:
            return {}
        unanswered = self._unanswered(port_ids, [SECTION]) if self.has_section else port_ids
        if self.earlier_flows is not EarlierFlows.LOST:
            unanswered = unanswered - self._in_service
        elif not self.is_sure:
            unanswered = port_ids
        wait = Verdict(PortState.WAITING, f"extension {self.name} has yet to handle it")
        held = dict.fromkeys(unanswered, wait)
        return held | {name: Verdict(PortState.ERROR, why) for name, why in self.faults(port_ids).items()}

    def awaited(self, router_ids: Set[str]) -> Set[str]:
        """The routers that should stay as they are until it has answered."""
        is_patient = self.fail_closed or self.seconds_until_late > 0
        return self._unanswered(router_ids, [SECTION, VIEW]) if self.has_work and is_patient else frozenset()

    def _hang(self) -> str | None:
        current = self._runner.current
        if current and self.seconds_until_hung <= 0:
            return f"it is hung: {current[0].label} has not returned for over {self.hang_limit:g} seconds"
        return None

    def status(self, problem: str | None) -> dict[str, Any]:
        refusals = (why for _, why in self.refusals.values())
        error = next(filter(None, (self._hang(), *self._failures.values(), *refusals, problem)), None)
        lines = [self._lines[key] for key in sorted(self._lines)]
        return {
            "name": self.name,
            "state": "error" if error else "active" if self.is_ready else "starting",
            "reason": error or "; ".join(line for line, is_problem in lines if is_problem) or None,
            "details": [line for line, _ in lines],
        }
