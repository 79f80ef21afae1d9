"""Failover, an edge site's leases and the operator's commands, under systemd and on the kernel's datapath."""

import shutil

from tests.functional import test_ha as ha
from tests.functional import test_health as health
from tests.functional import test_leased_gateway as leased_gateway
from tests.functional import test_monitor as monitor
from tests.functional import test_on_call as on_call
from tests.functional import test_plugging as plugging
from tests.functional import test_pools as pools
from tests.functional.base import address, borrowing
from tests.functional.extensions import test_log as log
from tests.vm.machine import OnTheMachine


class TestMonitor(OnTheMachine, monitor.TestMonitor):
    pass


class TestLog(
    OnTheMachine,
    borrowing(log.TestLog, "test_it_logs_what_the_section_asks_for_and_a_flood_silences_nobody"),
):
    def logging_host(self, path):
        shutil.chown(path.parent, "dpagent")
        return super().logging_host(path)


class TestHealth(OnTheMachine, health.TestFaults):
    pass


class TestLooking(OnTheMachine, on_call.TestLooking):
    pass


class TestPlug(OnTheMachine, plugging.Plugging):
    def test_a_namespace_talks_at_once_and_unplugging_leaves_nothing(self):
        self.build("web")
        self.client.create_port("db", "n", "h1", address(12))
        [db] = self.boot("db")
        untouched = self.everything()
        self.host.ip("netns add web")
        self.do("plug", "web", "--netns", "web")
        self.inside("web", "ping", "-c", 1, "-W", 10, db.address)
        self.do("unplug", "web")
        assert self.everything() == untouched
        self.host.ip("netns delete web")


class TestPools(
    OnTheMachine, borrowing(pools.TestPools, "test_devices_lease_reach_and_give_way_to_the_model")
):
    pass


class TestLeasedGateway(
    OnTheMachine,
    borrowing(leased_gateway.TestLeasedGateway, "test_nat_follows_the_lease_and_a_harmful_one_is_refused"),
):
    pass


class TestHa(
    OnTheMachine,
    borrowing(ha.TestHa, "test_failover_hands_over_to_a_standby_with_its_rules_and_refuses_without_one"),
):
    pass
