import asyncio
import functools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dpagent.common.errors import Failure
from dpagent.host import reconciler
from dpagent.host.reconciler import Reconciler, Resource, State


class Host:
    """What exists, by key, and what is wrong with it."""

    def __init__(self, **leftovers):
        self.things, self.faults, self.refusals, self.passes = leftovers, {}, {}, []
        self.checks = self.wakes = 0
        self.may_finish = asyncio.Event()
        self.may_finish.set()
        self.service = Reconciler(
            "things", lambda key: Thing(key, self), self.things.keys, self.check, self.wake
        )

    def wake(self):
        self.wakes += 1

    def check(self, things):
        self.checks += 1
        return [self.faults.get(thing.name) for thing in things]

    def want(self, key, spec):
        self.service.resource(key).want(spec)
        return self.service.resources[key]

    async def settle(self):
        await until(lambda: self.service.is_idle)


class Thing(Resource):
    def __init__(self, key, host):
        super().__init__(key, host.wake)
        self.host = host

    async def apply(self, spec, is_suspect):
        self.host.passes.append((spec, is_suspect))
        await self.host.may_finish.wait()
        if refusal := self.host.refusals.get(self.name):
            raise Failure(refusal)
        self.host.things[self.name] = spec
        if is_suspect:
            self.host.faults.pop(self.name, None)

    async def remove(self):
        self.host.things.pop(self.name, None)


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.001)


def on_a_loop(test):
    return functools.wraps(test)(lambda *arguments, **options: asyncio.run(test(*arguments, **options)))


@pytest.fixture
def quick_checks(monkeypatch):
    monkeypatch.setattr(reconciler, "SECONDS_BETWEEN_CHECKS", 0.01)


@on_a_loop
async def test_changes_during_a_pass_share_one_more_on_the_newest():
    host = Host()
    host.may_finish.clear()
    thing = host.want("a", 1)
    await until(lambda: host.passes)
    host.want("a", 2), host.want("a", 3)
    assert (thing.state, thing.reason, host.service.is_idle) == (State.PENDING, None, False)
    host.may_finish.set()
    await host.settle()
    assert (host.passes, thing.state) == ([(1, True), (3, False)], State.READY)


@on_a_loop
async def test_failure_has_a_reason_stops_no_other_and_is_retried_from_scratch():
    host = Host()
    bad, good = host.want("bad", 1), host.want("good", 1)
    await host.settle()
    host.refusals["bad"] = "no room"
    host.want("bad", 2), host.want("good", 3)
    await host.settle()
    assert (bad.state, bad.reason, good.state) == (State.FAILED, "no room", State.READY)
    host.refusals.clear()
    await until(lambda: bad.state is State.READY)
    assert (host.things, host.passes[-1]) == ({"bad": 2, "good": 3}, (2, True))


@settings(max_examples=30)
@given(st.lists(st.tuples(st.sampled_from("abc"), st.none() | st.integers(0, 3), st.integers(0, 3))))
def test_any_history_ends_as_desired_and_leftovers_stay_until_the_model_is_complete(history):
    async def run():
        host = Host(a="old", z="old")
        for key, spec, turns in history:
            host.want(key, spec)
            for _ in range(turns):
                await asyncio.sleep(0)
            host.service.forget_removed()
        await host.settle()
        assert "z" in host.things
        host.service.remove_leftovers()
        await host.settle()
        host.service.forget_removed()
        return host

    host, newest = asyncio.run(run()), {key: spec for key, spec, _ in history}
    assert host.things == {key: spec for key, spec in newest.items() if spec is not None}
    assert host.service.resources.keys() == host.things.keys()


@on_a_loop
async def test_fault_is_reported_at_once_and_repaired_only_if_it_lasts():
    host = Host()
    thing = host.want("a", 1)
    await host.settle()
    for fault in ("stalled", None, "stalled"):
        wakes = host.wakes
        thing.note_check(fault, overlapped_a_pass=False)
        assert (thing.reason, thing.is_idle, host.wakes) == (fault, True, wakes + 1)
    host.want("a", 2)
    await host.settle()
    assert thing.state is State.FAILED
    thing.note_check("stalled", overlapped_a_pass=False)
    await host.settle()
    assert (host.passes[-1], thing.state) == ((2, True), State.READY)


@on_a_loop
async def test_checks_come_by_themselves_and_a_busy_resource_is_repaired_too(quick_checks):
    host = Host()
    thing = host.want("a", 1)
    await host.settle()
    host.may_finish.clear()
    host.want("a", 2)
    host.faults["a"], checks = "stalled", host.checks
    await until(lambda: host.checks > checks + 3)
    # It might have been the pass, half done.
    assert thing.reason is None
    host.may_finish.set()
    await until(lambda: not host.faults)


@on_a_loop
async def test_silent_helper_is_the_reason_only_of_those_that_wait_for_it(quick_checks, monkeypatch):
    host = Host()
    done = host.want("done", 1)
    await host.settle()
    host.may_finish.clear()
    stuck, wakes = host.want("stuck", 1), host.wakes
    monkeypatch.setattr(reconciler, "helper_problem", lambda: "frozen")
    await until(lambda: host.wakes > wakes)
    assert (done.reason, stuck.reason, stuck.state) == (None, "frozen", State.FAILED)
