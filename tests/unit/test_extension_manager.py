"""The extension manager, with real extension threads and fakes for the switch, the routers and Neutron."""

import asyncio
import threading
from types import SimpleNamespace

import pytest

from dpagent.common.errors import Failure
from dpagent.extensions.api import TO_EXTENSION, Flow, Hook, L2Extension, L3Extension, RouterInfo
from dpagent.extensions.manager import Core, Loaded, Manager
from dpagent.extensions.runner import Call, Runner
from dpagent.model.locality import Locality
from dpagent.model.resources import Port
from dpagent.model.share import Attachment, Key, Kind, LocalPort, PortState
from dpagent.ovs.bridge import Bridge
from dpagent.ovs.conntrack import Zones
from dpagent.ovs.flow import Role
from dpagent.ovs.messages import PacketIn
from dpagent.ovs.settings import SwitchSettings

OWNER, TABLE = 7, 100
STORED = {"owner/it///": OWNER, "table/it/br-int/table/from-port:0": TABLE}
BOTH = {"a", "b"}


class Scripted:
    """`troubles` has what to do, by the name of the place that the extension has reached."""

    fail_closed = True
    troubles = instance = None

    def consume_api(self, api):
        type(self).instance, self.api = self, api

    def reach(self, place):
        self.troubles.get(place, lambda: None)()

    def initialize(self):
        self.reach("start")

    def handle_view(self, view):
        self.reach("view")

    def handle_resync(self):
        self.reach("resync")


class OnPorts(Scripted, L2Extension):
    def handle_port(self, port):
        bridge = self.api.request_int_br()
        table = bridge.request_table("table", Hook.FROM_PORT)
        bridge.set_flows(port.id, [Flow(table, 1, {"port": port.ofport}, [TO_EXTENSION])])
        self.reach(f"port {port.id}")

    def handle_packet(self, packet):
        self.reach("packet")


class OnRouters(Scripted, L3Extension):
    def add_router(self, router):
        self.reach(f"router {router.id}")


class FakeBridge(Bridge):
    """It has no switch. Its audit finds the flows of the owners in `kept`."""

    kept = ()

    async def audit_if_due(self):
        self.found_owners.update(self.kept)


class FakeRouter:
    result = hold = None

    def set_extension_input(self, given, flushes, waiters):
        self.hold = given.hold
        for waiter in waiters:
            waiter()


class FakeServer:
    is_connected = True

    def __init__(self):
        self.answer, self.listeners = lambda: None, []

    def call(self, *arguments, wait):
        return self.answer()

    def pin(self, resource_type, version):
        pass

    def listen(self, topic, name, handler):
        self.listeners.append(handler)


def local_port(name, ofport):
    port = Port(id=name, network="n", host="here", mac_address=f"02:00:00:00:00:0{ofport}")
    local = dict.fromkeys(LocalPort.__match_args__) | {
        "port": port,
        "number": ofport,
        "attachment": Attachment(ofport),
        "local_vlan": 1,
    }
    return LocalPort(**local)


def fail():
    raise RuntimeError("no luck")


