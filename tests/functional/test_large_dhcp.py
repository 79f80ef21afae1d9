from ipaddress import ip_address

import pytest

from tests.functional.test_dhcp import DhcpScenario


class TestManyClients(DhcpScenario):
    @pytest.mark.long
    def test_server_that_is_slow_to_read_its_files_is_neither_restarted_nor_left_with_a_stale_lease(self):
        self.build()
        self.client.create_subnet("n1", "198.18.0.0/16", dhcp_servers={"h1": "198.18.0.2"})
        for number in range(10_000):
            self.client.create_port(f"p{number}", "n1", "h2", str(ip_address("198.18.1.1") + number))
        self.apply()
        servers = self.host.dnsmasq_pids()

        self.client.delete("ports", "p0")
        self.client.create_port("a", "n1", "h1", "198.18.1.1")
        [a] = self.boot("a", configure=False)
        assert a.lease()["ip"] == "198.18.1.1"

        # The next agent finds it reading.
        self.host.run("kill", "-HUP", *servers["n1"])
        self.host.agent.kill_and_restart()
        assert self.host.dnsmasq_pids() == servers
        assert self.segment_status(self.host, "n1")["dhcp_reloads"] == 0
