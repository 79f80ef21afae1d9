"""A server's life on one host."""

import pytest

from dpagent.lab.cloud import METADATA_ADDRESS
from dpagent.lab.compute import register
from tests.functional.routing import WORLD
from tests.nova.base import PLUGGED, SECONDS_TO_BOOT, UNPLUGGED, NovaScenario


class TestServers(NovaScenario):
    @pytest.mark.parametrize("firewall", ["openvswitch", "iptables_hybrid"])
    def test_each_step_of_its_life_works_and_is_one_event(self, firewall):
        host, other = self.add_compute(firewall), self.add_host(tunnels=True)
        network, second = (
            self.add_network(dhcp_on=other),
            self.add_network(dhcp_on=other, cidr="198.18.2.0/24"),
        )
        client, second_client = self.add_server("c", network, other), self.add_server("d", second, other)
        baseline = host.agent.converge() and host.switch.all_flows()

        server = self.boot("vm", network, host)
        assert client.reaches(self.address_of("vm"), seconds=SECONDS_TO_BOOT)
        assert ("qvo" in host.switch.vsctl("list-ports", "br-int")) == (firewall == "iptables_hybrid")
        self.expect_events("vm", PLUGGED)

        server.act("os-stop", "SHUTOFF")
        # Nova leaves a stopped guest's interface in the switch, and plugs it anew at the start.
        self.expect_events("vm")
        server.act("os-start")
        assert client.reaches(self.address_of("vm"), seconds=SECONDS_TO_BOOT)
        self.expect_events("vm", UNPLUGGED, PLUGGED)

        server.act("reboot", type="HARD")
        assert client.reaches(self.address_of("vm"), seconds=SECONDS_TO_BOOT)
        self.expect_events("vm", UNPLUGGED, PLUGGED)

        extra = self.ports["extra"] = self.neutron.create_port(network_id=second.id)
        server.attach(extra.id)
        assert second_client.reaches(self.address_of("extra"), seconds=SECONDS_TO_BOOT)
        self.expect_events("extra", PLUGGED)

        with client.pinging(self.address_of("vm")) as stream:
            for each in (host, other):
                each.agent.kill_and_restart()
                self.await_connection(each)
        assert stream.lost == 0

        server.detach(extra.id)
        self.await_status("extra", "DOWN")
        assert not second_client.reaches(self.address_of("extra"), seconds=1)
        self.expect_events("vm")

        self.servers.pop().delete()
        self.eventually("nothing to be left", lambda: host.switch.all_flows() == baseline)
        assert self.cloud.events(extra.id).count(PLUGGED) == 1

    def test_it_reads_its_metadata_and_is_reached_through_a_floating_ip(self):
        host = self.add_compute(services="l2,dhcp,l3", physnets=["p1"])
        self.add_external_network()
        self.add_router(host, network := self.add_network(dhcp_on=host))
        group = self.neutron.create_security_group(name="web")
        for protocol, ports in (("icmp", {}), ("tcp", {"port_range_min": 80, "port_range_max": 80})):
            self.neutron.create_security_group_rule(
                security_group_id=group.id, direction="ingress", protocol=protocol, **ports
            )
        server = self.boot("vm", network, security_group_ids=[group.id])
        self.await_floating_ip(floating := self.add_floating_ip("vm"), "ACTIVE")
        world, address = self.create_outsider(host, "br-p1", "world", WORLD), floating.floating_ip_address
        assert world.reaches(address, seconds=SECONDS_TO_BOOT)
        metadata = f"http://{METADATA_ADDRESS}/openstack/latest/meta_data.json"
        assert f'"uuid": "{server.id}"' in world.fetch_through(address, metadata)

    def test_the_scheduler_keeps_an_edge_networks_guests_at_their_site(self):
        self.add_compute(tunnels=False, physnets=["p1"])
        sites = {
            physnet: self.add_compute(tunnels=False, physnets=[physnet], services="l2,dhcp")
            for physnet in ("edge1", "edge2")
        }
        register(self.cloud, *self.computes)
        for physnet, host in sites.items():
            site = self.cloud.create("edge_site", physical_network=physnet)["id"]
            network = self.neutron.get_network(self.cloud.create("network", edge_site_id=site)["id"])
            subnet = self.neutron.create_subnet(network_id=network.id, cidr="198.51.100.0/24", ip_version=4)
            self.await_site(subnet.segment_id, host)
            # Left to itself, the scheduler would spread these over the emptier hosts.
            for number in range(3):
                assert self.boot(f"{physnet}-{number}", network).host_name == host.name
            client = self.add_server(f"client-{physnet}", network, host, lease=True)
            assert client.reaches(self.address_of(f"{physnet}-2"), seconds=SECONDS_TO_BOOT)
        assert all("Instance failed" not in compute.log() for compute in self.computes)

    def await_site(self, segment_id, host):
        def members():
            path = f"/resource_providers/{segment_id}/aggregates"
            aggregates = ",".join(self.cloud.placement("GET", path).body.get("aggregates", ()))
            return (
                aggregates
                and self.cloud.placement("GET", f"/resource_providers?member_of=in:{aggregates}").body
            )

        self.eventually("the site's hosts", lambda: f"'{host.name}'" in str(members()))
