from tempest.lib import decorators, exceptions

from dpagent_tempest.tests.base import CONF, UNKNOWN, ApiTest


class DhcpTest(ApiTest):
    """A routed network with a near segment, which `self.agent` serves, and a far one that nobody reaches."""

    extension = "dhcp-segment-scheduler"

    def setUp(self):
        super().setUp()
        self.network, self.near = self.create_network(CONF.dpagent.physnet)
        far = {"network_type": "vlan", "physical_network": CONF.dpagent.unreached_physnet}
        self.far = self.admin.post("/segments", {"segment": far | {"network_id": self.network}})["segment"][
            "id"
        ]
        self.create_subnet(self.network, "192.0.2.0/24", segment_id=self.near)
        self.create_subnet(self.network, "198.51.100.0/24", segment_id=self.far)
        self.agent = self.agents_of(self.near)[0]
        self.segments = f"/agents/{self.agent}/dhcp-segments"
        self.networks = f"/agents/{self.agent}/dhcp-networks"

    def create_network(self, physnet):
        provider = {"provider:network_type": "vlan", "provider:physical_network": physnet}
        network = self.create("network", **provider)["id"]
        return network, self.ids(f"/segments?network_id={network}")[0]

    def create_subnet(self, network, cidr, **fields):
        self.admin.post(
            "/subnets", {"subnet": {"network_id": network, "cidr": cidr, "ip_version": 4} | fields}
        )

    def agents_of(self, segment):
        return self.ids(f"/segments/{segment}/dhcp-agents")


class SegmentRoutesTest(DhcpTest):
    @decorators.idempotent_id("2f06aee9-0b67-4990-868e-2f538b25dc27")
    def test_lists_show_only_the_segment_in_reach(self):
        [listed] = (
            each for each in self.admin.get(self.segments)["segments"] if each["network_id"] == self.network
        )
        self.assertEqual(self.admin.get(f"/segments/{self.near}")["segment"].keys(), listed.keys())
        self.assertEqual(self.near, listed["id"])
        hosts = {agent["host"] for agent in self.agents_on(CONF.dpagent.physnet)}
        for agent in self.admin.get(f"/segments/{self.near}/dhcp-agents")["agents"]:
            self.assertEqual("DHCP agent", agent["agent_type"])
            self.assertIn(agent["host"], hosts)
        self.assertEqual([], self.agents_of(self.far))

    @decorators.idempotent_id("81ddc0f9-ef91-404b-89b0-f7ccb7020b26")
    def test_removal_lasts_until_the_segment_is_added_again(self):
        self.admin.delete(f"{self.segments}/{self.near}")
        # Both of these make Neutron schedule the network.
        self.create_subnet(self.network, "203.0.113.0/24", segment_id=self.near)
        self.create("port", network_id=self.network)
        self.assertNotIn(self.agent, self.agents_of(self.near))
        self.assertNotIn(self.near, self.ids(self.segments))
        self.assertNotIn(self.network, self.ids(self.networks))
        self.admin.post(self.segments, {"segment_id": self.near})
        self.assertIn(self.agent, self.agents_of(self.near))
        self.assertIn(self.network, self.ids(self.networks))

    @decorators.attr(type="negative")
    @decorators.idempotent_id("9c7de730-45d8-4884-bfac-593dccc06506")
    def test_conflicts(self):
        for segment, reason in ((self.near, "already"), (self.far, "does not reach")):
            error = self.assertRaises(
                exceptions.Conflict, self.admin.post, self.segments, {"segment_id": segment}
            )
            self.assertIn(reason, str(error))
        self.assertRaises(exceptions.Conflict, self.admin.delete, f"{self.segments}/{self.far}")

    @decorators.attr(type="negative")
    @decorators.idempotent_id("5c081ca4-c44f-4ed4-b286-9b0d877ec550")
    def test_unknown_ids(self):
        l2_agent = self.agents_on(CONF.dpagent.physnet)[0]["id"]
        for unknown in (UNKNOWN, "not-an-id"):
            for call, *arguments in (
                (self.admin.get, f"/agents/{unknown}/dhcp-segments"),
                (self.admin.get, f"/segments/{unknown}/dhcp-agents"),
                (self.admin.post, f"/agents/{unknown}/dhcp-segments", {"segment_id": self.near}),
                (self.admin.post, f"/agents/{l2_agent}/dhcp-segments", {"segment_id": self.near}),
                (self.admin.post, self.segments, {"segment_id": unknown}),
                (self.admin.delete, f"/agents/{unknown}/dhcp-segments/{self.near}"),
                (self.admin.delete, f"{self.segments}/{unknown}"),
            ):
                self.assertRaises(exceptions.NotFound, call, *arguments)

    @decorators.attr(type="negative")
    @decorators.idempotent_id("a707eb4d-7471-40c6-b4f6-c425538bc783")
    def test_malformed_bodies(self):
        for body in (None, {}, [], {"segment_id": 1}, {"segment_id": None}, {"segment_id": self.far, "x": 1}):
            self.assertRaises(exceptions.BadRequest, self.admin.post, self.segments, body)

    @decorators.attr(type="negative")
    @decorators.idempotent_id("a12485c3-ad52-4eee-9ab1-105aa30946d9")
    def test_member_is_forbidden(self):
        for call, *arguments in (
            (self.member.get, self.segments),
            (self.member.get, f"/segments/{self.near}/dhcp-agents"),
            (self.member.post, self.segments, {"segment_id": self.near}),
            (self.member.delete, f"{self.segments}/{self.near}"),
            (self.member.get, self.networks),
            (self.member.get, f"/networks/{self.network}/dhcp-agents"),
            (self.member.post, self.networks, {"network_id": self.network}),
            (self.member.delete, f"{self.networks}/{self.network}"),
        ):
            self.assertRaises(exceptions.Forbidden, call, *arguments)
        self.assertIn(self.agent, self.agents_of(self.near))


