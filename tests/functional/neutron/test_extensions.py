"""L2 extensions under a real Neutron."""

import json
import sys

import pytest

from tests.functional.extensions.base import WithExtensions
from tests.functional.frames import udp
from tests.functional.neutron.base import CloudScenario

CALLER = """
import sys, oslo_messaging
from oslo_config import cfg
oslo_messaging.set_transport_defaults("neutron")
transport = oslo_messaging.get_rpc_transport(cfg.CONF, sys.argv[1])
target = oslo_messaging.Target(topic="greeter", server=sys.argv[2])
print(oslo_messaging.get_rpc_client(transport, target).call({}, "greet", name="you"))
"""


class TestExtensions(WithExtensions, CloudScenario):
    def host_with(self, *extensions, **options):
        host = self.add_host(dhcp=False, start=False, **options)
        self.switch_on(host, *extensions)
        return host

    def start(self, *hosts):
        for host in hosts:
            host.agent.start()
        for host in hosts:
            self.await_connection(host)

    def mark(self, sender, receiver):
        return self.copies(sender, udp(sender, receiver))[receiver.name][0][15] >> 2

    def test_qos_follows_the_policies_of_ports_and_networks_offline_too(self):
        self.start(host := self.host_with("qos", tunnels=True))
        network = self.add_network()
        a, b = (self.add_server(name, network, host, is_port_security_enabled=False) for name in "ab")
        general, special = (self.neutron.create_qos_policy(name=name) for name in ("general", "special"))

        def add_rule(policy, kind, **fields):
            return self.cloud.api("POST", f"/qos/policies/{policy.id}/{kind}_rules", {f"{kind}_rule": fields})

        add_rule(general, "dscp_marking", dscp_mark=10)
        self.neutron.update_network(network, qos_policy_id=general.id)
        self.eventually("the network's mark", lambda: self.mark(a, b) == 10)
        self.neutron.update_port(self.ports["a"], qos_policy_id=special.id)
        self.eventually("the port's policy", lambda: self.mark(a, b) == 0)
        add_rule(special, "bandwidth_limit", max_kbps=5000, direction="egress")
        add_rule(special, "packet_rate_limit", max_kpps=50, direction="ingress")
        self.eventually("the meters", lambda: len(self.switch_state(host)["br-int"]["meters"]) == 2)
        assert self.throughput(a, b) == pytest.approx(5000, rel=0.2)
        self.check_restarts(host)

        before = self.switch_state(host)
        host.agent.stop()
        host.switch.restart("ovs-vswitchd")
        host.ip("link set management down")
        host.agent.start()
        self.eventually("the limits to return from disk", lambda: self.switch_state(host) == before)
        self.neutron.update_port(self.ports["a"], qos_policy_id=None)
        host.ip("link set management up")
        self.eventually("the meters to go", lambda: not self.switch_state(host)["br-int"]["meters"])
        assert self.mark(a, b) == 10

    def test_a_model_file_mirrors_to_a_port_of_another_host_and_network(self):
        hosts = [self.host_with("mirror", tunnels=True) for _ in range(2)]
        self.lab.write_model("version: 1\nextensions: {}")
        for host in hosts:
            host.agent.options["DEFAULT"]["model_file"] = self.lab.model_file
        self.start(*hosts)
        network = self.add_network()
        a, b = (self.add_server(name, network, hosts[0]) for name in "ab")
        self.add_server("ids", self.add_network(), hosts[1], is_port_security_enabled=False)
        tap = {"ports": [self.ports["a"].id], "to": self.ports["ids"].id}
        self.lab.write_model(json.dumps({"version": 1, "extensions": {"mirror": {"taps": {"t": tap}}}}))
        self.eventually("the copies", lambda: self.receivers(a, udp(a, b)) == ["b", "ids"])
        assert self.receivers(b, udp(b, a)) == ["a", "ids"]

    def test_an_extension_calls_is_called_and_hears_pushes(self):
        self.install(
            "talker",
            """
            class It(L2Extension):
                def consume_api(self, api):
                    self.api = api
                    api.neutron.serve("greeter", {"greet": lambda name: f"hello, {name}"})
                    api.neutron.subscribe("Network", "1.3", self.pushed)

                def pushed(self, event, network):
                    self.api.set_status("pushed", f"{event} {network['id']}")

                def handle_resync(self):
                    ports = self.api.neutron.call("q-plugin", "1.0", "get_ports", filters={})
                    self.api.set_status("called", f"{len(ports)} ports")
            """,
        )
        self.start(host := self.host_with("talker", tunnels=True))
        self.eventually("the call", lambda: self.extension_status(host, "talker")["details"] == ["0 ports"])
        network = self.add_network()
        self.eventually(
            "the push", lambda: f"updated {network.id}" in self.extension_status(host, "talker")["details"]
        )
        url = host.agent.options["DEFAULT"]["transport_url"]
        assert host.run(sys.executable, "-c", CALLER, url, host.name) == "hello, you\n"
        assert self.agent_of(host, "Open vSwitch agent").configuration["extensions"] == ["talker"]
