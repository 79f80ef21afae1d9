"""A host that a release wired, and the files that it left, under today's agent."""

import json
import re

import pytest
from scapy.layers.inet import IP

from dpagent.lab.daemon import COMMAND
from dpagent.lab.waiting import wait_for
from tests.functional.client import egress, ingress
from tests.functional.extensions.base import ExtensionScenario
from tests.functional.extensions.chaining import Chaining
from tests.functional.extensions.evpn import PLC_MAC, VNI, Evpn
from tests.functional.frames import udp
from tests.functional.routing import FLOATING_A, GATEWAY, Routing, Session, seen_as
from tests.releases import RELEASES, Record, program_of

EXTENSIONS = "qos", "mirror", "sfc", "bgpvpn", "fwaas", "port_forwarding"
METRICS_PORT = 9777
PLC = "198.18.1.50"


def key_paths(value, path):
    if isinstance(value, dict):
        for key, inner in value.items():
            yield f"{path} .{key}"
            yield from key_paths(inner, f"{path} .{key}")
    elif isinstance(value, list):
        for inner in value:
            yield from key_paths(inner, f"{path}[]")


def upgrade(host):
    assert host.agent.stop() == 0
    host.agent.program = COMMAND
    host.agent.start()
    return host.agent.converge()


@pytest.mark.parametrize("release", RELEASES)
class TestUpgrade(Chaining, Evpn, Routing, ExtensionScenario):
    def plan_everything(self):
        self.plan_site(c_host="h2")
        self.switch_on(self.host, *EXTENSIONS)
        self.host.agent.options["metrics"] = {"listen_port": METRICS_PORT}
        self.client.model["networks"]["n1"]["subnets"]["n1-0"]["dhcp_servers"] = {"h1": "198.18.1.2"}
        self.client.create_subnet("n1", "2001:db8::/64", gateway_ip="2001:db8::1", ipv6_address_mode="slaac")
        self.router["interfaces"].append("n1-1")
        self.router["floating_ips"] = {FLOATING_A: "b"}
        # With no rule for what b sends, only its tracked connections let its replies out.
        self.client.create_security_group("server", ingress("tcp", 5000), ingress("icmp"))
        self.client.create_security_group("client", egress(), ingress("tcp", 22))
        self.client.port("a")["security_groups"] = ["client"]
        self.client.port("b")["security_groups"] = ["server"]
        self.client.create_port("ids", "n2", "h1", port_security_enabled=False)
        self.set_section("qos", {"policies": {"p": {"ports": "a", "dscp_mark": 10, "egress_kbps": 10000}}})
        self.set_section("mirror", {"taps": {"t": {"ports": "a", "to": "ids"}}})
        classifier = {"source_port": "a", "protocol": "tcp", "destination_port": 8080}
        chain = {"classifier": classifier, "hops": [self.plan_wire("wire", "h1", "n1")]}
        self.set_section("sfc", {"chains": {"c": chain}})
        self.plan_vpn("n1")
        rules = [{"action": "reject", "protocol": "tcp", "destination_port": 25}, {"action": "allow"}]
        self.set_section("fwaas", {"groups": {"g": {"routers": "r", "rules": rules}}})
        ssh = {"external_ip": GATEWAY, "protocol": "tcp", "external_port": 2222, "internal_port": 22}
        self.set_section("port_forwarding", {"rules": {"ssh": ssh | {"router": "r", "port": "a"}}})

    def check_the_site(self, a, b, world):
        assert a.lease()["ip"] == "198.18.1.11"
        assert seen_as(a, world) == GATEWAY
        assert seen_as(world, b, FLOATING_A) == seen_as(world, a, GATEWAY, 2222, 22) == world.address
        assert seen_as(a, world, port=25) is ConnectionRefusedError
        copies = self.copies(a, udp(a, b))
        assert list(copies) == ["ids"]
        assert IP(copies["ids"][0][14:]).tos >> 2 == 10

    def offered_keys(self):
        model = self.lab.model_file
        for command in (
            ["status"],
            ["status", "b"],
            ["flows"],
            ["topology"],
            ["trace", "--from", "a", "--to", "b", "--tcp", "5000"],
            ["verify"],
            ["doctor"],
            ["check", model],
            ["plan", self.lab.folder / "empty.yaml"],
        ):
            name = " ".join(word for word in command if isinstance(word, str))
            yield from key_paths(json.loads(self.host.agent.command(*command, "--json").stdout), name)
        page = self.host.run("busybox", "wget", "-qO-", f"http://127.0.0.1:{METRICS_PORT}/metrics")
        yield from (f"metric {name}" for name in re.findall(r"(?m)^# TYPE (dpagent_.*)", page))

    def test_live_host_loses_no_packet_connection_or_json_key(self, release):
        self.program = program_of(release)
        self.plan_everything()
        (self.lab.folder / "empty.yaml").write_text("version: 1\nnetworks: {}\n")
        plc = self.guests["plc"] = self.create_leaf().add_machine("plc", VNI, PLC_MAC, f"{PLC}/24")
        plc.address = PLC
        a, b, c, world = self.boot_site()
        self.boot_wire("wire")
        self.boot("ids")
        self.await_ping(a, PLC)
        self.check_the_site(a, b, world)
        released_keys = Record(release, "json-keys.txt").keep_lines(self.offered_keys)
        Record(release, "standalone-state").keep_state(self.host.state_path)

        servers = self.host.dnsmasq_pids()
        with (
            Session(world, b, FLOATING_A) as inward,
            Session(a, world) as shared,
            Session(a, world, port=8080) as steered,
            Session(c, b) as routed,
            a.pinging(plc) as into_the_fabric,
            c.pinging(world) as through_a_tunnel,
        ):
            for host in self.lab.hosts.values():
                upgrade(host)
            self.await_extension(self.host, "bgpvpn", "active")
            assert all(each.carries(back_first=True) for each in (inward, shared, steered, routed))
        assert (into_the_fabric.lost, through_a_tunnel.lost) == (0, 0)
        assert self.host.dnsmasq_pids() == servers
        self.check_the_site(a, b, world)
        assert self.host.agent.command("verify").returncode == 0
        assert released_keys - set(self.offered_keys()) == set()

    def test_its_state_folder_brings_a_site_back_with_no_model_file(self, release):
        self.plan_everything()
        Record(release, "standalone-state").restore_state(self.host.state_path)
        self.host.agent.start()
        wait_for("the bridge", lambda: "br-int" in self.host.switch.bridges())
        a, b, _ = (self.create_guest(name) for name in ("a", "b", "ids"))
        b.ip("route add default via 198.18.1.1")
        self.await_extension(self.host, "fwaas", "active")
        self.await_router("active")
        self.check_the_site(a, b, self.create_outsider(self.host, "br-p1", "world", "203.0.113.1"))
        assert not self.lab.model_file.exists()
