"""The flows that the watchers need, and handing out what those flows report."""

from collections.abc import Iterator, Mapping, Sequence

from dpagent.agent.loop import Component, Loop, Step
from dpagent.agent.monitor.watcher import Watcher, line_for
from dpagent.common.errors import Failure
from dpagent.model.decisions import Decision, Topic
from dpagent.model.share import Attachment, Filtering, Key
from dpagent.model.view import HostView
from dpagent.ovs.bridge import Bridge
from dpagent.ovs.pipeline import taps
from dpagent.ovs.pipeline.layout import MONITOR
from dpagent.ovs.pipeline.taps import Place, Rate
from dpagent.ovs.witness import Witness, shared

MOST_WATCHERS = 16
RATE = Rate(pps=100, burst=100)
_KIND = "monitor"
_TAPS = Key(_KIND, "taps")
_WITH_RULES = Filtering.STATEFUL, Filtering.STATELESS


def _key(topic: Topic) -> Key:
    return Key(_KIND, f"of {'connections' if topic.is_allowed else 'drops'} at port {topic.port_id}")


class Monitor(Component):
    """Its flows are not kept across a restart, since no watcher is."""

    def __init__(self, loop: Loop, view: HostView, bridge: Bridge) -> None:
        self._wake = loop.wake
        self._view = view
        self._bridge = bridge
        self._witness = Witness(view, bridge, self._hand_out)
        self._watchers: set[Watcher] = set()
        # Those whose flows the step in hand commits.
        self._served: set[Watcher] = set()
        self._topics: set[Topic] = set()
        bridge.receivers[MONITOR.number] = self._witness.take

    def add(self, watcher: Watcher) -> None:
        if len(self._watchers) >= MOST_WATCHERS:
            raise Failure(f"{MOST_WATCHERS} monitors are running on this host, the limit; end one of them")
        self._watchers.add(watcher)
        self._wake()

    def remove(self, watcher: Watcher) -> None:
        self._watchers.discard(watcher)
        self._wake()

    async def prepare(self, step: Step) -> None:
        flows, witness, wanted = self._bridge.flows, self._witness, self._wanted()
        if bool(self._watchers) != bool(self._served):
            flows.set(_TAPS, taps.taps(self._view.locality.enforces_groups) if self._watchers else ())
        for topic in self._topics - wanted.keys():
            witness.forget(topic)
            flows.set(_key(topic), ())
        for topic, (place, rate) in wanted.items():
            if not witness.is_watching(topic, place, rate):
                flows.set(_key(topic), witness.watch(MONITOR, topic, place, rate))
        self._served, self._topics = set(self._watchers), set(wanted)

    def _wanted(self) -> dict[Topic, tuple[Place, Rate]]:
        """A port that somebody has named keeps the full rate, however many others are watched."""
        wanted: dict[Topic, tuple[Place, Rate]] = {}
        if of_all := [each.shows_allowed for each in self._watchers if each.port_id is None]:
            every = [each for name in self._view.verdicts for each in self._topics_of(name, any(of_all))]
            rate = shared(RATE, len(every))
            wanted = {topic: (place, rate) for topic, place in every}
        for each in self._watchers:
            for topic, place in self._topics_of(each.port_id, each.shows_allowed) if each.port_id else ():
                wanted[topic] = place, RATE
        return wanted

    def _topics_of(self, port_id: str, shows_allowed: bool) -> Iterator[tuple[Topic, Place]]:
        if local := self._view.local_ports.get(port_id):
            place = Place(local.number, local.attachment)
            yield Topic(port_id, False), place
            if shows_allowed and local.filtering in _WITH_RULES:
                yield Topic(port_id, True), place
        elif (plug := self._view.plugs.get(port_id)) and plug.ofport:
            yield Topic(port_id, False), Place(plug.ofport, Attachment(plug.ofport))

    async def follow(self, step: Step) -> None:
        if why := next((why for key, why in step.refused.items() if key.kind == _KIND), None):
            for watcher in self._watchers:
                watcher.fail(Failure(f"the switch refuses the monitor's flows, which need meters: {why}"))
            self._watchers.clear()
        elif step.is_committed:
            for watcher in self._served & self._watchers:
                watcher.start()

    def _hand_out(self, decisions: Sequence[Decision], skipped: Mapping[Topic, int]) -> None:
        for decision in decisions:
            port = self._view.store.ports.get(decision.port_id)
            line = line_for(decision, (port and port.name) or None)
            for watcher in self._watchers:
                if watcher.wants(Topic(decision.port_id, decision.is_allowed)):
                    watcher.send(line)
        for watcher in self._watchers:
            if count := sum(count for topic, count in skipped.items() if watcher.wants(topic)):
                watcher.skip(count)
