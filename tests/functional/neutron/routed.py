"""Routed networks for scenarios under Neutron, with or without the server plugin."""

from tests.functional.neutron.base import CloudScenario


class RoutedScenario(CloudScenario):
    def add_segments(self, *physnets, vlan=300):
        """A network and its segments. They share one VLAN number, as racks usually do."""
        segments = [
            {
                "provider:network_type": "vlan",
                "provider:physical_network": each,
                "provider:segmentation_id": vlan,
            }
            for each in physnets
        ]
        network = self.neutron.get_network(self.cloud.create("network", segments=segments)["id"])
        ids = {each.physical_network: each.id for each in self.neutron.segments(network_id=network.id)}
        return network, [ids[physnet] for physnet in physnets]

    def add_subnets(self, network, segments, first=1):
        for number, segment in enumerate(segments, first):
            self.cloud.create(
                "subnet",
                network_id=network.id,
                segment_id=segment,
                cidr=f"198.18.{number}.0/24",
                ip_version=4,
            )

    def add_routed_network(self, *physnets, vlan=300):
        network, segments = self.add_segments(*physnets, vlan=vlan)
        self.add_subnets(network, segments)
        return network, segments

    def await_servers(self, host, segments):
        """Returns each segment's dnsmasq."""
        self.eventually(
            f"{host.name} to serve {segments}",
            lambda: (
                host.dnsmasq_pids().keys() == set(segments)
                and host.namespaces() == sorted(f"qdhcp-{segment}" for segment in segments)
            ),
        )
        host.agent.converge()
        return host.dnsmasq_pids()

    def server_of(self, guest):
        """The host whose DHCP port gives the guest its lease."""
        lease, port = guest.try_lease(tries=40), self.ports[guest.name]
        assert lease["ip"] == port.fixed_ips[0]["ip_address"]
        [server] = self.neutron.ports(network_id=port.network_id, fixed_ips=f"ip_address={lease['serverid']}")
        assert server.fixed_ips[0]["subnet_id"] == port.fixed_ips[0]["subnet_id"]
        return server.binding_host_id
