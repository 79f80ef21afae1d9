"""The whole Neutron source, against a server that fails on demand."""

import asyncio
from ipaddress import ip_address
from types import SimpleNamespace

import pytest

from dpagent.model.locality import Locality, Uplink
from dpagent.model.resources import NetworkType
from dpagent.sources.neutron import peers
from dpagent.sources.neutron import source as module
from dpagent.sources.neutron.rpc import L3_TOPIC, Refused, TimedOut
from dpagent.sources.neutron.settings import NeutronSettings
from tests.unit.neutron import Server, port, router, wrap
from tests.unit.running_source import RunningSource, full_disk

SETTINGS = NeutronSettings("", 0.2, "zone", {}, "br-int", "system", 600, (), True, True, False, 1, 1)
NO = Refused("neutron-server answered: no")


class Site:
    """The host "here", on which every port and floating IP works, and its server."""

    def __init__(self, state_path):
        self.server = Server(port(1), rules=[{"id": "open"}])
        self.server.routers = {name: router(name) for name in ("r1", "r2")}
        self.state_path, self.plugged = state_path, set()

    def connect(self, settings, host, lock_path, on_outage):
        self.lose_broker = on_outage
        return self.server

    def start(self):
        def make(apply, on_idle):
            def apply_and_step(delta):
                apply(delta)
                asyncio.get_running_loop().call_soon(source.host_changed)

            source = module.NeutronSource(SETTINGS, "here", self.state_path, self, apply_and_step, on_idle)
            return source

        self.running = RunningSource(make)
        self.store = self.running.store
        self.running.ask(lambda source: source.host_changed())
        return self.running

    def locality(self):
        return Locality("here", ip_address("192.0.2.1"), tunnels={NetworkType.VXLAN: Uplink(1)})

    def plugged_ids(self):
        return self.plugged

    def passes_traffic(self, port_id):
        return True

    def port_states(self):
        return dict.fromkeys(self.store.ports, True)

    def dhcp_clients(self):
        return dict(self.store.ports)

    def ha_states(self):
        return {}

    def floating_ip_states(self):
        return [(name, {f"{name}-ip": True}) for name in self.store.routers]

    def add_port(self, number, **fields):
        self.server.objects["Port"].append(port(number, **fields))
        self.server.push(port(number, **fields))
        self.running.until(lambda _: f"p{number}" in self.store.ports)

    def await_report(self, name):
        self.running.until(lambda _: any(name in up for up, _ in self.server.sent))

    def revoke_the_rule(self):
        self.server.objects["SecurityGroup"][0]["rules"] = []
        self.server.push({"id": "open"}, "deleted", "SecurityGroupRule")

    def await_revocation(self):
        self.running.until(lambda _: not self.store.security_groups["web"].rules)


@pytest.fixture
def site(tmp_path, monkeypatch):
    site = Site(tmp_path)
    monkeypatch.setattr(module, "Rpc", site.connect)
    # A slow machine must not add a warning.
    monkeypatch.setattr(module, "_SECONDS_OF_LAG_TO_WARN", 3600)
    yield site
    site.running.stop()


@pytest.mark.parametrize(
    ("method", "fault", "harm"),
    [
        ("get_router_ids", NO, "routers may be out of date"),
        ("sync_routers", NO, "routers may be out of date"),
        ("sync_routers", TimedOut("too slow"), "routers may be out of date"),
        ("update_floatingip_statuses", NO, "floating IPs' states are not reported"),
        ("dhcp_ready_on_ports", NO, "leases are not reported"),
        ("get_active_networks_info", NO, "DHCP networks can't be fetched"),
        ("tunnel_sync", NO, "not told of our tunnels"),
    ],
)
def test_a_failing_call_is_named_and_retried_while_ports_go_on(site, method, fault, harm):
    site.server.faults[method] = fault
    running = site.start()
    assert str(fault) in running.until_warned(harm)
    site.add_port(2)
    site.await_report("p2")
    assert running.ask(lambda source: (source.is_connected, len(source.warnings))) == (True, 1)

    site.server.faults.clear()
    running.until_content()
    running.until(lambda source: source.has_routers and sorted(site.store.routers) == ["r1", "r2"])
    assert len(site.server.calls_of("get_ports")) == 1


def test_one_refused_router_keeps_its_last_form_and_the_others_change(site):
    running = site.start()
    running.until_content()
    site.server.faults["r1"] = NO
    for each in site.server.routers.values():
        each["enable_snat"] = False
    site.server.send(L3_TOPIC, "routers_updated", {"routers": ["r1", "r2"]})
    running.until_warned("router r1")
    running.until(lambda source: source.age_seconds and not site.store.routers["r2"].enable_snat)
    assert site.store.routers["r1"].enable_snat

    site.server.faults.clear()
    running.until(lambda source: source.age_seconds == 0 and not site.store.routers["r1"].enable_snat)


def test_a_malformed_router_or_message_fails_alone(site):
    site.server.routers["r1"]["routes"] = [{"destination": 7}]
    running = site.start()
    running.until_warned("router r1 is skipped")
    running.until(lambda source: source.has_routers and list(site.store.routers) == ["r2"])
    site.server.routers["r1"] = router("r1")
    site.server.send(L3_TOPIC, "routers_updated", {"routers": None})
    site.server.push({})
    site.add_port(2)
    running.until(lambda _: "r1" in site.store.routers)
    running.until_content()


