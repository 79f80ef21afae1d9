"""Nova and Placement, scheduling by what the hosts' `resource_provider_*` options offer."""

import pytest

from dpagent.common.errors import Failure
from dpagent.lab.compute import register
from tests.nova.base import NovaScenario

EGRESS, INGRESS = "NET_BW_EGR_KILOBIT_PER_SEC", "NET_BW_IGR_KILOBIT_PER_SEC"
PACKETS = "NET_PACKET_RATE_KILOPACKET_PER_SEC"


class TestGuarantees(NovaScenario):
    def usages(self, host):
        """What each of the providers that Neutron has made for the host has given out."""
        providers = self.cloud.placement("GET", "/resource_providers").body["resource_providers"]
        prefix = f"{host.name}:Open vSwitch agent"
        return {
            each["name"].removeprefix(prefix): self.cloud.placement(
                "GET", f"/resource_providers/{each['uuid']}/usages"
            ).body["usages"]
            for each in providers
            if each["name"].startswith(prefix)
        }

    def boot_with(self, name, network, kind, **rule):
        policy = self.neutron.create_qos_policy(name=name)
        path = f"/qos/policies/{policy.id}/minimum_{kind}_rules"
        self.cloud.api("POST", path, {f"minimum_{kind}_rule": rule})
        return self.boot(name, network, qos_policy_id=policy.id)

    def test_guests_go_where_their_minimum_is_left(self):
        wide = self.add_compute(physnets=["p1"], offers={"bandwidths": "br-p1:10000:4000"})
        fast = self.add_compute(
            physnets=["p1"],
            offers={
                "bandwidths": "br-p1:7000:, rp_tunnelled:5000:5000",
                "packet_processing_without_direction": ":100",
                "inventory_defaults": "reserved:1000",
            },
        )
        register(self.cloud, *self.computes)
        unused = {
            wide: {"": {}, ":br-p1": {EGRESS: 0, INGRESS: 0}},
            fast: {"": {PACKETS: 0}, ":br-p1": {EGRESS: 0}, ":rp_tunnelled": {EGRESS: 0, INGRESS: 0}},
        }

        def await_no_usage():
            self.eventually(
                "unused providers", lambda: {host: self.usages(host) for host in unused} == unused
            )

        await_no_usage()
        vlan, overlay = self.add_network("p1", 100), self.add_network(cidr="198.18.1.0/24")
        for name, host, network, kind, rule in (
            ("large", wide, vlan, "bandwidth", {"min_kbps": 8000, "direction": "egress"}),
            ("small", fast, vlan, "bandwidth", {"min_kbps": 4000, "direction": "egress"}),
            ("tunnelled", fast, overlay, "bandwidth", {"min_kbps": 3000, "direction": "ingress"}),
            ("busy", fast, overlay, "packet_rate", {"min_kpps": 60, "direction": "any"}),
        ):
            assert self.boot_with(name, network, kind, **rule).host_name == host.name
            self.await_status(name, "ACTIVE")
        assert self.usages(wide) == {"": {}, ":br-p1": {EGRESS: 8000, INGRESS: 0}}
        assert self.usages(fast) == {
            "": {PACKETS: 60},
            ":br-p1": {EGRESS: 4000},
            ":rp_tunnelled": {EGRESS: 0, INGRESS: 3000},
        }

        # The first would fit but for what is reserved.
        for name, network, kind, rule in (
            ("too-wide", vlan, "bandwidth", {"min_kbps": 2500, "direction": "egress"}),
            ("too-busy", overlay, "packet_rate", {"min_kpps": 60, "direction": "any"}),
        ):
            with pytest.raises(Failure, match="No valid host"):
                self.boot_with(name, network, kind, **rule)
        while self.servers:
            self.servers.pop().delete()
        await_no_usage()
