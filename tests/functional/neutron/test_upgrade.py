"""A host that a release wired under Neutron, and the files that it left, under today's agent."""

import json

import pytest

from dpagent.lab.daemon import COMMAND
from tests.functional.frames import udp
from tests.functional.neutron.test_routers import RouterScenario
from tests.functional.routing import WORLD, Session, seen_as
from tests.functional.test_upgrade import upgrade
from tests.releases import RELEASES, Record, program_of


@pytest.mark.parametrize("release", RELEASES)
class TestUpgrade(RouterScenario):
    def check_the_site(self, a, b, world, floating_address):
        assert a.lease()["ip"] == a.address
        assert seen_as(a, world) == floating_address
        assert seen_as(world, a, floating_address, seconds=1) is TimeoutError
        copies = self.copies(a, udp(a, b))
        assert [frame[15] >> 2 for frame in copies["b"]] == [10]
        assert "ids" in copies

    def test_live_host_loses_no_packet_or_connection(self, release):
        self.program = program_of(release)
        self.lab.write_model("version: 1\nextensions: {}")
        host = self.host = self.add_router_host("qos", "mirror", model_file=self.lab.model_file)
        self.program = COMMAND
        self.add_external_network()
        network = self.add_network(dhcp_on=host)
        self.add_router(host, network)
        policy = self.neutron.create_qos_policy(name="marked")
        rule = {"dscp_marking_rule": {"dscp_mark": 10}}
        self.cloud.api("POST", f"/qos/policies/{policy.id}/dscp_marking_rules", rule)
        a = self.add_server("a", network, host, lease=True, qos_policy_id=policy.id)
        b = self.add_server("b", network, host)
        self.add_server("ids", self.add_network(), host, is_port_security_enabled=False)
        remote = self.add_server("r", network, self.add_host(tunnels=True, dhcp=False))
        tap = {"ports": [self.ports["a"].id], "to": self.ports["ids"].id}
        self.lab.write_model(json.dumps({"version": 1, "extensions": {"mirror": {"taps": {"t": tap}}}}))
        self.await_floating_ip(floating := self.add_floating_ip("a"), "ACTIVE")
        world = self.create_outsider(host, "br-p1", "world", WORLD)
        host.agent.converge()
        self.check_the_site(a, b, world, floating.floating_ip_address)
        Record(release, "neutron-state").keep_state(host.state_path)
        Record(release, "neutron-guests.txt").keep_lines(
            lambda: (f"{name} {self.ports[name].id}" for name in ("a", "b", "ids"))
        )

        revisions = {port.id: port.revision_number for port in self.neutron.ports()}
        with Session(a, world) as outward, Session(remote, a) as inward, remote.pinging(a) as stream:
            upgrade(host)
            self.await_connection(host)
            assert host.agent.converge()["warnings"] == []
            assert outward.carries(back_first=True)
            assert inward.carries(back_first=True)
        assert stream.lost == 0
        self.check_the_site(a, b, world, floating.floating_ip_address)
        assert {port.id: port.revision_number for port in self.neutron.ports()} == revisions

    def test_its_state_folder_brings_a_site_back_with_no_broker_and_no_model_file(self, release):
        host = self.add_host(start=False, tunnels=True, physnets=["p1"])
        Record(release, "neutron-state").restore_state(host.state_path)
        cloud = json.loads((host.state_path / "last-good-cloud").read_text())["model"]
        host.agent.options["DEFAULT"] |= {
            "host": cloud["host"],
            "services": "l2,dhcp,l3",
            "model_file": host.folder / "absent.yaml",
        }
        self.switch_on(host, "qos", "mirror")
        host.ip("link set management down")
        host.agent.start()
        self.eventually("the bridge", lambda: "br-int" in host.switch.bridges())
        for name, port_id in map(
            str.split, Record(release, "neutron-guests.txt").path.read_text().splitlines()
        ):
            guest = self.guests[name] = host.add_guest(name, cloud["ports"][port_id]["mac_address"])
            guest.configure(f"{cloud['ports'][port_id]['fixed_ips'][0][0]}/24")
            host.plug(guest.tap, port_id)
        [router] = cloud["routers"].values()
        world = self.create_outsider(host, "br-p1", "world", WORLD)
        self.await_extension(host, "mirror", "active")
        self.eventually(
            "the router", lambda: [each["state"] for each in host.agent.status()["routers"]] == ["active"]
        )
        self.check_the_site(self.guests["a"], self.guests["b"], world, router["floating_ips"][0][1])
