from tempest.lib import decorators, exceptions

from dpagent_tempest.tests.base import CONF, UNKNOWN, ApiTest


class EdgeSitesTest(ApiTest):
    extension = "edge-sites"

    def setUp(self):
        super().setUp()
        self.site = self.create("edge_site", name="shop", physical_network=CONF.dpagent.physnet)
        self.path = f"/edge-sites/{self.site['id']}"

    def create_network(self, **fields):
        return self.create("network", **{"edge_site_id": self.site["id"]} | fields)

    @decorators.idempotent_id("c0e7ec8e-001c-4224-a2ff-a23945f0334f")
    def test_show_update_and_delete(self):
        hosts = sorted({agent["host"] for agent in self.agents_on(CONF.dpagent.physnet)})
        self.assertNotEmpty(hosts)
        expected = {
            "id": self.site["id"],
            "project_id": self.os_admin.credentials.project_id,
            "name": "shop",
            "description": "",
            "physical_network": CONF.dpagent.physnet,
            "availability_zone": None,
            "hosts": hosts,
        }
        self.assertEqual(expected, self.site)
        changes = {"name": "Tromsø 'north'; --", "description": "%(id)s", "availability_zone": "north"}
        self.assertEqual(self.site | changes, self.admin.put(self.path, {"edge_site": changes})["edge_site"])
        self.assertEqual(self.site | changes, self.admin.get(self.path)["edge_site"])
        self.admin.delete(self.path)
        self.assertRaises(exceptions.NotFound, self.admin.get, self.path)

    @decorators.idempotent_id("d8aef018-919b-447d-a444-13b6be41fe61")
    def test_list_filters_sorts_and_pages(self):
        other = self.create("edge_site", name="mine", physical_network=CONF.dpagent.unreached_physnet)
        self.assertEqual([], other["hosts"])
        both = f"/edge-sites?id={self.site['id']}&id={other['id']}&sort_key=name&sort_dir=asc"
        self.assertEqual([other["id"], self.site["id"]], self.ids(both))
        self.assertEqual([other["id"]], self.ids(f"{both}&limit=1"))
        self.assertEqual([self.site["id"]], self.ids(f"{both}&limit=1&marker={other['id']}"))
        filtered = self.admin.get(f"/edge-sites?physical_network={CONF.dpagent.physnet}&fields=name")
        self.assertEqual([{"name": "shop"}], filtered["edge_sites"])

    @decorators.idempotent_id("1b60bf9c-6571-48b0-91d7-5c370bcc78a4")
    def test_network_has_one_segment_and_its_subnets_are_on_it(self):
        network = self.create_network(project_id=self.os_primary.credentials.project_id)
        plain = self.create("network")
        [segment] = self.admin.get(f"/segments?network_id={network['id']}")["segments"]
        self.assertEqual(
            ("vlan", CONF.dpagent.physnet), (segment["network_type"], segment["physical_network"])
        )
        self.assertEqual((self.site["id"], None), (network["edge_site_id"], plain["edge_site_id"]))
        self.assertEqual([network["id"]], self.ids(f"/networks?edge_site_id={self.site['id']}"))
        self.assertEqual(
            self.site["id"], self.member.get(f"/networks/{network['id']}")["network"]["edge_site_id"]
        )
        for client, cidr, version in ((self.admin, "192.0.2.0/24", 4), (self.member, "2001:db8::/64", 6)):
            body = {"subnet": {"network_id": network["id"], "cidr": cidr, "ip_version": version}}
            path = f"/subnets/{client.post('/subnets', body)['subnet']['id']}"
            self.assertEqual(segment["id"], self.admin.get(path)["subnet"]["segment_id"])

    @decorators.idempotent_id("0f6c266f-125b-40f1-bd50-6c7c778b379a")
    def test_zone_becomes_the_hints(self):
        earlier = self.create_network()
        self.admin.put(self.path, {"edge_site": {"availability_zone": "north"}})
        later = self.create_network()
        self.assertEqual(["north"], later["availability_zone_hints"])
        self.assertRaises(exceptions.BadRequest, self.create_network, availability_zone_hints=["south"])

        def hints():
            paths = (f"/networks/{network['id']}" for network in (earlier, later))
            return [self.admin.get(path)["network"]["availability_zone_hints"] for path in paths]

        self.assertEqual([["north"], ["north"]], hints())
        self.admin.put(self.path, {"edge_site": {"availability_zone": None}})
        self.assertEqual([[], []], hints())

    @decorators.attr(type="negative")
    @decorators.idempotent_id("f7014980-4307-4b26-9339-0a3db26876b7")
    def test_conflicts(self):
        self.assertRaises(
            exceptions.Conflict, self.create, "edge_site", physical_network=CONF.dpagent.physnet
        )
        network = self.create_network()["id"]
        self.assertRaises(exceptions.Conflict, self.admin.delete, self.path)
        second = {"network_type": "vlan", "physical_network": CONF.dpagent.unreached_physnet}
        self.assertRaises(exceptions.Conflict, self.create, "segment", network_id=network, **second)
        [segment] = self.ids(f"/segments?network_id={network}")
        self.assertRaises(exceptions.Conflict, self.admin.delete, f"/segments/{segment}")
        self.admin.delete(f"/networks/{network}")
        self.admin.delete(self.path)

    @decorators.attr(type="negative")
    @decorators.idempotent_id("ff9edf55-3f89-4f7a-95c4-9d2c9115d875")
    def test_unknown_ids(self):
        path = f"/edge-sites/{UNKNOWN}"
        self.assertRaises(exceptions.NotFound, self.admin.get, path)
        self.assertRaises(exceptions.NotFound, self.admin.put, path, {"edge_site": {"name": "x"}})
        self.assertRaises(exceptions.NotFound, self.admin.delete, path)
        self.assertRaises(exceptions.NotFound, self.create_network, edge_site_id=UNKNOWN)

    @decorators.attr(type="negative")
    @decorators.idempotent_id("dd197ff6-3a59-4323-a5d1-a96c19d425cb")
    def test_bad_requests(self):
        for fields in (
            {},
            {"physical_network": " "},
            {"physical_network": "p" * 65},
            {"physical_network": None},
        ):
            self.assertRaises(exceptions.BadRequest, self.create, "edge_site", **fields)
        for fields in ({"hosts": []}, {"physical_network": "other"}, {"availability_zone": "z" * 255}):
            self.assertRaises(exceptions.BadRequest, self.admin.put, self.path, {"edge_site": fields})
        for fields in (
            {"edge_site_id": "shop"},
            {"provider:network_type": "vxlan"},
            {"provider:physical_network": CONF.dpagent.unreached_physnet},
            {"segments": [{"provider:network_type": "vxlan"}]},
        ):
            self.assertRaises(exceptions.BadRequest, self.create_network, **fields)
        path = f"/networks/{self.create_network()['id']}"
        self.assertRaises(exceptions.BadRequest, self.admin.put, path, {"network": {"edge_site_id": None}})

    @decorators.attr(type="negative")
    @decorators.idempotent_id("fd3d9b6a-f5ff-471e-bf77-5483c2aff41c")
    def test_member_is_forbidden(self):
        self.assertRaises(exceptions.Forbidden, self.member.get, "/edge-sites")
        site = {"edge_site": {"physical_network": CONF.dpagent.unreached_physnet}}
        self.assertRaises(exceptions.Forbidden, self.member.post, "/edge-sites", site)
        network = {"network": {"edge_site_id": self.site["id"]}}
        self.assertRaises(exceptions.Forbidden, self.member.post, "/networks", network)
        # Neutron does not admit that a resource exists to those who may not see it.
        self.assertRaises(exceptions.NotFound, self.member.get, self.path)
        self.assertRaises(exceptions.NotFound, self.member.put, self.path, {"edge_site": {"name": "x"}})
        self.assertRaises(exceptions.NotFound, self.member.delete, self.path)
        self.assertEqual(self.site, self.admin.get(self.path)["edge_site"])
