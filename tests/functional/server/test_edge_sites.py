"""Edge sites in a real Placement. Nova is absent, or a stub of its aggregates API."""

from tests.functional.server.base import PluginScenario
from tests.functional.server.nova_stub import running_nova
from tests.lab import simulated

IPV4, IPV6 = "198.18.1.0/24", "2001:db8:1::/64"


class TestEdgeSites(PluginScenario):
    def delete_everything(self):
        if self.cloud.processes["placement"].poll() is not None:
            self.cloud.start_placement()
        super().delete_everything()
        for provider in self.providers().values():
            self.cloud.placement("DELETE", f"/resource_providers/{provider}")

    def providers(self, query=""):
        found = self.cloud.placement("GET", f"/resource_providers{query}").body["resource_providers"]
        return {provider["name"]: provider["uuid"] for provider in found}

    def add_compute_nodes(self, *hosts):
        """As nova-compute registers them."""
        for host in hosts:
            provider = self.cloud.placement("POST", "/resource_providers", {"name": host}).body["uuid"]
            body = {"resource_provider_generation": 0, "inventories": {"VCPU": {"total": 8}}}
            assert (
                self.cloud.placement("PUT", f"/resource_providers/{provider}/inventories", body).status == 200
            )

    def add_site(self, physnet, **fields):
        return self.cloud.create("edge_site", physical_network=physnet, **fields)["id"]

    def add_site_network(self, site, *cidrs):
        network = self.neutron.get_network(self.cloud.create("network", edge_site_id=site)["id"])
        for cidr in cidrs:
            self.add_subnet(network, cidr)
        return network

    def add_subnet(self, network, cidr):
        return self.cloud.create(
            "subnet", network_id=network.id, cidr=cidr, ip_version=6 if ":" in cidr else 4
        )

    def segment_of(self, network):
        [segment] = self.neutron.segments(network_id=network.id)
        return segment.id

    def candidates(self, network):
        """The requests of Nova's routed_networks_filter and scheduler. None where Nova would give up."""
        aggregates = []
        for subnet in self.cloud.api("GET", f"/subnets?network_id={network.id}&fields=segment_id")["subnets"]:
            reply = self.cloud.placement("GET", f"/resource_providers/{subnet['segment_id']}/aggregates")
            if reply.status != 200 or not reply.body["aggregates"]:
                return None
            aggregates += reply.body["aggregates"]
        query = f"resources=VCPU:1&member_of=in:{','.join(aggregates)}"
        found = self.cloud.placement("GET", f"/allocation_candidates?{query}").body["provider_summaries"]
        return sorted(name for name, provider in self.providers().items() if provider in found)

    def await_candidates(self, network, *hosts):
        self.eventually(f"the candidates to be {hosts}", lambda: self.candidates(network) == sorted(hosts))

    def report(self, **physnets_by_host):
        agents = (simulated.l2_agent(host, *physnets) for host, physnets in physnets_by_host.items())
        simulated.report(self.cloud, agents)

    def test_two_sites_and_a_central_host(self):
        central = self.add_host(physnets=["p1"])
        north = [self.add_host(physnets=["edge1"], dhcp=dhcp) for dhcp in (True, False)]
        south = self.add_host(physnets=["edge2"])
        self.add_compute_nodes(*self.lab.hosts)
        untouched = {host: host.switch.all_flows() for host in (central, south)}

        network = self.add_site_network(self.add_site("edge1", availability_zone="north"), IPV4)
        assert network.provider_segmentation_id in range(100, 200)
        self.await_candidates(network, *(host.name for host in north))
        assert self.server_of(self.add_server("guest", network, north[1])) == north[0].name
        for host, flows in untouched.items():
            host.agent.converge()
            assert (host.switch.all_flows(), host.namespaces()) == (flows, [])

        only_ipv6 = self.add_site_network(self.add_site("edge2"), IPV6)
        self.await_candidates(only_ipv6, south.name)
        self.await_servers(south, [self.segment_of(only_ipv6)])
        self.await_servers(north[0], [self.segment_of(network)])
        assert self.candidates(network) == sorted(host.name for host in north)

    def test_hosts_join_and_leave_and_an_outage_is_mended(self):
        self.add_compute_nodes("a", "b", "c", "elsewhere")
        self.report(a=["edge1"], elsewhere=["edge2"], no_compute=["edge1"])
        site, doomed_site = self.add_site("edge1"), self.add_site("edge2")
        network, doomed = self.add_site_network(site, IPV6), self.add_site_network(doomed_site, IPV6)
        self.await_candidates(doomed, "elsewhere")
        self.report(b=["edge1"], c=["edge1"])
        self.await_candidates(network, "a", "b", "c")
        self.report(a=[])
        self.neutron.delete_agent(self.agent_id("b", "Open vSwitch agent"))
        self.await_candidates(network, "c")
        assert self.cloud.api("GET", f"/edge-sites/{site}")["edge_site"]["hosts"] == ["c", "no_compute"]

        doomed_segment = self.segment_of(doomed)
        self.cloud.kill("placement")
        self.report(a=["edge1"], c=[])
        newer = self.add_site_network(site, IPV4)
        self.neutron.delete_network(doomed)
        self.cloud.api("DELETE", f"/edge-sites/{doomed_site}")
        self.cloud.start_placement()
        self.await_candidates(network, "a")
        self.await_candidates(newer, "a")
        self.eventually(
            "the deleted site to go", lambda: not self.cloud.sql("select * from dpagent_retired_edge_sites")
        )
        assert self.providers(f"?member_of={doomed_site}") == {}
        assert doomed_segment not in self.providers().values()

    def test_segments_plugin_keeps_its_nova_aggregate_and_inventory(self):
        self.add_compute_nodes("a", "b", "elsewhere")
        self.report(a=["edge1"], elsewhere=["edge2"])
        site = self.add_site("edge1")
        self.neutron.delete_network(self.add_site_network(site))
        network = self.add_site_network(site, IPV6)
        self.await_candidates(network, "a")
        provider = f"/resource_providers/{self.segment_of(network)}"

        def addresses():
            return self.cloud.placement("GET", f"{provider}/inventories/IPV4_ADDRESS").body.get("total")

        with running_nova(self.cloud) as nova:
            subnet = self.add_subnet(network, IPV4)
            self.eventually("the inventory", addresses)
            [aggregate] = nova.aggregates.values()
            attached = self.cloud.placement("GET", f"{provider}/aggregates").body["aggregates"]
            assert sorted(attached) == sorted([site, aggregate["uuid"]])
            self.report(b=["edge1"], a=[])
            self.eventually("Nova's aggregate to follow", lambda: nova.hosts() == [["b"]])
            self.await_candidates(network, "b")
            assert addresses() == 254

            self.neutron.delete_subnet(subnet["id"])
            self.eventually(
                "Nova's aggregate and the inventory to go", lambda: not (nova.hosts() or addresses())
            )
            self.await_candidates(network, "b")

            self.add_subnet(network, IPV4)
            self.eventually("the inventory", addresses)
            self.cloud.kill("placement")
            self.report(b=[], a=["edge1"])
            self.eventually(
                "the segments plugin to fail", lambda: "_remove_host_from" in self.cloud.log("rpc")
            )
            self.cloud.start_placement()
            self.await_candidates(network, "a")

            self.neutron.delete_network(network)
            self.eventually(
                "all to go", lambda: not nova.hosts() and self.cloud.placement("GET", provider).status == 404
            )

    def test_physnet_without_vlans_gives_one_flat_network(self):
        site = self.add_site("untagged")
        flat = self.add_site_network(site)
        assert (flat.provider_network_type, flat.provider_physical_network) == ("flat", "untagged")
        assert self.cloud.neutron("POST", "/networks", {"network": {"edge_site_id": site}}).status == 409
        subnet = self.add_subnet(flat, IPV6)
        moved = self.cloud.neutron("PUT", f"/subnets/{subnet['id']}", {"subnet": {"segment_id": None}})
        assert moved.status in (400, 409)
        assert self.neutron.get_subnet(subnet["id"]).segment_id == self.segment_of(flat)

    def test_vlan_may_be_chosen_and_networks_made_in_bulk(self):
        site = self.add_site("edge1")
        wanted = [{"edge_site_id": site, "provider:segmentation_id": vlan} for vlan in (7, 8)]
        networks = self.cloud.api("POST", "/networks", {"networks": wanted})["networks"]
        assert [{key: network[key] for key in wanted[0]} for network in networks] == wanted
        segments = {each.id for each in self.neutron.segments()}
        self.eventually(
            "their providers", lambda: set(self.providers(f"?member_of={site}").values()) == segments
        )
