import pytest

from tests.functional.neutron.base import CloudScenario
from tests.lab.stock import StockAgents


class TestBesideStockAgents(CloudScenario):
    @pytest.mark.parametrize("l2_population", [True, pytest.param(False, marks=pytest.mark.long)])
    def test_guests_lease_from_each_others_dhcp_and_ping(self, l2_population):
        ours = self.add_host(tunnels=True, physnets=["p1"])
        theirs = self.add_stock_host(tunnels=True, physnets=["p1"], l2_population=l2_population)
        for number, (vlan, server) in enumerate([(None, ours), (None, theirs), (101, ours), (102, theirs)]):
            network = self.add_network(vlan and "p1", vlan, dhcp_on=server)
            mine = self.add_server(f"mine{number}", network, ours)
            other = self.add_server(f"other{number}", network, theirs)
            for guest in (mine, other):
                assert guest.try_lease(tries=40)["ip"] == self.ports[guest.name].fixed_ips[0]["ip_address"]
            assert mine.reaches(other, seconds=30)
            assert other.reaches(mine)

    @pytest.mark.long
    def test_neutrons_own_router_and_dhcp_agents_work_on_a_dpagent_host(self):
        host = self.add_host(tunnels=True, dhcp=False)
        self.stock.append(StockAgents(host, self.cloud.venv))
        self.stock[0].start("dhcp", "l3")
        self.cloud.await_agents(host.name, 3)
        router = self.neutron.create_router()
        subnets, guests = [], []
        for name, cidr in (("a", "198.51.100.0/24"), ("b", "203.0.113.0/24")):
            network = self.add_network(dhcp_on=host, cidr=cidr)
            subnets += self.neutron.subnets(network_id=network.id)
            self.neutron.add_interface_to_router(router, subnet=subnets[-1].id)
            guests.append(self.add_server(name, network, host))
        try:
            assert all(guest.try_lease(tries=40) for guest in guests)
            assert guests[0].reaches(guests[1], seconds=60)
        finally:
            for subnet in subnets:
                self.neutron.remove_interface_from_router(router, subnet=subnet.id)
            self.neutron.delete_router(router)
