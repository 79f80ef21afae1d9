"""The dataplane's scenarios, on the kernel's datapath and with the first host under systemd."""

from tests.functional import test_dhcp as dhcp
from tests.functional import test_distributed as distributed
from tests.functional import test_explaining as explaining
from tests.functional import test_forwarding as forwarding
from tests.functional import test_port_security as port_security
from tests.functional import test_restart as restart
from tests.functional import test_routers as routers
from tests.functional import test_security_groups as groups
from tests.functional import test_sizes as sizes
from tests.functional.base import borrowing
from tests.functional.extensions import test_qos_and_mirror as qos_and_mirror
from tests.vm.machine import OnTheMachine


class TestSegments(OnTheMachine, forwarding.TestEverySegmentType):
    pass


class TestClosedPorts(OnTheMachine, forwarding.TestClosedPorts):
    pass


class TestLearning(
    OnTheMachine, borrowing(forwarding.TestLearning, "test_unicast_follows_a_mac_that_moves_between_hosts")
):
    pass


class TestAntiSpoofing(
    OnTheMachine,
    borrowing(port_security.TestAntiSpoofing, "test_guest_speaks_only_as_itself_whatever_its_groups"),
):
    pass


class TestState(
    OnTheMachine,
    borrowing(
        groups.TestState,
        "test_replies_pass_a_stateful_group_but_not_a_stateless_one",
        "test_revoking_a_rule_stops_both_directions_and_restoring_it_lets_them_resume",
        "test_only_errors_about_a_live_connection_pass",
        "test_one_guest_cannot_fill_the_connection_table",
        "test_guest_opens_its_own_connection_where_an_inbound_one_was_revoked",
    ),
):
    pass


class TestFloods(OnTheMachine, sizes.TestFloods):
    def test_a_broadcast_reaches_every_peer_up_to_the_limit(self):
        """The lab's wire is a veth, whose queue drops part of a burst of many more copies."""
        super().test_a_broadcast_reaches_every_peer_up_to_the_limit(1000, 1000)


class TestDhcp(
    OnTheMachine, borrowing(dhcp.TestReplies, "test_checksums_are_filled_in_and_strangers_get_no_answer")
):
    pass


class TestRepair(
    OnTheMachine, borrowing(restart.TestRepair, "test_flows_that_someone_deletes_or_edits_are_put_back")
):
    pass


class TestRouters(
    OnTheMachine,
    borrowing(
        routers.TestRouters,
        "test_every_path_shows_the_right_source",
        "test_a_guest_takes_its_address_by_slaac_and_is_routed",
    ),
):
    pass


class TestDistributed(OnTheMachine, distributed.TestDistributed):
    pass


class TestQos(
    OnTheMachine, borrowing(qos_and_mirror.TestQos, "test_iperf3_stays_near_the_limit_in_each_direction")
):
    pass


class TestMirror(
    OnTheMachine, borrowing(qos_and_mirror.TestMirror, "test_the_targets_own_rules_filter_the_copies")
):
    pass


class TestTrace(
    OnTheMachine, borrowing(explaining.TestTrace, "test_it_follows_routers_tunnels_physnets_and_extensions")
):
    pass