def test_a_port_that_the_server_fails_on_does_not_hold_up_the_others(site):
    site.server.objects["Port"] = [port(number) for number in range(1, 13)]
    site.server.faults["p1"] = NO
    running = site.start()
    running.until_warned("ports' states are not reported")
    running.until(lambda _: sum(len(up) for up, _ in site.server.sent) == 11)
    site.server.faults.clear()
    site.await_report("p1")


def test_a_refused_kind_is_fetched_later_and_the_other_kinds_at_once(site):
    running = site.start()
    running.until_content()
    site.server.faults["SecurityGroup"] = NO
    site.server.objects["SecurityGroup"][0]["rules"] = []
    site.server.push({"id": "web"}, kind="SecurityGroup")
    running.until_warned("security groups can't be fetched")
    site.add_port(2)
    site.add_port(3, security_group_ids=["new"])
    assert (site.store.ports["p2"].problem, "not be fetched" in site.store.ports["p3"].problem) == (
        None,
        True,
    )
    assert running.ask(lambda source: source.is_connected)

    site.server.faults.clear()
    site.await_revocation()


def test_a_pushed_port_that_is_malformed_is_closed_until_it_is_sound(site):
    running = site.start()
    running.until_content()
    site.add_port(2)
    odd = site.server.objects["Port"][0] = port(1, revision=2, security=wrap({"port_security_enabled": "x"}))
    site.server.push(odd)
    running.until_warned("port p1 is skipped")
    assert list(site.store.ports) == ["p2"]
    site.server.push(port(1, revision=3))
    running.until(lambda source: "p1" in site.store.ports and not source.warnings)


@pytest.mark.parametrize("is_broker", [True, False])
def test_an_outage_keeps_the_model_and_ends_with_what_was_missed(site, is_broker):
    running = site.start()
    running.until_content()
    site.server.faults["report_state"] = TimedOut("neutron-server does not answer")
    if is_broker:
        site.lose_broker("connection reset")
    running.until_warned("offline: ")
    assert running.ask(lambda source: (source.is_connected, source.is_idle)) == (False, True)
    site.server.objects["SecurityGroup"][0]["rules"] = []
    assert site.store.security_groups["web"].rules

    site.server.faults.clear()
    site.await_revocation()
    running.until_content()


def restart_offline(site):
    site.running.stop()
    site.server.faults["report_state"] = TimedOut("neutron-server does not answer")
    site.start().until_warned("offline: ")


def test_a_save_that_fails_is_retried(site, monkeypatch):
    running = site.start()
    running.until_content()
    with full_disk(monkeypatch):
        site.revoke_the_rule()
        site.add_port(2)
        running.until_warned("the model is in force, but can't be saved")
        running.until_warned("leases-reported.json can't be saved")
    running.until_content()
    restart_offline(site)
    assert (sorted(site.store.ports), site.store.security_groups["web"].rules) == (["p1", "p2"], frozenset())
    assert '"p2"' in (site.state_path / "leases-reported.json").read_text()


def test_a_copy_that_is_known_to_be_outdated_never_comes_back(site, monkeypatch):
    site.start().until_content()
    with full_disk(monkeypatch):
        site.revoke_the_rule()
        site.await_revocation()
        restart_offline(site)
    site.running.until_warned("a newer model could not be saved")
    assert not site.running.ask(lambda source: source.has_model)


def test_in_a_large_cloud_a_host_is_alive_while_it_waits_for_its_turn_and_a_plug_ends_the_wait(
    site, monkeypatch
):
    monkeypatch.setattr(peers, "random", SimpleNamespace(uniform=lambda least, most: 3600))
    site.server.hosts |= {f"host{number}": None for number in range(100)}
    running = site.start()
    running.until_content()
    site.server.objects["SecurityGroup"][0]["rules"] = []
    site.lose_broker("connection reset")
    running.until_warned("turn to resync")
    site.server.calls.clear()
    running.until(lambda _: site.server.calls_of("report_state"))
    assert (site.server.calls_of("get_ports"), running.ask(lambda source: source.is_connected)) == ([], False)

    site.plugged = {"p1"}
    running.ask(lambda source: source.host_changed())
    site.await_revocation()
    running.until_content()
    assert not site.server.calls_of("tunnel_sync")


def test_hosts_that_come_move_and_go_are_followed(site):
    running = site.start()
    running.until_content()
    for method, address, hosts in (
        ("update", "192.0.2.3", {"there": "192.0.2.2", "new": "192.0.2.3"}),
        ("delete", "192.0.2.3", {"there": "192.0.2.2", "new": "192.0.2.4"}),
        ("delete", "192.0.2.2", {"new": "192.0.2.4"}),
    ):
        site.server.hosts = {"here": "192.0.2.1"} | hosts
        site.server.send(f"q-agent-notifier-tunnel-{method}", f"tunnel_{method}", {"tunnel_ip": address})
        running.until(
            lambda _: (
                {name: str(each.tunnel_ip) for name, each in site.store.hosts.items()} == site.server.hosts
            )
        )


def test_while_pushes_are_late_the_lag_is_shown_and_own_ports_are_asked_for(site):
    running = site.start()
    running.until_content()
    site.server.lag_seconds, site.server.objects["Port"] = 7200, [port(1, revision=2, admin_state_up=False)]
    running.source.lag_changed()
    running.until(lambda _: not site.store.ports["p1"].admin_state_up)
    assert "behind" in running.until_warned("own ports go first")
    assert running.ask(lambda source: (source.lag_seconds >= 7200, source.is_idle)) == (True, False)

    site.server.lag_seconds, site.server.objects["SecurityGroup"][0]["rules"] = 0, []
    running.source.missed_news()
    site.await_revocation()
    running.until_content()
