import json

import pytest

from tests.functional.neutron.base import CloudScenario


class TestPlugging(CloudScenario):
    @pytest.mark.long
    def test_a_namespace_gets_neutrons_port_by_its_name_and_libvirt_its_own_id(self):
        host = self.add_host(tunnels=True)
        network = self.add_network(dhcp_on=host)
        port = self.add_port("a", network, host)
        self.neutron.update_port(port, name="probe")

        def describe():
            return host.agent.command("plug", "probe", "--libvirt").stdout

        self.eventually("the port's name to be known", describe)
        assert f'interfaceid="{port.id}"' in describe()
        host.ip("netns add guest")
        report = json.loads(host.agent.command("plug", "probe", "--netns", "guest", "--json").stdout)
        assert (report["mac_address"], report["mtu"]) == (port.mac_address, 1450)
        self.await_status("a", "ACTIVE")
        self.eventually("DHCP", lambda: host.agent.status()["segments"][0]["dhcp"])
        [server] = self.neutron.ports(network_id=network.id, device_owner="network:dhcp")
        host.run("ip", "netns", "exec", "guest", "ping", "-c", 1, "-w", 30, server.fixed_ips[0]["ip_address"])
        assert host.agent.status()["source"]["digest"] is None

        assert host.agent.command("unplug", port.id[:8]).stdout == f"port {port.id} is unplugged\n"
        self.await_status("a", "DOWN")
