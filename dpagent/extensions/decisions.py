"""Feeding one extension the decisions that it watches. It is imported when one first does."""

from collections import Counter, deque
from collections.abc import Iterable, Mapping, Sequence

from dpagent.extensions.encoding import Scope
from dpagent.extensions.installer import Installer
from dpagent.extensions.l2_api import DecisionWatch
from dpagent.extensions.runner import Call, Runner
from dpagent.model.decisions import Decision, Topic
from dpagent.model.view import HostView
from dpagent.ovs.bridge import Bridge
from dpagent.ovs.pipeline.taps import Place, Rate
from dpagent.ovs.witness import Witness, shared

_MOST_BATCHES_WAITING = 32


class DecisionFeed:
    def __init__(
        self, scope: Scope, runner: Runner, installer: Installer, view: HostView, bridge: Bridge
    ) -> None:
        self.witness = Witness(view, bridge, self._deliver)
        self.scope = scope
        # Whether some of its flows were refused, so that the next statement must write them all.
        self.is_incomplete = False
        self._runner = runner
        self._installer = installer
        self._view = view
        self._wanted: DecisionWatch | None = None
        self._rate = Rate(0, 0)
        self._batches: deque[tuple[Sequence[Decision], Counter[str]]] = deque()
        self._skipped: Counter[str] = Counter()

    def want(self, wanted: DecisionWatch) -> None:
        """Raises FlowError."""
        rate, before = shared(Rate(wanted.pps, wanted.burst), len(wanted.topics)), self._topics
        stale = wanted.topics | before if self.is_incomplete or rate != self._rate else wanted.topics ^ before
        self._wanted, self._rate, self.is_incomplete = wanted, rate, True
        self._refresh(stale)
        self.is_incomplete = False

    @property
    def _topics(self) -> frozenset[Topic]:
        return self._wanted.topics if self._wanted else frozenset()

    def ports_changed(self, port_ids: Iterable[str]) -> None:
        topics = (Topic(port_id, is_allowed) for port_id in port_ids for is_allowed in (False, True))
        self._refresh(self._topics.intersection(topics))

    def _refresh(self, topics: Iterable[Topic]) -> None:
        installer, scope = self._installer, self.scope
        for topic in topics:
            name = f"{'connections' if topic.is_allowed else 'drops'} of {topic.port_id}"
            if topic in self._topics and (local := self._view.local_ports.get(topic.port_id)):
                table, place = installer.decisions_table(scope), Place(local.number, local.attachment)
                installer.set_decision_flows(scope, name, self.witness.watch(table, topic, place, self._rate))
            else:
                self.witness.forget(topic)
                installer.set_decision_flows(scope, name, ())

    def _deliver(self, decisions: Sequence[Decision], skipped: Mapping[Topic, int]) -> None:
        for topic, count in skipped.items():
            self._skipped[topic.port_id] += count
        # A batch with only counts is small, and the last of a flood is one.
        if len(self._batches) >= _MOST_BATCHES_WAITING * (1 if decisions else 2):
            self._skipped.update(decision.port_id for decision in decisions)
            return
        self._batches.append((decisions, self._skipped))
        self._skipped = Counter()
        # It is about no port, so its failure holds none down.
        self._runner.submit(Call("decisions", "taking decisions", self._hand_over, resource_id=""))

    def _hand_over(self) -> None:
        """On the extension's thread."""
        for _ in range(len(self._batches)):
            decisions, skipped = self._batches.popleft()
            if self._wanted:
                self._wanted.callback(decisions, skipped)
