"""What the agent made or started is checked for working, not only for existing."""

import json
import os
import signal
import socket
import sys

import pytest

from dpagent.lab.waiting import wait_for
from tests.functional import test_routers as routers
from tests.functional.base import Scenario
from tests.functional.routing import FLOATING_A, WORLD, Routing, seen_as

SERVERS = {"n1": "198.18.1.2", "n2": "198.18.2.2"}


class TestNamespaceHealth(Routing, Scenario):
    advert_to = routers.TestRouters.advert_to

    def plan(self):
        self.plan_site()
        for name, address in SERVERS.items():
            self.client.model["networks"][name]["subnets"][f"{name}-0"]["dhcp_servers"] = {"h1": address}
        self.client.create_subnet("n1", "2001:db8:1::/64", gateway_ip="2001:db8:1::1")
        self.router["interfaces"].append("n1-1")
        self.router["floating_ips"] = {FLOATING_A: "a"}

    def radvd_pids(self):
        return self.host.attempt("pgrep", "radvd").stdout.split()

    def troubles(self):
        status = self.host.agent.status()
        return {
            each["id"]: each["reason"] for each in status["segments"] + status["routers"] if each["reason"]
        }

    @pytest.mark.long
    def test_frozen_daemons_and_broken_namespaces_are_reported_and_then_mended(self):
        self.plan()
        self.client.create_network("n3", "local")
        self.client.create_subnet("n3", "2001:db8:3::/64", dhcp_servers={"h1": "2001:db8:3::2"})
        for name in ("rules", "unsaved", "sound"):
            self.client.create_router(name, "h1")
        (obstacle := self.host.state_path / "routers/unsaved/applied.json").mkdir(parents=True)
        a, _, c, world = self.boot_site()
        servers, radvd = self.host.dnsmasq_pids(), self.radvd_pids()
        self.host.run("kill", "-STOP", *servers["n1"], *servers["n3"], *radvd)
        self.host.run("ip", "-netns", "qdhcp-n2", "link", "set", "eth0", "down")
        self.in_router("ip", "address", "flush", "to", FLOATING_A)
        self.in_router("nft", "flush", "ruleset", router="rules")
        expected = {
            "n1": "dnsmasq does not answer",
            "n2": "device eth0 is down",
            "n3": "dnsmasq does not answer",
            "r": f"radvd does not answer; address {FLOATING_A}/32 on qg-",
            "rules": "table dpagent was changed",
            "unsaved": "its state can't be saved",
        }
        seen = set()

        def all_were_reported():
            troubles = self.troubles()
            assert "sound" not in troubles
            seen.update(name for name, words in expected.items() if words in troubles.get(name, ""))
            return seen == expected.keys()

        wait_for("the reports", all_were_reported, 90, 0.5)
        obstacle.rmdir()
        wait_for("the repairs", lambda: not self.troubles(), 90, 0.5)
        assert self.host.agent.command("verify").returncode == 0
        assert (a.lease()["serverid"], c.lease()["serverid"]) == tuple(SERVERS.values())
        assert self.advert_to(a)
        assert obstacle.is_file()
        assert seen_as(world, a, FLOATING_A) == WORLD
        now = self.host.dnsmasq_pids()
        assert [name for name in sorted(servers) if now[name] == servers[name]] == ["n2"]
        assert not set(radvd) & set(self.radvd_pids())

    def test_a_worker_is_not_taken_for_its_dead_server_and_verify_replaces_a_frozen_one(self):
        self.plan()
        a, _, c, _ = self.boot_site()
        [server], [frozen] = (self.host.dnsmasq_pids()[name] for name in SERVERS)
        with a.open_socket(socket.AF_INET, socket.SOCK_STREAM) as held:
            held.connect((SERVERS["n1"], 53))
            old = wait_for("a worker", lambda: len(pids := self.host.dnsmasq_pids()["n1"]) == 2 and pids)
            self.host.run("kill", "-KILL", server)
            wait_for("a new server", lambda: set(self.host.dnsmasq_pids().get("n1", ())) - set(old), 60)
            assert a.lease()["ip"] == a.address
        self.host.run("kill", "-STOP", frozen)
        report = json.loads(self.host.agent.command("verify", "--repair", "--json").stdout)
        assert report["differences"] == []
        assert frozen not in self.host.dnsmasq_pids()["n2"]
        assert c.lease()["ip"] == c.address

    def test_a_change_that_waits_for_a_frozen_helper_says_so(self):
        self.plan()
        *_, world = self.boot_site()
        helper = int(self.host.agent.processes()[1].name)
        os.kill(helper, signal.SIGSTOP)
        assert "privileged helper does not answer" in self.host.agent.command("verify").stdout
        self.router["floating_ips"] = {}
        self.client.model["networks"]["n1"]["mtu"] = 1400
        self.lab.write_model(self.client.text())
        assert "privileged helper does not answer" in self.await_router("error")["reason"]
        assert "privileged helper does not answer" in self.segment_status(self.host, "n1")["reason"]
        os.kill(helper, signal.SIGCONT)
        self.converge()
        assert self.troubles() == {}
        assert not world.reaches(FLOATING_A, seconds=0)

    def test_every_kind_of_edit_changes_the_fingerprint_and_a_daemons_address_is_left_alone(self):
        host = self.create_host()
        script = f"""
import subprocess
from pathlib import Path
from dpagent.host.namespace import Device, Namespace, NamespaceSpec
from dpagent.privileged import context, inspection, router
context.cfg.CONF([])
context.cfg.CONF.set_override("state_path", "{host.state_path}")
context.start_helper("", [])
namespace, device = Namespace(router.KIND, "r", Path("{host.state_path}")), "qr-00000000000"
spec = NamespaceSpec(
    (Device(device, "06:00:00:00:00:01", 1500),),
    {{device: ["198.18.0.1/24"]}},
    {{}},
    {{device: ["198.18.0.2/32", "198.18.0.3/32"]}},
)
namespace.create()
namespace.set_network(spec)
for edit in (
    f"ip address add 198.18.0.2/32 dev {{device}}",
    f"ip address add 2001:db8::1/64 dev {{device}} nodad",
    "ip route add 192.0.2.0/24 via 198.18.0.9",
    "ip route add 2001:db8:1::/64 via 2001:db8::9",
    f"ip link set {{device}} mtu 1400",
    f"ip link set {{device}} address 06:00:00:00:00:02",
    "sysctl -q net.ipv6.conf.all.forwarding=0",
    "nft add table inet theirs",
    "ip link set lo down",
):
    before = inspection.fingerprints(["qrouter-r"])
    subprocess.run(f"ip netns exec qrouter-r {{edit}}".split(), check=True)
    assert inspection.fingerprints(["qrouter-r"]) != before, edit
namespace.create()
namespace.set_network(spec)
assert list(namespace.differences(with_extras=True)) == []
"""
        host.run(sys.executable, "-c", script)
        addresses = host.run("ip", "-netns", "qrouter-r", "-brief", "address")
        assert [each in addresses for each in ("198.18.0.2/", "198.18.0.3/", "2001:db8::1/")] == [
            True,
            False,
            False,
        ]
