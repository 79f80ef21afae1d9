"""What Neutron is told of ports. Each report can become an event that Nova acts on."""

import asyncio
import zlib
from types import SimpleNamespace

from dpagent.sources.neutron import records
from dpagent.sources.neutron.lease_reports import LeaseReports
from dpagent.sources.neutron.port_reports import PortReports
from tests.unit.neutron import Server, port, wrap


def binding(host, status="ACTIVE", **profile):
    return wrap(
        {"host": host, "status": status, "vif_type": "ovs", "vnic_type": "normal", "profile": profile}
    )


def migrating(source, target):
    return {"bindings": [binding(source, migrating_to=target), binding(target, "INACTIVE")]}


class Host:
    """The host "here", as the reporters see it."""

    def __init__(self):
        self.ports, self.wired = {}, {}
        self._reports = PortReports("here", self, lambda: dict(self.ports))

    def hear(self, fields):
        self.ports[fields["id"]] = records.port(fields)

    def passes_traffic(self, port_id):
        return self.wired.get(port_id, False)

    def port_states(self):
        states = {name: self.passes_traffic(name) for name in self.ports}
        return {name: state for name, state in states.items() if state is not None}

    def plugged_ids(self):
        return self.wired.keys()

    def dhcp_clients(self):
        return {
            name: SimpleNamespace(mac_address=held.mac_address, fixed_ips=list(dict(held.fixed_ips)))
            for name, held in self.ports.items()
        }

    def reports(self):
        server = Server()
        for _ in range(2):
            asyncio.run(self._reports.send(server, asyncio.Lock()))
        return server.sent


UP = [(["p1"], [])]


def test_only_ports_whose_status_differs_are_reported_and_only_once():
    host = Host()
    for number, status in enumerate(["DOWN", "ACTIVE", "ACTIVE", "DOWN", "ACTIVE"], 1):
        host.hear(port(number, status=status))
    host.wired = {"p1": True, "p2": True, "p5": None}
    assert host.reports() == [(["p1"], ["p3"])]


def test_an_arriving_port_with_no_plug_of_its_own_is_reported_once():
    host = Host()
    host.hear(port(1, **migrating("there", "here")))
    host.wired["p1"], host.plugged_ids = True, set
    assert host.reports() == UP


def test_a_guest_that_migrates_back_is_reported_again_and_its_source_says_nothing():
    host = Host()
    host.hear(port(1))
    host.wired["p1"] = True
    assert host.reports() == UP
    for revision in (10, 20):
        host.hear(port(1, revision=revision, **migrating("here", "there")))
        assert host.reports() == []
        host.hear(port(1, revision=revision + 1, bindings=[binding("here", "INACTIVE"), binding("there")]))
        assert host.reports() == []
        del host.wired["p1"]
        assert host.reports() == []

        host.hear(port(1, revision=revision + 2, status="ACTIVE", **migrating("there", "here")))
        assert host.reports() == []
        host.wired["p1"] = True
        assert host.reports() == UP
        host.hear(port(1, revision=revision + 3))
        assert host.reports() == UP


def test_a_migration_that_is_called_off_and_tried_again_is_reported_again():
    host = Host()
    assert host.reports() == []
    for _ in range(2):
        host.hear(port(1, status="ACTIVE", **migrating("there", "here")))
        host.wired["p1"] = True
        assert host.reports() == UP
        host.hear(port(1, "there", status="ACTIVE"))
        assert host.reports() == []


def test_a_source_that_restarts_during_a_migration_says_nothing():
    for fields in (migrating("here", "there"), {"bindings": [binding("here", "INACTIVE"), binding("there")]}):
        host = Host()
        host.hear(port(1, **fields))
        host.wired["p1"] = True
        assert host.reports() == []


def test_a_lease_is_reported_once_for_each_set_of_addresses_even_over_a_restart(tmp_path):
    host = Host()

    def reported():
        sent = []
        server = SimpleNamespace(plugin=lambda *method, port_ids: sent.extend(port_ids))
        asyncio.run(
            LeaseReports("here", host, lambda: host.ports, tmp_path / "said", print).send(
                server, asyncio.Lock()
            )
        )
        return sent

    host.hear(port(1))
    host.hear(port(2, "there"))
    assert reported() == ["p2"]
    host.wired["p1"] = True
    assert reported() == ["p1"]
    host.hear(port(2, "there", revision=7))
    assert reported() == []
    host.hear(port(2, "there", fixed_ips=[wrap({"ip_address": "198.51.100.99", "subnet_id": "sub"})]))
    assert reported() == ["p2"]


def test_lease_reports_that_the_release_saved_are_not_repeated(tmp_path):
    host, server = Host(), Server()
    host.hear(port(2, "there"))
    digest = zlib.crc32(b"fa:16:3e:00:00:02 198.51.100.2")
    (tmp_path / "said").write_text(f'{{"format": 1, "ports": {{"p2": {digest}}}}}')
    host.hear(port(3, "there"))
    asyncio.run(
        LeaseReports("here", host, lambda: host.ports, tmp_path / "said", print).send(server, asyncio.Lock())
    )
    assert server.calls_of("dhcp_ready_on_ports") == [{"port_ids": ["p3"]}]
