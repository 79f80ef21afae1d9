"""Routed networks, with real agents and leases."""

import signal

import pytest

from tests.functional.server.base import PluginScenario
from tests.lab.stock import StockAgents


class TestRacks(PluginScenario):
    @pytest.mark.long
    def test_three_racks_with_a_late_agent_and_a_dead_one(self):
        hosts = [self.add_host(physnets=[rack]) for rack in ("rack1", "rack2")]
        network, segments = self.add_routed_network("rack1", "rack2", "rack3")
        assert [self.hosts_of(each) for each in segments] == [[hosts[0].name], [hosts[1].name], []]
        hosts.append(self.add_host(physnets=["rack3"]))
        for number, (host, segment) in enumerate(zip(hosts, segments, strict=True), 1):
            self.await_servers(host, [segment])
            guest = self.add_server(f"guest{number}", network, host)
            assert self.server_of(guest) == host.name
            assert guest.address.startswith(f"198.18.{number}.")

        spare = self.add_host(physnets=["rack1"])
        neighbour = self.add_server("neighbour", network, spare)
        address = neighbour.lease()["serverid"]
        assert spare.dnsmasq_pids() == {}
        hosts[0].agent.stop(signal.SIGKILL)
        self.await_servers(spare, segments[:1])
        assert [self.hosts_of(each) for each in segments] == [[spare.name], [hosts[1].name], [hosts[2].name]]
        # The dead agent's dnsmasq still runs, and has never heard of the newcomer.
        assert self.server_of(self.add_server("newcomer", network, spare)) == spare.name
        assert neighbour.lease()["serverid"] == address

        hosts[0].agent.start()
        self.await_servers(hosts[0], [])
        assert self.server_of(self.guests["guest1"]) == spare.name

    def test_removal_stops_just_that_dnsmasq(self):
        host = self.add_host(physnets=["rack1", "rack2"])
        network, (kept, removed) = self.add_routed_network("rack1", "rack2")
        servers = self.await_servers(host, [kept, removed])
        compute = self.add_host(physnets=["rack2"], dhcp=False)
        guest = self.add_server("guest", network, compute)
        address = guest.lease()["serverid"]

        assert self.remove_from(host.name, removed) == 204
        assert self.await_servers(host, [kept]) == {kept: servers[kept]}
        host.agent.kill_and_restart()
        self.await_connection(host)
        assert guest.try_lease(tries=2) is None
        assert self.await_servers(host, [kept]) == {kept: servers[kept]}

        assert self.add_to(host.name, removed) == 201
        assert self.await_servers(host, [kept, removed])[kept] == servers[kept]
        assert guest.lease()["serverid"] == address

        self.neutron.remove_dhcp_agent_from_network(self.agent_id(host.name), network)
        self.await_servers(host, [])

    def test_neutrons_agent_serves_its_segments_and_takes_one_over(self):
        ours = self.add_host(physnets=["rack1", "rack2"])
        network, (first, second) = self.add_routed_network("rack1", "rack2")
        self.await_servers(ours, [first, second])
        theirs = self.add_host(physnets=["rack1", "rack2"], dhcp=False)
        self.add_stock_dhcp_agent(theirs)
        guests = [
            self.add_server(segment, network, ours, fixed_ips=[{"ip_address": f"198.18.{number}.50"}])
            for number, segment in enumerate((first, second), 1)
        ]
        assert self.remove_from(ours.name, second) == 204
        assert self.hosts_of(second) == [theirs.name]
        self.await_servers(ours, [first])
        assert [self.server_of(guest) for guest in guests] == [ours.name, theirs.name]
        servers = self.neutron.ports(network_id=network.id, device_owner="network:dhcp")
        assert sorted(port.binding_host_id for port in servers) == sorted([ours.name, theirs.name])

        assert self.remove_from(theirs.name, second) == 204
        self.eventually("Neutron's agent to stop", lambda: theirs.namespaces() == [])

    def add_stock_dhcp_agent(self, host):
        self.stock.append(StockAgents(host, self.cloud.venv))
        with self.stock[-1].config_file.open("a") as file:
            file.write("[agent]\nreport_interval = 2\n")
        self.stock[-1].start("dhcp")
        self.cloud.await_agents(host.name, 2)
