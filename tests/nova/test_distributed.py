"""A floating IP of a distributed router follows its guest's live migration."""

from tests.functional.routing import WORLD
from tests.nova.base import SECONDS_TO_BOOT, NovaScenario

PINGS_A_SECOND = 100


class TestDistributed(NovaScenario):
    creates_taps = True

    def test_floating_ip_is_silent_for_under_a_second(self):
        snat = self.add_router_host(agent_mode="dvr_snat")
        first, second = (
            self.add_compute(services="l2,l3", agent_mode="dvr", physnets=["p1"]) for _ in range(2)
        )
        self.add_external_network()
        network = self.add_network(dhcp_on=snat)
        self.add_router(snat, network, is_distributed=True)
        world, server = self.create_outsider(snat, "br-p1", "world", WORLD), self.boot("vm", network, first)
        group = self.neutron.get_port(self.ports["vm"].id).security_group_ids[0]
        self.neutron.create_security_group_rule(security_group_id=group, direction="ingress")
        address = self.add_floating_ip("vm").floating_ip_address
        assert world.reaches(address, seconds=SECONDS_TO_BOOT)
        for source, target in ((first, second), (second, first)) * 2:
            with world.pinging(address) as stream:
                assert server.migrate(target)
                self.eventually("the router to leave", lambda source=source: not source.namespaces())
            print(f"{source.name} to {target.name}: {stream.lost} of {stream.sent} pings lost")
            assert stream.lost < PINGS_A_SECOND
            assert target.agent.status()["routers"][0]["floating_ips"] == [address]