class NetworkRoutesTest(DhcpTest):
    def check_removing_and_adding(self, network, segment):
        agent = self.agents_of(segment)[0]
        networks, agents = f"/agents/{agent}/dhcp-networks", f"/networks/{network}/dhcp-agents"
        self.assertCountEqual(self.agents_of(segment), self.ids(agents))
        self.assertRaises(exceptions.Conflict, self.admin.post, networks, {"network_id": network})
        self.admin.delete(f"{networks}/{network}")
        self.assertNotIn(agent, self.ids(agents) + self.agents_of(segment))
        self.assertRaises(exceptions.Conflict, self.admin.delete, f"{networks}/{network}")
        self.admin.post(networks, {"network_id": network})
        self.assertIn(network, self.ids(networks))
        self.assertIn(agent, self.agents_of(segment))

    @decorators.idempotent_id("ea36721a-71c5-41ab-8af6-a27d65cdf5f4")
    def test_routed_network(self):
        self.check_removing_and_adding(self.network, self.near)
        self.assertEqual([], self.agents_of(self.far))

    @decorators.idempotent_id("bcdad117-6748-4c2b-85db-d048f1bdedfb")
    def test_plain_network(self):
        network, segment = self.create_network(CONF.dpagent.physnet)
        self.create_subnet(network, "192.0.2.0/24")
        self.check_removing_and_adding(network, segment)

    @decorators.attr(type="negative")
    @decorators.idempotent_id("cadbea20-13a0-4770-a483-b33c4de1839b")
    def test_routed_network_out_of_reach_or_unknown(self):
        network, segment = self.create_network(CONF.dpagent.unreached_physnet)
        self.create_subnet(network, "192.0.2.0/24", segment_id=segment)
        self.assertRaises(exceptions.Conflict, self.admin.post, self.networks, {"network_id": network})
        self.assertRaises(exceptions.NotFound, self.admin.post, self.networks, {"network_id": UNKNOWN})
