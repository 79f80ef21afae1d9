"""What Neutron is asked and told of a trunk."""

import asyncio

import pytest

from dpagent.sources.neutron import records, trunk_reports
from dpagent.sources.neutron.mirror import Mirror
from dpagent.sources.neutron.rpc import Refused
from dpagent.sources.neutron.trunk_reports import TrunkReports
from tests.unit.neutron import Server, port
from tests.unit.test_neutron_reports import Host, binding, migrating

SUBPORTS = [f"p{number}" for number in range(1, 31)]


class TrunkHost(Host, Server):
    """Both ends: the host with the parent `p0`, and a server that binds subports as Neutron does."""

    def __init__(self):
        Host.__init__(self)
        Server.__init__(self)
        self.mirror, self.unbindable, self.status = Mirror("here"), set(), "DOWN"
        self.ports = self.mirror.ports
        for number in range(len(SUBPORTS) + 1):
            self.hear(port(number, host="" if number else "here"))
        self.wired = dict.fromkeys(self.ports, True)
        self.fetch_trunk()
        self.trunk_reports = TrunkReports(lambda: self.mirror, self, lambda: None)

    def fetch_trunk(self):
        tagged = tuple((name, int(name[1:])) for name in SUBPORTS)
        self.mirror.trunks["p0"] = records.Trunk("p0", "trunk", tagged, self.status)
        self.mirror.index_trunks()

    def bind(self, name):
        bound = binding("here")
        bound["versioned_object.data"]["vif_type"] = "binding_failed" if name in self.unbindable else "ovs"
        self.hear(port(int(name[1:]), revision=2, bindings=[bound], device_owner="trunk:subport"))

    def update_subport_bindings(self, subports):
        self.status = "BUILD"
        for name in (each["port_id"] for each in subports):
            self.bind(name)
            if name in self.unbindable:
                self.status = "ERROR"
                return {"trunk": []}
        return {"trunk": subports}

    def update_trunk_status(self, trunk_id, status):
        self.status = status

    def settle(self):
        for _ in SUBPORTS * 2:
            asyncio.run(self.trunk_reports.send(self, asyncio.Lock()))
        return self.status

    def bound(self):
        return [name for name in SUBPORTS if self.ports[name].active_host == "here"]


@pytest.fixture
def host():
    return TrunkHost()


def test_the_status_follows_what_passes_traffic_and_is_sent_once(host):
    assert (host.settle(), host.bound()) == ("ACTIVE", SUBPORTS)
    for name, status in (("p3", "DEGRADED"), ("p0", "DOWN")):
        host.wired[name] = False
        assert host.settle() == status
    assert len(host.calls_of("update_trunk_status")) == 3


def test_a_subport_that_cannot_be_bound_stops_no_other(host, monkeypatch):
    monkeypatch.setattr(trunk_reports, "SECONDS_WITHOUT_PROGRESS", 0)
    host.unbindable = {"p2", "p20"}
    assert (host.settle(), host.bound()) == ("ERROR", SUBPORTS)


def test_nothing_is_bound_or_told_while_the_guest_migrates_away(host):
    host.hear(port(0, revision=2, **migrating("here", "there")))
    assert (host.settle(), host.calls) == ("DOWN", [])


def test_subports_are_left_to_the_server_while_it_binds_them_for_the_parents_report(host, monkeypatch):
    monkeypatch.setattr(trunk_reports, "SECONDS_WITHOUT_PROGRESS", 3600)

    async def report_the_parent_meanwhile():
        async with (turn := asyncio.Lock()):
            sending = asyncio.create_task(host.trunk_reports.send(host, turn))
            await asyncio.sleep(0)
            host.bind("p1")
        await sending

    asyncio.run(report_the_parent_meanwhile())
    assert (host.settle(), host.calls) == ("DOWN", [])
    monkeypatch.setattr(trunk_reports, "SECONDS_WITHOUT_PROGRESS", 0)
    host.bind("p2")
    assert (host.settle(), host.bound()) == ("ACTIVE", SUBPORTS)


def test_a_status_fetched_just_before_a_binding_does_not_leave_the_trunk_in_build(host):
    host.status, host.wired["p1"] = "ACTIVE", None
    host.fetch_trunk()
    assert host.settle() == "BUILD"
    host.status, host.wired["p1"] = "ACTIVE", True
    host.fetch_trunk()
    host.status = "BUILD"
    assert host.settle() == "ACTIVE"


def test_the_parent_is_reported_before_its_subports(host):
    for name in SUBPORTS:
        host.bind(name)
    assert host.reports()[0][0][0] == "p0"


def test_a_trunk_that_the_server_refuses_stops_no_other(host):
    host.hear(port(99))
    host.wired["p99"] = True
    host.mirror.trunks["p99"] = records.Trunk("p99", "other", (), "DOWN")
    host.faults["update_subport_bindings"] = Refused("no")
    with pytest.raises(Refused, match="trunk trunk: no"):
        host.settle()
    assert host.calls_of("update_trunk_status") == [{"trunk_id": "other", "status": "ACTIVE"}]


def test_a_migrations_target_tells_the_status_though_it_last_saw_the_same(host):
    host.status = "ACTIVE"
    host.fetch_trunk()
    host.hear(port(0, revision=2, **migrating("there", "here")))
    host.settle()
    host.status = "DOWN"
    host.hear(port(0, revision=3))
    for name in SUBPORTS:
        host.bind(name)
    assert host.settle() == "ACTIVE"


@pytest.mark.parametrize("is_pushed", [False, True])
def test_a_trunk_is_fetched_again_when_its_parent_changes(host, is_pushed):
    host.mirror.take_port(records.port(port(0)), is_pushed=is_pushed)
    assert not host.mirror.stale
    host.mirror.take_port(records.port(port(0, revision=2)), is_pushed=is_pushed)
    assert host.mirror.stale == {"p0"}
