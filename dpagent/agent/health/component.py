"""Running the checks, and holding what they have found."""

import asyncio
import logging
import time
from collections.abc import Iterable
from itertools import chain
from pkgutil import resolve_name
from typing import TYPE_CHECKING

from dpagent.agent.health.rows import Check, Result, Row, worst_first
from dpagent.agent.loop import Component
from dpagent.common.errors import Failure, explain

if TYPE_CHECKING:
    from dpagent.agent.agent import Agent
    from dpagent.agent.health.base import Checker

LOG = logging.getLogger(__name__)

_CHECKERS = "switch:Switch", "links:Links", "dhcp:Dhcp", "macs:Macs"
_SECONDS_BEFORE_THE_FIRST_LOOK = 2
_SECONDS_BETWEEN_LOOKS = 5
_SECONDS_FOR_A_LOOK = 10


class Health(Component):
    """It is always idle, and has no obstacle and no warning, so neither `converged` nor /ready heeds it."""

    def __init__(self, agent: "Agent") -> None:
        self._agent = agent
        self._found: dict[str, list[Row]] = {}
        self._rows: tuple[Row, ...] = ()

    @property
    def rows(self) -> tuple[Row, ...]:
        """The worst first. It is the same object until a row changes. What is not checked yet has no row."""
        return self._rows

    async def run(self) -> None:
        # A start has better things to do, even than importing the checks.
        await asyncio.sleep(_SECONDS_BEFORE_THE_FIRST_LOOK)
        names = (*_CHECKERS, *(["probing:Probing"] if self._agent.settings.health_probes else []))
        checkers = [resolve_name(f"{__package__}.{name}")(self._agent) for name in names]
        await asyncio.gather(*map(self._keep_looking, checkers))

    async def _keep_looking(self, checker: "Checker") -> None:
        loop, last_problem = asyncio.get_running_loop(), None
        checker.on_news = lambda rows: self._take(checker, rows)
        while True:
            overdue = loop.call_later(_SECONDS_FOR_A_LOOK, self._doubt, checker, "no answer has come")
            try:
                self._take(checker, await checker.look())
                last_problem = None
            except Exception as error:
                problem = explain(error)
                if problem != last_problem and not isinstance(error, Failure | OSError):
                    LOG.exception("health: the check of %s has failed", checker.subject)
                # One failure may be a restart of the switch, which is no cause for alarm.
                if last_problem:
                    self._doubt(checker, problem)
                else:
                    self._take(checker, [row for row in self._found.get(checker.subject, ()) if _is_bad(row)])
                last_problem = problem
            overdue.cancel()
            # All at the same moments, so that an idle agent wakes once.
            await asyncio.sleep(_SECONDS_BETWEEN_LOOKS - time.monotonic() % _SECONDS_BETWEEN_LOOKS)

    def _doubt(self, checker: "Checker", why: str) -> None:
        reason = f"the {checker.subject} can't be checked: {why}"
        self._take(checker, [Row(Check.CHECKS, checker.subject, Result.WARNING, reason)])

    def _take(self, checker: "Checker", found: Iterable[Row]) -> None:
        before, rows = self._found.get(checker.subject, []), list(found)
        if rows == before:
            return
        self._found[checker.subject] = rows
        self._rows = worst_first(chain.from_iterable(self._found.values()))
        _log_changes(before, rows)
        self._agent.loop.publish()


def _is_bad(row: Row) -> bool:
    return row.result is not Result.OK


def _log_changes(before: Iterable[Row], now: Iterable[Row]) -> None:
    old, new = ({(row.check, row.resource): row for row in rows if _is_bad(row)} for rows in (before, now))
    for key, row in new.items():
        if old.get(key) != row:
            LOG.warning("health: %s", row.reason)
    for check, resource in sorted(old.keys() - new.keys()):
        LOG.info("health: the %s check of %s no longer shows a fault", check, resource)
