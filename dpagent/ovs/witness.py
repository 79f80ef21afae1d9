"""Collecting the decisions that the switch reports, at a bounded cost, and counting those that it can't."""

import asyncio
import contextlib
import itertools
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from dpagent.model.decision_words import describe
from dpagent.model.decisions import Decision, Sighting, Topic
from dpagent.model.view import HostView
from dpagent.ovs import messages
from dpagent.ovs.bridge import Bridge
from dpagent.ovs.channel import Channel
from dpagent.ovs.flow import Family, Flow, Table, identity
from dpagent.ovs.messages import MeterCount, PacketIn
from dpagent.ovs.pipeline import taps
from dpagent.ovs.pipeline.taps import Place, Rate

# For all the topics of one witness together.
PACKETS_PER_SECOND = 4096
_SECONDS_BETWEEN_BATCHES = 0.05
# Of the processor's time, for putting one batch into words.
_SECONDS_FOR_A_BATCH = 0.005
_SECONDS_BETWEEN_COUNTS = 1
_MOST_WAITING = 2048
_BYTES_KEPT = 512

# Takes a batch of decisions, and how many more of each topic were skipped.
Deliver = Callable[[Sequence[Decision], Mapping[Topic, int]], None]


def shared(rate: Rate, topics: int) -> Rate:
    """What each of so many topics may have. It moves in halves, so one more port rarely changes a flow."""
    return rate._replace(pps=max(min(rate.pps, PACKETS_PER_SECOND >> max(topics - 1, 0).bit_length()), 1))


@dataclass(slots=True)
class _Watch:
    place: Place
    rate: Rate
    flow_identity: bytes
    meter_id: int | None = None
    count: MeterCount = field(default_factory=MeterCount)
    # Those that the meter has passed, less those that have arrived.
    due: int = 0


class Witness:
    """It has a timer only while packets arrive."""

    def __init__(self, view: HostView, bridge: Bridge, deliver: Deliver) -> None:
        self._view = view
        self._bridge = bridge
        self._deliver = deliver
        self._watches: dict[Topic, _Watch] = {}
        self._topics: dict[tuple[int, bool], Topic] = {}
        self._waiting: list[Sighting] = []
        self._skipped: Counter[Topic] = Counter()
        # Those whose meters may have counted since they were last read.
        self._lively: set[Topic] = set()
        self._batch: asyncio.TimerHandle | None = None
        self._counting: asyncio.Task[None] | None = None
        # What the meters that outlived the last agent had counted for it.
        self._inherited: dict[int, MeterCount] = {}
        self._has_inherited = False

    def is_watching(self, topic: Topic, place: Place, rate: Rate) -> bool:
        watch = self._watches.get(topic)
        return watch is not None and (watch.place, watch.rate) == (place, rate)

    def watch(self, table: Table, topic: Topic, place: Place, rate: Rate) -> list[Flow]:
        """Returns the flows that the caller must install."""
        old, flows = self._watches.get(topic), taps.watch(table, topic, place, rate)
        self.forget(topic)
        new = self._watches[topic] = _Watch(place, rate, identity(table.number, *flows[0][1:3]))
        if old:
            new.meter_id, new.count, new.due = old.meter_id, old.count, old.due
        self._topics[place.number, topic.is_allowed] = topic
        return flows

    def forget(self, topic: Topic) -> None:
        if watch := self._watches.pop(topic, None):
            key = watch.place.number, topic.is_allowed
            # Another port may have been given the number already.
            if self._topics.get(key) == topic:
                del self._topics[key]

    async def inherit_meters(self) -> None:
        """For a caller whose flows outlive the agent. Only the first call does anything."""
        if self._bridge.channel and not self._has_inherited:
            self._has_inherited = True
            self._inherited = await _read_meters(self._bridge.channel, [messages.count_metered()])

    def take(self, packet: PacketIn) -> None:
        is_allowed, direction, check = taps.read_marks(packet.fields)
        if not (topic := self._topics.get((packet.port_number, is_allowed))):
            return
        self._watches[topic].due -= 1
        self._lively.add(topic)
        self._waiting.append(Sighting(time.time(), topic, direction, check, packet.data[:_BYTES_KEPT]))
        self._plan_batch()
        if not self._counting:
            self._counting = asyncio.create_task(self._keep_counting())

    def _plan_batch(self) -> None:
        self._batch = self._batch or asyncio.get_running_loop().call_later(
            _SECONDS_BETWEEN_BATCHES, self._deliver_batch
        )

    def _deliver_batch(self) -> None:
        self._batch, decisions = None, []
        turns, deadline = iter(_in_turns(self._waiting)), time.thread_time() + _SECONDS_FOR_A_BATCH
        for sighting in turns:
            decisions.append(describe(self._view, sighting))
            if time.thread_time() > deadline:
                break
        self._waiting = list(itertools.islice(turns, _MOST_WAITING))
        self._skipped.update(sighting.topic for sighting in turns)
        if self._waiting:
            self._plan_batch()
        if decisions:
            self._deliver(sorted(decisions, key=lambda decision: decision.time), {})

    async def _keep_counting(self) -> None:
        try:
            while self._lively or self._waiting or self._skipped:
                await asyncio.sleep(_SECONDS_BETWEEN_COUNTS)
                await self._count()
                skipped, self._skipped = +self._skipped, Counter()
                if skipped:
                    self._deliver((), skipped)
        finally:
            self._counting = None

    async def _count(self) -> None:
        lively, self._lively = self._lively, set()
        meters = self._bridge.flows.id_tables[Family.METER]
        topics = {
            meter_id: topic
            for topic in lively & self._watches.keys()
            for meter_id in meters.used_by(self._watches[topic].flow_identity)
        }
        if not (topics and self._bridge.channel):
            return
        counts = await _read_meters(self._bridge.channel, map(messages.count_metered, topics))
        for meter_id, count in counts.items():
            if (topic := topics.get(meter_id)) and (watch := self._watches.get(topic)):
                self._account(topic, watch, meter_id, count)

    def _account(self, topic: Topic, watch: _Watch, meter_id: int, count: MeterCount) -> None:
        last = watch.count if watch.meter_id == meter_id else self._inherited.pop(meter_id, MeterCount())
        if count.offered < last.offered:
            # The switch has restarted.
            last = MeterCount()
        offered, refused = count.offered - last.offered, count.refused - last.refused
        # What was due at the last count has had time to arrive, so the switch's queue must have lost it.
        lost = max(watch.due, 0)
        self._skipped[topic] += refused + lost
        watch.meter_id, watch.count = meter_id, count
        watch.due += offered - refused - lost
        if offered:
            self._lively.add(topic)


async def _read_meters(channel: Channel, requests: Iterable[bytes]) -> dict[int, MeterCount]:
    with contextlib.suppress(ConnectionError, *messages.MALFORMED):
        return dict(messages.meter_counts(await channel.exchange(b"".join(requests))))
    return {}


def _in_turns(sightings: Iterable[Sighting]) -> list[Sighting]:
    """Each topic's first, then each one's second, and so on. So the busiest are those that wait."""
    turns: defaultdict[Topic, itertools.count[int]] = defaultdict(itertools.count)
    return sorted(sightings, key=lambda sighting: next(turns[sighting.topic]))
