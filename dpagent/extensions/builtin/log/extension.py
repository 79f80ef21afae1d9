"""Logging what security groups drop and allow, for the logs of the model file and of Neutron."""

import contextlib
import time
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from oslo_config import cfg

from dpagent.extensions.api import Decision, L2AgentApi, L2Extension, NeutronError, Port, Section, Timer, View
from dpagent.extensions.builtin.log import lines
from dpagent.extensions.builtin.log.allowance import Allowance
from dpagent.extensions.builtin.log.logs import (
    DESCRIPTIONS,
    LogEntry,
    Logs,
    cut_down,
    from_neutron,
    read_logs,
)

_LOG = "Log", "1.0"
_STATE_VERSION = 1
_SECONDS_BETWEEN_SUMMARIES = 5
_HIGHEST = 1_000_000


class Log(L2Extension):
    """A log of what security groups drop and allow."""

    api_version = (1, 2)
    descriptions = DESCRIPTIONS
    options = (
        cfg.IntOpt("rate_limit", default=100, min=1, max=_HIGHEST, help="Lines a second, for the host."),
        cfg.IntOpt("burst_limit", default=25, min=1, max=_HIGHEST, help="Lines at once, for each port."),
        cfg.StrOpt("local_output_log_base", help="The file to write to, in place of the agent's log."),
    )

    @classmethod
    def read_section(cls, section: Section) -> list[LogEntry]:
        return read_logs(section)

    def consume_api(self, api: L2AgentApi) -> None:
        self._api = api
        self._allowance = Allowance(api.conf.rate_limit, api.conf.burst_limit)
        self._from_file: list[LogEntry] = []
        # Neutron's logs by id. They are saved, so that logging goes on when a host starts without it.
        self._fetched: dict[str, dict[str, Any]] = {}
        self._logs = Logs(())
        # For each port that is logged: its project and its logs.
        self._logged: dict[str, tuple[str | None, list[LogEntry]]] = {}
        self._is_stale = False
        self._skipped: defaultdict[str | None, Counter[str]] = defaultdict(Counter)
        self._summary: Timer | None = None
        self._problem: str | None = None
        if api.neutron:
            api.neutron.subscribe(*_LOG, self._log_pushed)
            saved = api.load_state()
            if isinstance(saved, dict) and saved.get("version") == _STATE_VERSION:
                self._fetched = saved["logs"]

    def initialize(self) -> None:
        self._write([])

    def handle_section(self, section: list[LogEntry] | None) -> None:
        self._from_file = section or []
        self._logs_changed()

    def handle_resync(self) -> None:
        self._fetch()

    def _log_pushed(self, event: str, log: Mapping[str, Any]) -> None:
        def refetch() -> None:
            self._fetch(id=[log["id"]])

        # Pushes may overtake each other, so one only says what to fetch. Each change of a rule brings one.
        if event != "updated" or cut_down(log) != self._fetched.get(log["id"]):
            self._api.call_later(0, refetch)

    def _fetch(self, **filters: list[str]) -> None:
        assert self._api.neutron
        try:
            pulled = self._api.neutron.pull(*_LOG, **filters)
        except NeutronError:
            if self._api.neutron.is_connected:
                raise
            # The next resync fetches them.
            return
        fetched = {name: log for name, log in self._fetched.items() if filters and name not in filters["id"]}
        fetched |= {log["id"]: kept for log in pulled if (kept := cut_down(log))}
        if fetched != self._fetched:
            self._fetched = fetched
            self._logs_changed()
            self.handle_view(self._api.view)
            # The API shows the failure, and tries again.
            with contextlib.suppress(OSError):
                self._api.save_state({"version": _STATE_VERSION, "logs": fetched})

    def _logs_changed(self) -> None:
        self._logs = Logs([*self._from_file, *(from_neutron(*each) for each in self._fetched.items())])
        for port in self._api.view.ports.values():
            self.handle_port(port)

    def handle_port(self, port: Port) -> None:
        if not (logs := self._logs.of(port)):
            self.delete_port(port)
        elif self._logged.get(port.id) != (port.project_id, logs):
            self._logged[port.id], self._is_stale = (port.project_id, logs), True

    def delete_port(self, port: Port) -> None:
        self._is_stale |= self._logged.pop(port.id, None) is not None

    def handle_view(self, view: View) -> None:
        if not self._is_stale:
            return
        self._is_stale, logged = False, self._logged.items()
        self._allowance.share_among({name: project_id for name, (project_id, _) in logged})
        self._api.watch_decisions(
            self._take,
            dropped=[name for name, (_, logs) in logged if any(log.has_drops for log in logs)],
            allowed=[name for name, (_, logs) in logged if any(log.has_connections for log in logs)],
            pps=self._api.conf.rate_limit,
            burst=self._api.conf.burst_limit,
        )
        count = len(self._logged)
        self._api.set_status("ports", f"logs {count:,} port{'s' * (count > 1)}" if count else None)

    def _take(self, decisions: Sequence[Decision], skipped: Mapping[str, int]) -> None:
        now, batch, missed = time.monotonic(), [], Counter(skipped)
        written: Counter[str] = Counter()
        for decision in decisions:
            project_id, logs = self._logged.get(decision.port_id, (None, []))
            if log_ids := [log.id for log in logs if log.wants(decision)]:
                if self._allowance.take(decision.port_id, now):
                    batch.append(lines.decision_line(decision, project_id, log_ids))
                    written[decision.port_id] += 1
                else:
                    missed[decision.port_id] += 1
        if batch and not self._write(batch):
            missed += written
        for port_id in missed.keys() & self._logged.keys():
            self._skipped[self._logged[port_id][0]][port_id] += missed[port_id]
            self._plan_summary()

    def _plan_summary(self) -> None:
        self._summary = self._summary or self._api.call_later(_SECONDS_BETWEEN_SUMMARIES, self._summarise)

    def _summarise(self) -> None:
        self._summary, now = None, time.time()
        counts = self._skipped.items()
        if self._write([lines.skipped_line(now, ports.total(), project, ports) for project, ports in counts]):
            self._skipped.clear()

    def _write(self, batch: Sequence[lines.Line]) -> bool:
        path = self._api.conf.local_output_log_base
        try:
            lines.write(path, batch)
        except OSError as error:
            problem = f"local_output_log_base {path!r} can't be written: {error.strerror or error}"
            self._report(problem)
            # It tries the file again, even if no packet comes.
            self._plan_summary()
            return False
        self._report(None)
        return True

    def _report(self, problem: str | None) -> None:
        """Each statement wakes the agent's loop, so only a change is stated."""
        if problem != self._problem:
            self._problem = problem
            self._api.set_status("file", problem, is_problem=True)
