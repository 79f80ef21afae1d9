"""The pure parts of the health checks."""

import random
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scapy.utils import checksum

from dpagent.agent.health import metrics
from dpagent.agent.health.links import carrier
from dpagent.agent.health.rows import Check, Result, Row, worst_first
from dpagent.agent.health.schedule import MOST_PACKETS, SECONDS_BETWEEN_BATCHES, Finding, Schedule
from dpagent.cli import health
from dpagent.ovs.inventory import MADE_BY_US, Inventory
from dpagent.ovs.links import LinkFault, nics_of
from dpagent.ovs.rows import InterfaceRow, Update
from dpagent.privileged import reachability


class Fabric:
    """Runs a schedule on a clock of its own. `broken` has what each faulty target is to be found as."""

    def __init__(self, peers, gateways=0):
        random.seed(peers)
        self.schedule, self.now, self.broken, self.sent = Schedule(), 0.0, {}, []
        self.schedule.set_targets(
            dict.fromkeys(range(peers), True) | {f"gateway {n}": False for n in range(gateways)}, self.now
        )

    def answers(self, key):
        fault = self.broken.get(key)
        return not fault or (fault is Finding.ONLY_SMALL and self.schedule.targets[key].gets_small)

    def batch(self):
        answers = {key: self.answers(key) for key in self.schedule.next_batch(self.now)}
        for key in answers:
            # The kernel asks three times for a next hop that is gone.
            self.sent += [self.now + n for n in range(3 if self.broken.get(key) is Finding.SILENT else 1)]
        self.now += SECONDS_BETWEEN_BATCHES
        self.schedule.note(answers, self.now)
        self.schedule.expire(self.now)

    def found(self):
        return {key: target.finding for key, target in self.schedule.targets.items()}

    def seconds_until(self, condition):
        start = self.now
        while not condition():
            assert self.now - start < 3600
            self.now += self.schedule.seconds_until_due(self.now)
            self.batch()
        return self.now - start

    def seconds_until_right(self):
        right = dict.fromkeys(self.schedule.targets, Finding.ANSWERS) | self.broken
        return self.seconds_until(lambda: self.found() == right)

    def busiest_second(self):
        return max(
            max(Counter(int(when + shift / 7 + 0.01) for when in self.sent).values()) for shift in range(7)
        )


@pytest.mark.parametrize("fault", [Finding.SILENT, Finding.ONLY_SMALL])
@pytest.mark.parametrize(("peers", "seconds"), [(1, 15), (80, 15), (300, 30), (1000, 75)])
def test_one_faulty_peer_shows_as_soon_as_the_docs_say_and_clears_at_once(peers, seconds, fault):
    fabric = Fabric(peers)
    assert set(fabric.found().values()) == {None}
    fabric.seconds_until_right()
    fabric.broken[max(fabric.found(), key=lambda key: fabric.schedule.targets[key].due)] = fault
    assert fabric.seconds_until_right() <= seconds
    fabric.broken.clear()
    assert fabric.seconds_until_right() <= 10
    assert fabric.busiest_second() <= MOST_PACKETS == 20


@pytest.mark.parametrize("fault", [Finding.SILENT, Finding.ONLY_SMALL])
def test_a_fault_of_all_paths_shows_promptly_and_those_left_waiting_are_not_called_well(fault):
    fabric = Fabric(1000)
    fabric.seconds_until_right()
    fabric.broken = dict.fromkeys(range(1000), fault)
    assert fabric.seconds_until(lambda: fault in fabric.found().values()) <= 25
    assert fabric.seconds_until(lambda: Finding.ANSWERS not in fabric.found().values()) <= 100
    assert fabric.busiest_second() <= 20


def test_a_gateway_does_not_wait_for_a_thousand_peers():
    fabric = Fabric(1000, gateways=2)
    assert fabric.seconds_until(lambda: fabric.found()["gateway 1"]) < 2
    fabric.seconds_until_right()
    fabric.broken["gateway 1"] = Finding.SILENT
    assert fabric.seconds_until_right() <= 15


