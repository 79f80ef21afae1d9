"""The scheduler in the real server, with simulated agents."""

import contextlib
import itertools
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from dpagent.lab.cloud import API_PORT, PROJECT
from dpagent.lab.plugin_cloud import SECOND_API_PORT
from dpagent.lab.waiting import wait_for
from tests.functional.server.base import PluginScenario
from tests.lab import simulated


class TestScheduler(PluginScenario):
    @pytest.mark.parametrize("order", list(itertools.permutations(["subnets", "l2", "dhcp"])), ids="-".join)
    def test_second_rack_is_served_whatever_comes_first(self, order):
        self.simulate(a=["rack1"])
        network, segments = self.add_segments("rack1", "rack2")
        steps = {
            "subnets": lambda: self.add_subnets(network, segments),
            "l2": lambda: simulated.report(self.cloud, [simulated.l2_agent("b", "rack2")]),
            "dhcp": lambda: simulated.report(self.cloud, [simulated.dhcp_agent("b")]),
        }
        for step in order:
            steps[step]()
        assert [self.hosts_of(each) for each in segments] == [["a"], ["b"]]
        assert self.hosts_of_network(network) == ["a", "b"]

    def test_segment_follows_the_hosts_reach_even_without_a_restart(self):
        self.simulate(a=["rack1"], b=[])
        network, segments = self.add_routed_network("rack1", "rack2")
        moves = [
            simulated.l2_agent("a", start_flag=False),
            simulated.l2_agent("b", "rack1", start_flag=False),
        ]
        simulated.report(self.cloud, moves)
        assert self.hosts_of(segments[0]) == self.hosts_of_network(network) == ["b"]
        assert self.cloud.sql("select host, segment_id from segmenthostmappings").split() == [
            "b",
            segments[0],
        ]

    def test_rounds_replace_dead_and_disabled_agents_but_undo_no_removal(self):
        self.simulate(dead=["rack1"], disabled=["rack2"], alone=["rack3"], removed=["p1"])
        _, segments = self.add_routed_network("rack1", "rack2", "rack3", "p1")
        plain, [plain_segment] = self.add_segments("rack1", vlan=301)
        self.add_subnets(plain, [None])
        self.simulate(spare=["rack1", "rack2"])
        for host in ("dead", "alone"):
            simulated.silence(self.cloud, self.agent_id(host))
        self.neutron.update_agent(self.agent_id("disabled"), admin_state_up=False)
        assert self.remove_from("removed", segments[3]) == 204
        self.simulate(removed=["p1", "edge1"])
        self.await_rounds(2)
        assert [self.hosts_of(each) for each in segments] == [["spare"], ["spare"], ["alone"], []]
        assert self.hosts_of(plain_segment) == self.hosts_of_network(plain) == ["spare"]

    def test_bindings_from_before_the_plugin_are_adopted(self):
        self.simulate(a=["rack1"], old=["rack1", "rack2"], astray=["p1"])
        network, segments = self.add_routed_network("rack1", "rack2")
        rows = ", ".join(
            f"('{network.id}', '{self.agent_id(host)}', {index})"
            for index, host in enumerate(["old", "astray"], 1)
        )
        self.cloud.sql(
            "begin; delete from dpagent_segment_bindings; delete from networkdhcpagentbindings; "
            "insert into networkdhcpagentbindings (network_id, dhcp_agent_id, binding_index) "
            f"values {rows}; commit"
        )
        assert [self.hosts_of(each) for each in segments] == [["old"], ["old"]]
        simulated.resync(self.cloud, "a")
        assert self.hosts_of_network(network) == ["old"]
        assert sorted(self.cloud.sql("select segment_id from dpagent_segment_bindings").split()) == sorted(
            segments
        )

    def test_choice_made_before_the_subnets_stands_and_goes_with_its_segment(self):
        self.simulate(a=["rack1"], b=["rack1", "rack2"])
        network, (first, second) = self.add_segments("rack1", "rack2")
        assert self.add_to("b", second) == 201
        self.add_subnets(network, [first])
        assert [self.hosts_of(first), self.hosts_of(second)] == [["a"], ["b"]]
        self.neutron.delete_segment(second)
        assert self.hosts_of(first) == self.hosts_of_network(network) == ["a"]

    def test_network_route_binds_the_rest_and_notifications_are_sent(self):
        self.simulate(a=["rack1", "rack2"])
        network, segments = self.add_routed_network("rack1", "rack2", "rack3")
        assert self.remove_from("a", segments[0]) == 204
        self.neutron.add_dhcp_agent_to_network(self.agent_id("a"), network)
        assert [self.hosts_of(each) for each in segments] == [["a"], ["a"], []]
        assert [self.remove_from("a", segments[1]), self.add_to("a", segments[1])] == [204, 201]
        sent = [line for line in self.cloud.log("api").splitlines() if "oslo.messaging.notification" in line]
        for event in ("dhcp_agent.segment.remove", "dhcp_agent.segment.add"):
            assert sum(f'"{event}"' in line and segments[1] in line for line in sent) == 1

    @contextlib.contextmanager
    def turn_held_until_waiting(self, count):
        """So many writers then have all decided on the same, old bindings, and must think again."""

        def sessions(statement):
            found = f"select id from information_schema.processlist where info like '{statement}%'"
            return self.cloud.sql(found).split()

        hold = "begin; select * from dpagent_scheduler_turns for update; do sleep(150)"
        self.cloud.spawn(
            "mariadb", "--no-defaults", f"--socket={self.cloud.folder}/db.sock", "neutron", "-e", hold
        )
        [holder] = wait_for("the turn to be held", lambda: sessions("do sleep"))
        try:
            yield
            wait_for(
                "the writers to wait", lambda: len(sessions("update dpagent_scheduler_turns")) >= count, 45
            )
        finally:
            self.cloud.sql(f"kill {holder}")

    @pytest.mark.usefixtures("keystone")
    def test_two_api_processes_at_once_bind_each_segment_once_and_evenly(self, request):
        racks = ("rack1", "rack2", "rack3")
        self.simulate(a=racks, b=racks, c=racks)
        count = 40 if request.config.getoption("--long") else 4
        networks = [self.add_segments(*racks, vlan=300 + number) for number in range(count)]
        ports = itertools.cycle([API_PORT, SECOND_API_PORT])

        def post_together(requests):
            token = {"X-Auth-Token": self.cloud.admin_token}
            with ThreadPoolExecutor(8) as pool, self.turn_held_until_waiting(6):
                sent = [
                    pool.submit(self.cloud.request, next(ports), "POST", *each, token) for each in requests
                ]
            return sorted(each.result().status for each in sent)

        fields = {"project_id": PROJECT, "ip_version": 6, "gateway_ip": None}
        subnets = [
            {"network_id": network.id, "segment_id": segments[rack], "cidr": f"2001:db8:{rack}::/64"} | fields
            for rack in range(3)
            for network, segments in networks
        ]
        assert set(post_together(("/v2.0/subnets", {"subnet": subnet}) for subnet in subnets)) == {201}
        served = Counter(tuple(self.hosts_of(subnet["segment_id"])) for subnet in subnets)
        assert served == {("a",): count, ("b",): count, ("c",): count}

        segment = subnets[0]["segment_id"]
        other = min({"a", "b"} - set(self.hosts_of(segment)))
        addition = (f"/v2.0/agents/{self.agent_id(other)}/dhcp-segments", {"segment_id": segment})
        assert post_together([addition] * 8) == [201] + [409] * 7
