from tests.functional.neutron.routed import RoutedScenario


class TestRoutedNetworkWithoutThePlugin(RoutedScenario):
    def test_host_serves_every_segment_that_it_reaches(self):
        host = self.add_host(physnets=["rack1", "rack2", "p1"])
        network, segments = self.add_routed_network("rack1", "rack2", "p1", "p2")
        self.await_servers(host, segments[:3])
        ports = self.neutron.ports(network_id=network.id, device_owner="network:dhcp")
        assert len({port.device_id for port in ports}) == 3
