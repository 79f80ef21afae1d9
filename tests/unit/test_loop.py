"""The loop and its life cycle, with fake components."""

import asyncio
import contextlib
import functools

import pytest

from dpagent.agent.components.probe import Probe
from dpagent.agent.loop import Component, Loop, Phase


class Fake(Component):
    """Sets the step's fields that `says` names."""

    is_idle, obstacle = True, None

    def __init__(self, name="", calls=None, **says):
        self.name, self.says = name, says
        self.calls = [] if calls is None else calls
        self.may_finish = asyncio.Event()
        self.may_finish.set()

    async def prepare(self, step):
        self.calls.append(f"prepare {self.name}")
        for field, value in self.says.items():
            setattr(step, field, value)

    async def commit(self, step):
        self.calls.append(f"commit {self.name}")
        await self.may_finish.wait()

    async def follow(self, step):
        self.calls.append(f"follow {self.name}")


def on_a_loop(test):
    return functools.wraps(test)(lambda **fixtures: asyncio.run(asyncio.wait_for(test(**fixtures), 60)))


@contextlib.asynccontextmanager
async def running(*components, loop=None, knows_switch=True):
    loop = loop or Loop()
    loop.components = components
    if knows_switch:
        loop.reach(Phase.AWAITING_MODEL)
    task = asyncio.create_task(loop.run())
    await loop.next_news().wait()
    yield loop
    task.cancel()


async def step(loop):
    loop.wake()
    await loop.next_news().wait()


@on_a_loop
async def test_each_stage_passes_all_components_before_the_next():
    calls = []
    async with running(Fake("a", calls), Fake("b", calls)):
        assert calls == ["prepare a", "prepare b", "commit a", "commit b", "follow a", "follow b"]


@on_a_loop
async def test_life_cycle_goes_forwards_only():
    async with running(fake := Fake(), knows_switch=False) as loop:
        assert (fake.calls, loop.phase) == ([], Phase.AWAITING_SWITCH)
        loop.reach(Phase.AWAITING_MODEL)
        for says, phase, obstacle in (
            ({}, Phase.AWAITING_MODEL, "there is no model yet"),
            ({"has_model": True}, Phase.INSTALLING, "the flows are being installed"),
            ({"is_committed": True, "is_wiring": True}, Phase.COMMITTED, "the flows are being installed"),
            ({"is_wiring": False}, Phase.WIRED, None),
            ({"is_committed": False, "is_wiring": True}, Phase.WIRED, None),
        ):
            fake.says |= says
            await step(loop)
            assert (loop.phase, loop.obstacle) == (phase, obstacle)
            assert loop.is_converged == (phase >= Phase.COMMITTED)


@on_a_loop
async def test_it_has_not_converged_while_a_step_is_due_or_running_or_a_component_is_busy():
    async with running(fake := Fake(has_model=True, is_committed=True)) as loop:
        fake.may_finish.clear()
        loop.wake()
        assert not loop.is_converged
        while fake.calls[-1] != "commit ":
            await asyncio.sleep(0)
        assert not loop.is_converged
        fake.may_finish.set()
        await loop.next_news().wait()
        assert loop.is_converged
        fake.is_idle = False
        assert not loop.is_converged


@on_a_loop
async def test_wakes_share_a_step_and_the_earliest_timer_counts():
    async with running(fake := Fake()) as loop:
        for pause in (3600, 0.001, 3600):
            loop.wake(pause)
        await loop.next_news().wait()
        loop.wake()
        await step(loop)
        assert fake.calls.count("prepare ") == 3


@on_a_loop
async def test_an_obstacle_is_logged_once_for_each_time_that_it_comes(caplog):
    async with running(fake := Fake(has_model=True, is_committed=True)) as loop:
        for fake.obstacle in ("gone", "gone", None, "gone"):
            await step(loop)
            assert (loop.obstacle, loop.warnings()) == (fake.obstacle, ["gone"] if fake.obstacle else [])
    assert caplog.messages == ["gone", "gone"]


@on_a_loop
async def test_a_component_that_raises_stops_the_loop():
    class Broken(Component):
        async def run(self):
            raise LookupError

    loop = Loop()
    loop.components = [Broken()]
    with pytest.raises(LookupError):
        await loop.run()


@on_a_loop
async def test_a_silent_daemon_is_reported_although_the_step_waits_for_it():
    loop, answers, fake = Loop(), asyncio.Event(), Fake(has_model=True, is_committed=True)
    async with running(Probe(loop, "the-daemon", answers.wait, 0.01, 0.01), fake, loop=loop):
        fake.may_finish.clear()
        loop.wake()
        while not loop.obstacle:
            await loop.next_news().wait()
        assert loop.obstacle.startswith("the-daemon does not answer")
        answers.set()
        await loop.next_news().wait()
        assert loop.obstacle is None
