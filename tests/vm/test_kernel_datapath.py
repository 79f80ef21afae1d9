"""The dataplane's scenarios, on the kernel's datapath and with the first host under systemd."""

import re
import socket
from collections import Counter

import pytest

from tests.functional import test_dhcp as dhcp
from tests.functional import test_distributed as distributed
from tests.functional import test_explaining as explaining
from tests.functional import test_forwarding as forwarding
from tests.functional import test_multicast as multicast
from tests.functional import test_offload as offload
from tests.functional import test_port_security as port_security
from tests.functional import test_restart as restart
from tests.functional import test_routers as routers
from tests.functional import test_security_groups as groups
from tests.functional import test_sizes as sizes
from tests.functional import test_trunks as trunks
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


class TestDistributed(
    OnTheMachine,
    borrowing(
        distributed.TestDistributed,
        "test_east_to_west_needs_no_snat_host_and_north_to_south_takes_the_shortest_way",
        "test_a_machine_that_the_model_does_not_know_is_routed_once_and_sees_no_shared_mac",
    ),
):
    pass


class TestQos(
    OnTheMachine, borrowing(qos_and_mirror.TestQos, "test_iperf3_stays_near_the_limit_in_each_direction")
):
    pass


class TestGuarantee(OnTheMachine, borrowing(qos_and_mirror.TestQos)):
    def test_the_guest_with_a_guarantee_wins_a_slow_uplink(self):
        a, b, world, _ = self.guarantee()
        assert a.reaches(world)
        assert b.reaches(world)
        floods = [
            each.spawn("ping", "-q", "-i", 0.002, "-l", 50, "-s", 1400, "-w", 30, world.address)
            for each in (a, b)
        ]
        with world.open_socket(socket.AF_INET, socket.SOCK_RAW, socket.IPPROTO_ICMP) as listener:
            listener.settimeout(20)
            senders = Counter(listener.recvfrom(100)[1][0] for _ in range(3000))
        for flood in floods:
            flood.kill()
        print(senders)
        assert senders[a.address] > 0.7 * senders.total()
        assert senders[b.address]


class TestTrunks(OnTheMachine, trunks.TestTrunks):
    pass


class TestTransparency(OnTheMachine, trunks.TestTransparency):
    pass


class TestSnooping(
    OnTheMachine, borrowing(multicast.TestSnooping, "test_a_stream_reaches_only_those_who_joined")
):
    pass


class TestOffload(OnTheMachine, borrowing(offload.TestOffload)):
    """The switch hands the flows to the kernel's TC, as it would for a NIC."""

    tc_policy = "skip_hw"

    @pytest.fixture(autouse=True)
    def _no_offload_afterwards(self, _lab):
        yield
        switch = self.lab.hosts["h1"].switch
        switch.vsctl("remove", "Open_vSwitch", ".", "other_config", "hw-offload", "tc-policy")
        switch.restart("ovs-vswitchd")

    def obstacles_on(self, host):
        found = super().obstacles_on(host)
        # Debian builds its kernel without NET_TC_SKB_EXT, so TC gets no flow that passes conntrack.
        left = (flow for flow in self.flows_on(host, "type=ovs") if not re.search(r"ct\(zone|\+trk", flow))
        refused = [flow for flow in left if not offload.obstacles(flow)]
        taken = [flow for flow in self.flows_on(host, "type=tc") if offload.obstacles(flow)]
        return found | {f"unexpected: {flow}" for flow in refused + taken}

    def test_tc_takes_the_flows_that_need_no_conntrack(self):
        self.build()
        self.check_each_case()


class TestMirror(
    OnTheMachine, borrowing(qos_and_mirror.TestMirror, "test_the_targets_own_rules_filter_the_copies")
):
    pass


class TestTrace(
    OnTheMachine, borrowing(explaining.TestTrace, "test_it_follows_routers_tunnels_physnets_and_extensions")
):
    pass