class Host:
    """Plays the loop, for ports and routers named a and b. It steps only when the manager wakes it."""

    def __init__(self, folder, runner):
        self.troubles, self.thaw, self.server = {}, threading.Event(), FakeServer()
        self.bridge = FakeBridge("br-int", Role.INTEGRATION, folder, self._wake)
        self.routers = {name: FakeRouter() for name in BOTH}
        self._infos = {name: RouterInfo(id=name) for name in BOTH}
        self._folder, self._runner, self._woken = folder, runner, asyncio.Event()
        self._changes = {Key(Kind.PORT, name): local_port(name, at) for at, name in enumerate("ab", 1)}

    def hang(self):
        self.thaw.wait(120)

    def start(self, base=OnPorts, *, fail_closed=True, stored=None, installed=(), deadline=0.05):
        self._kind = type("It", (base,), {"troubles": self.troubles, "fail_closed": fail_closed})
        store = SimpleNamespace(hosts={}, ports={}, extensions={})
        core = Core(
            SwitchSettings("", self._folder, "br-int", "br-tun", "system", {}, (), None),
            self._folder,
            deadline,
            SimpleNamespace(store=store, locality=Locality("here")),
            SimpleNamespace(stored_ids=stored or {}, installed_ids=lambda: set(installed)),
            SimpleNamespace(physnet_bridges=dict, physnet_patch_ofports=dict, problem_of=lambda name: None),
            {"br-int": self.bridge},
            Zones(),
            SimpleNamespace(
                resources=self.routers,
                with_namespace=self._infos.copy,
                awaits_namespaces=False,
                set_extension_input=lambda name, *given: self.routers[name].set_extension_input(*given),
            ),
            self.server,
            self._wake,
        )

        async def first_step():
            self.manager = Manager([Loaded("it", self._kind, None, False)], core)
            await self._step()

        self._runner.run(first_step())
        return self

    def run(self, *arguments, **options):
        self.start(*arguments, **options).until(lambda: self.state == "active")
        return self._kind.instance

    def _wake(self, seconds):
        asyncio.get_running_loop().call_later(seconds, self._woken.set)

    async def _step(self):
        changes, self._changes = self._changes, {}
        self.manager.feed(changes, True)
        await self.manager.settle()
        self.verdicts = self.manager.held_ports()
        self.held = set(self.verdicts) | {name for name, router in self.routers.items() if router.hold}
        [self.status] = self.manager.status()
        self.state = self.status["state"]
        self.bridge.flows.merge()
        self.bridge.flows.dirty.clear()
        await self.manager.after_commit()

    def until(self, condition):
        async def steps():
            async with asyncio.timeout(60):
                while not condition():
                    await self._woken.wait()
                    self._woken.clear()
                    await self._step()

        self._runner.run(steps())

    def mend(self):
        self.troubles.clear()
        self.thaw.set()
        self.until(lambda: not self.held and self.state == "active")

    def packet_from(self, ofport):
        [table] = self.bridge.receivers
        self.bridge.receivers[table](PacketIn(0, table, ofport, b""))

    @property
    def stated_flows(self):
        flows = self.bridge.flows
        return sum(key.kind is Kind.EXTENSION for name in flows.wanted for key in flows.keys_of(name))


@pytest.fixture
def host(tmp_path):
    with asyncio.Runner() as runner:
        yield (made := Host(tmp_path, runner))
        made.troubles.clear()
        made.thaw.set()


def test_what_an_extension_states_reaches_the_bridge_within_the_step(host):
    host.start(deadline=60)
    assert (host.state, host.held, host.stated_flows, host.manager.is_idle) == ("active", set(), 2, True)


@pytest.mark.parametrize(
    ("base", "place", "held"),
    [
        (OnPorts, "start", BOTH),
        (OnPorts, "port b", {"b"}),
        (OnPorts, "view", BOTH),
        (OnRouters, "start", BOTH),
        (OnRouters, "view", BOTH),
    ],
)
@pytest.mark.parametrize("trouble", ["no luck", "hung"])
def test_a_call_that_raises_or_hangs_holds_down_what_it_is_about(host, base, place, held, trouble):
    host.troubles[place] = host.hang if trouble == "hung" else fail
    host.start(base).until(lambda: trouble in (host.status["reason"] or "") and host.held == held)
    assert {verdict.state for verdict in host.verdicts.values()} <= {PortState.ERROR}
    host.mend()


def test_a_call_that_raises_states_nothing_and_holds_nothing_unless_fail_closed(host):
    host.troubles["port b"] = fail
    host.start(fail_closed=False, deadline=60)
    assert (host.state, host.held, host.stated_flows) == ("error", set(), 1)
    host.mend()
    assert host.stated_flows == 2


@pytest.mark.parametrize(
    ("stored", "kept", "while_slow", "once_hung"),
    [(STORED, {OWNER}, set(), set()), (STORED, (), BOTH, BOTH), ({}, (), set(), BOTH)],
    ids=["flows kept", "flows lost", "newly switched on"],
)
def test_ports_in_service_outlast_a_hung_start_only_with_its_flows(host, stored, kept, while_slow, once_hung):
    host.troubles["start"], host.bridge.kept = host.hang, kept
    host.start(stored=stored, installed=BOTH, deadline=0.2)
    assert host.held == (while_slow if host.state == "starting" else once_hung)
    host.until(lambda: host.state == "error" and host.held == once_hung)
    host.mend()