def test_a_few_lost_packets_are_no_fault_and_an_unsent_probe_is_no_answer():
    schedule = Schedule()
    schedule.set_targets({"peer": True}, 0)
    for answer in (True, False, False, False, False, True, False, True, False, True, True):
        schedule.note({"peer": answer}, 0)
        assert schedule.targets["peer"].finding is Finding.ANSWERS
    schedule.note({"peer": None, "gone": True}, 0)
    assert schedule.targets["peer"].finding is None


@settings(derandomize=True, max_examples=25, deadline=None)
@given(st.lists(st.dictionaries(st.integers(0, 39), st.sampled_from([Finding.SILENT, Finding.ONLY_SMALL]))))
def test_any_series_of_faults_is_found_within_the_budget(series):
    fabric = Fabric(40)
    for fabric.broken in [*series[:4], {}]:
        fabric.seconds_until_right()
    assert fabric.busiest_second() <= 20


@settings(derandomize=True)
@given(st.binary(min_size=1).filter(any))
def test_the_checksum_is_the_internets(data):
    assert int.from_bytes(reachability._checksum(data)) == checksum(data)


def interface(name, bridge, kind="", port=None, ids=None, **options):
    return InterfaceRow(name, name, port or name, bridge, kind, 1, None, options, ids or {})


def test_a_physnets_nics_are_found_behind_patches_and_a_bond_may_lose_a_member():
    rows = [
        interface("br-ex", "br-ex", "internal"),
        interface("ours", "br-ex", "patch", ids={MADE_BY_US: "1"}, peer="back"),
        interface("back", "br-int", "patch", peer="ours"),
        interface("stray", "br-int"),
        interface("out", "br-ex", "patch", peer="in"),
        interface("in", "br-bond", "patch", peer="out"),
        *(interface(name, "br-bond", "dpdk", "bond") for name in ("eth0", "eth1")),
    ]
    inventory = Inventory("br-int")
    inventory.apply(Update(True, {}, {row.name: row for row in rows}))
    nics = nics_of(inventory, "br-ex")
    assert carrier(nics, {}) == (Result.OK, "there is carrier on eth0, eth1")
    down = {"eth0": LinkFault.NO_CARRIER}
    assert carrier(nics, down)[0] is Result.WARNING
    down["eth1"] = LinkFault.SET_DOWN
    assert carrier(nics, down) == (Result.FAILED, "eth0 has no carrier, eth1 is set down")


MANY = worst_first(
    [
        Row(Check.SWITCH, "h", Result.OK, "fine"),
        Row(Check.PHYSNET, "p", Result.WARNING, "half a bond"),
        *(Row(Check.PEER, f"h{n:04}", Result.FAILED, f"h{n} is silent") for n in range(1000)),
        Row(Check.UNDERLAY, "h", Result.FAILED, "no carrier"),
    ]
)


def test_the_text_has_causes_first_and_stays_short():
    assert health.REMEDIES.keys() == set(Check)
    assert [text for text, _ in health.lines([row._asdict() for row in MANY])] == [
        "Failed (underlay): no carrier",
        f"  Remedy: {health.REMEDIES['underlay']}",
        *(f"Failed (peer): h{n} is silent" for n in range(5)),
        "  and 995 more, which --json lists",
        f"  Remedy: {health.REMEDIES['peer']}",
        "Warning (physnet): half a bond",
        f"  Remedy: {health.REMEDIES['physnet']}",
    ]
    assert [text for text, _ in health.lines([])] == ["Health: nothing is checked yet"]


def test_a_port_is_shown_its_own_faults_only():
    rows = [
        Row(check, name, Result.FAILED, name)._asdict()
        for check, name in (("peer", "a"), ("tap", "a"), ("tap", "b"))
    ]
    assert [text for text, _ in health.lines_of_port(rows, "a")][::2] == ["Failed (tap): a"]


def test_metrics_count_every_fault_and_name_only_some():
    totals, faults = metrics.families(MANY)
    counts = {tuple(each.labels.values()): each.value for each in totals.samples}
    assert (counts["peer", "failed"], counts["mtu", "failed"], sum(counts.values())) == (1000, 0, len(MANY))
    assert Counter(each.labels["check"] for each in faults.samples) == {
        "peer": 20,
        "underlay": 1,
        "physnet": 1,
    }
