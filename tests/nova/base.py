"""Scenarios under real Nova, os-vif and libvirt, with guests in QEMU."""

from collections import Counter
from typing import ClassVar

import pytest

from dpagent.lab.compute import Compute, Server, register
from dpagent.lab.nova_cloud import METADATA_OPTIONS
from tests.functional.neutron.test_routers import RouterScenario
from tests.lab.stock import StockAgents

SECONDS_TO_BOOT = 180
PLUGGED, UNPLUGGED = "plugged", "unplugged"
# The server unplugs a port when Nova names its target. Then the target is wired, and then it is bound.
MIGRATION = UNPLUGGED, PLUGGED, PLUGGED


class NovaScenario(RouterScenario):
    # Whether os-vif makes the tap before the guest exists, as on the kernel's datapath under Neutron 29.
    creates_taps = False
    nova_options: ClassVar = {}

    @pytest.fixture(autouse=True)
    def _computes(self, _lab):
        self.computes, self.servers, self._events_seen = [], [], Counter()
        yield
        for compute in self.computes:
            for console in compute.host.path("/run/nova/instances").glob("*/console.log"):
                print(f"--- a guest's console on {compute.host.name}\n{console.read_text()[-3000:]}")
        for server in self.servers:
            server.delete()
        for compute in self.computes:
            compute.stop()
        for service in self.cloud.nova("GET", "/os-services?binary=nova-compute")["services"]:
            self.cloud.nova("DELETE", f"/os-services/{service['id']}")

    def add_compute(
        self,
        firewall="openvswitch",
        *,
        is_stock=False,
        services="l2",
        agent_mode="legacy",
        offers=(),
        **options,
    ):
        """`offers` are the `resource_provider_*` options."""
        host = self.add_host(start=False, **({"tunnels": True} | options))
        offers = {"default_hypervisor": host.name, **offers} if offers else {}
        host.agent.options["ovs"] |= {f"resource_provider_{name}": value for name, value in offers.items()}
        host.agent.options["DEFAULT"] |= METADATA_OPTIONS | {"services": services, "agent_mode": agent_mode}
        host.agent.options["securitygroup"]["firewall_driver"] = firewall
        if is_stock:
            self.stock.append(StockAgents(host, self.cloud.venv))
            self.stock[-1].start("openvswitch")
            host.switch.vsctl("set-manager", "ptcp:6640:127.0.0.1")
        else:
            host.agent.start()
        self.cloud.await_agents(host.name, len(services.split(",")))
        self.computes.append(
            Compute(host, self.cloud, creates_taps=self.creates_taps, options=self.nova_options)
        )
        return host

    def boot(self, name, network, host=None, **fields):
        self.ports[name] = self.neutron.create_port(network_id=network.id, **fields)
        return self.boot_on_port(name, host)

    def boot_on_port(self, name, host=None):
        register(self.cloud, *self.computes)
        self.resolve_underlay()
        self.servers.append(Server(self.cloud, name, self.ports[name].id, host))
        return self.servers[-1]

    def address_of(self, name):
        # A port on a routed network gets its address only once it is bound.
        return self.neutron.get_port(self.ports[name].id).fixed_ips[0]["ip_address"]

    def expect_events(self, name, *expected):
        """Since the last call, Nova has heard these of the port, in any order, and no others."""

        def new():
            return self.cloud.events(self.ports[name].id)[self._events_seen[name] :]

        self.eventually(f"the events {expected}", lambda: len(new()) >= len(expected))
        assert sorted(new()) == sorted(expected)
        self._events_seen[name] += len(expected)
