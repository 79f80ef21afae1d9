"""Service chains and EVPN from a model file that names Neutron's ids."""

import json

from tests.functional.base import address
from tests.functional.extensions.base import WithExtensions
from tests.functional.extensions.chaining import Chaining
from tests.functional.extensions.evpn import PLC_MAC, VNI, Evpn
from tests.functional.frames import udp
from tests.functional.neutron.base import CloudScenario


class TestSfcAndBgpvpn(Chaining, Evpn, WithExtensions, CloudScenario):
    def set_section(self, name, section):
        self.sections[name] = section
        self.lab.write_model(json.dumps({"version": 1, "extensions": self.sections}))

    def test_a_chain_through_another_host_leads_into_the_fabric(self, request):
        self.sections = {}
        network = self.add_network()
        # Neutron must not give a guest the address of the machine in the fabric.
        [subnet] = self.neutron.subnets(network_id=network.id)
        self.neutron.update_subnet(subnet, allocation_pools=[{"start": address(2), "end": address(99)}])
        self.plan_vpn(network.id)
        hosts = [self.add_host(dhcp=False, start=False, tunnels=True) for _ in range(2)]
        for host in hosts:
            self.switch_on(host, "sfc", "bgpvpn")
            host.agent.options["DEFAULT"]["model_file"] = self.lab.model_file
            host.agent.start()
        leaf = self.create_leaf()
        request.addfinalizer(leaf.remove)
        for host in hosts:
            self.await_connection(host)
        a = self.add_server("a", network, hosts[0])
        hop = self.add_server("hop", self.add_network(), hosts[1], is_port_security_enabled=False)
        hop.ip("link add wire up type bridge", "link set eth0 master wire")
        hop.ip("link set eth0 type bridge_slave hairpin on learning off")
        plc = self.guests["plc"] = leaf.add_machine("plc", VNI, PLC_MAC, f"{address(254)}/24")
        plc.mac, plc.address = PLC_MAC, address(254)
        self.await_ping(a, plc.address)

        classifier = {"source_port": self.ports["a"].id, "protocol": "udp", "destination_port": 53}
        pair = dict.fromkeys(("ingress", "egress"), self.ports["hop"].id)
        self.set_section("sfc", {"chains": {"c": {"classifier": classifier, "hops": [pair]}}})
        self.eventually("the chain", lambda: self.receivers(a, udp(a, plc, 53)) == ["hop", "plc"])
        assert self.receivers(a, udp(a, plc, 54)) == ["plc"]