def test_one_that_is_not_ready_and_has_lost_its_flows_holds_its_ports(host):
    host.troubles["start"] = lambda: host._kind.instance.api.set_ready(False)
    host.start(stored=STORED, installed=BOTH, deadline=60)
    assert host.held == BOTH
    host._kind.instance.api.set_ready(True)
    host.mend()


@pytest.mark.parametrize("base", [OnPorts, OnRouters])
@pytest.mark.parametrize("trouble", ["raises", "raises hourly", "hangs"])
def test_a_timer_that_fails_holds_everything_until_it_succeeds(host, base, trouble):
    extension = host.run(base)
    host.troubles["timer"] = host.hang if trouble == "hangs" else fail
    is_hourly = trouble == "raises hourly"
    extension.api.call_later(3600 * is_hourly, lambda: extension.reach("timer"), repeat=is_hourly)
    if is_hourly:
        runner = extension.api._runner
        clock, runner.clock = runner.clock, lambda: clock() + 3600
        runner.submit()
    host.until(lambda: host.held == BOTH)
    assert "timer" in host.status["reason"]
    host.mend()


def test_a_repeating_timer_that_failed_holds_nothing_once_it_is_cancelled(host):
    timer = host.run().api.call_later(0.01, fail, repeat=True)
    host.until(lambda: host.held == BOTH)
    timer.cancel()
    host.mend()


def test_a_failing_when_applied_holds_only_its_router(host):
    extension = host.run(OnRouters)
    host.troubles["applied"] = fail
    extension.api.when_applied("b", lambda: extension.reach("applied"))
    host.until(lambda: host.state == "error")
    assert host.held == {"b"}
    host.mend()


@pytest.mark.parametrize(("ofport", "held"), [(2, {"b"}), (9, set())], ids=["port", "uplink"])
def test_a_packet_that_it_fails_on_holds_only_the_sender_and_only_for_a_while(host, ofport, held):
    host.run(deadline=0.2)
    host.troubles["packet"] = fail
    host.packet_from(ofport)
    host.until(lambda: host.state == "error")
    assert host.held == held
    host.until(lambda: not host.held)
    host.troubles.clear()
    host.packet_from(ofport)
    host.until(lambda: host.state == "active")


def test_a_push_that_it_fails_on_holds_everything_until_it_has_resynced(host):
    host.run(OnRouters).api.neutron.subscribe("Thing", "1.0", lambda event, item: fail())
    host.troubles["resync"] = fail
    host.server.listeners[0]("push", {"event_type": "updated", "resource_list": [{}]})
    host.until(lambda: host.held == BOTH)
    host.troubles.clear()
    host.until(lambda: not host.held)


@pytest.mark.parametrize("trouble", ["NeutronError", "hung"])
def test_a_timer_that_waits_for_neutron_in_vain_holds_nothing(host, trouble):
    def refuse():
        raise Failure("the server is away")

    api = host.run(OnRouters).api
    host.server.answer = host.hang if trouble == "hung" else refuse
    timer = api.call_later(0, lambda: api.neutron.call("topic", "1.0", "method"))
    host.until(lambda: trouble in (host.status["reason"] or ""))
    assert host.held == set()
    timer.cancel()


def test_flows_that_the_switch_refuses_are_taken_back_and_hold_their_port(host):
    host.start(deadline=60)
    host.manager.refused_by_switch(Key(Kind.EXTENSION, "it on br-int, key b"), "the table is full")
    host._woken.set()
    host.until(lambda: host.held)
    assert (host.held, host.stated_flows, "the table is full" in host.status["reason"]) == ({"b"}, 1, True)


def test_failed_messages_leave_one_record_for_each_kind():
    runner = Runner(lambda: None)
    for number in range(100):
        runner.make(Call(("message", "kind", number), "a message", fail, is_retried=False))
    assert (len(runner._failing), runner._retries) == (1, {})
