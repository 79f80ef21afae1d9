"""The main scenarios under `dpagent run --eventlet`."""

from tests.functional import test_dhcp as dhcp
from tests.functional import test_explaining as explaining
from tests.functional import test_forwarding as forwarding
from tests.functional import test_restart as restart
from tests.functional import test_routers as routers
from tests.functional import test_security_groups as groups
from tests.functional.base import borrowing
from tests.functional.extensions import test_isolation as isolation


class OnEventlet:
    run_arguments = ("--eventlet",)


class TestForwarding(
    OnEventlet,
    borrowing(
        forwarding.TestEverySegmentType,
        "test_guests_lease_and_ping_across_hosts_and_overlapping_networks_stay_apart",
    ),
):
    pass


class TestRestarts(
    OnEventlet, borrowing(restart.TestRepair, "test_bridges_and_ports_that_someone_deletes_are_made_again")
):
    pass


class TestDhcp(OnEventlet, borrowing(dhcp.TestServers, "test_server_or_device_that_goes_is_replaced")):
    pass


class TestGroups(
    OnEventlet,
    borrowing(
        groups.TestState, "test_session_outlives_unrelated_changes_restarts_and_the_rule_that_let_it_in"
    ),
):
    pass


class TestRouters(
    OnEventlet, borrowing(routers.TestRouters, "test_a_restart_loses_no_packet_or_session_and_writes_nothing")
):
    pass


class TestCommands(
    OnEventlet, borrowing(explaining.TestPlanAndVerify, "test_flows_status_and_topology_name_things")
):
    pass


class TestExtensions(
    OnEventlet, borrowing(isolation.TestIsolation, "test_one_that_raises_or_hangs_harms_nobody")
):
    def test_an_extension_gets_green_threads_and_only_here(self):
        self.install(
            "green",
            """
            import eventlet

            class It(L2Extension):
                def consume_api(self, api):
                    is_patched = eventlet.patcher.is_monkey_patched("socket")
                    eventlet.spawn(api.set_status, "key", str(is_patched)).wait()
            """,
        )
        self.switch_on(host := self.create_host(), "green")
        assert self.apply()["extensions"][0]["details"] == ["True"]
        assert host.agent.stop() == 0
        assert "only with 'dpagent run --eventlet'" in host.agent.command("run").stderr
