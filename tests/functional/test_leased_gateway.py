"""A router whose gateway leases its address from a provider's DHCP server."""

import json
import platform
import re
import signal
from pathlib import Path

import pytest

from dpagent.lab.waiting import wait_for
from tests.functional.base import Scenario
from tests.functional.routing import WORLD, Routing, Session, seen_as

FIRST, SECOND, FAR = "203.0.113.50", "203.0.113.60", "192.0.2.9"


class TestLeasedGateway(Routing, Scenario):
    provider = None

    def build(self):
        self.plan_site()
        self.client.model["networks"]["wan"]["subnets"].clear()
        self.router["external_gateway"] = {"network": "wan", "dhcp": True}
        self.host.agent.options["agent"]["extensions"] = "port_forwarding"
        rule = {"router": "r", "protocol": "tcp", "external_port": 2222, "port": "a", "internal_port": 22}
        self.client.model["extensions"] = {"port_forwarding": {"rules": {"ssh": rule}}}
        a, _, c, self.world = self.boot_site()
        self.world.configure(f"{FAR}/32")
        return a, c, self.world

    def offer(self, address, *options):
        """Start the provider's server anew, with this one address to give."""
        self.stop_provider()
        self.provider = self.world.spawn(
            *("dnsmasq", "--no-daemon", "--conf-file=/dev/null", "--port=0", "--leasefile-ro", "--no-ping"),
            *("--dhcp-authoritative", f"--dhcp-range={address},{address},255.255.255.0,2m", *options),
        )
        assert any("DHCP, IP range" in line for line in self.provider.stdout)

    def stop_provider(self):
        if self.provider:
            self.provider.send_signal(signal.SIGKILL)
            self.provider.wait()

    def clients(self):
        return self.host.attempt("pgrep", "--exact", "udhcpc").stdout.split()

    def renew(self):
        self.host.run("kill", "-USR1", *self.clients())

    def addresses(self):
        devices = json.loads(self.in_router("ip", "-4", "-json", "address"))
        outside = (each for each in devices if each["ifname"].startswith("qg-"))
        return [info["local"] for each in outside for info in each["addr_info"]]

    def await_address(self, address):
        wait_for(f"the address {address}", lambda: self.addresses() == [address], 60)
        self.converge()
        return self.await_router("active")

    def test_nat_follows_the_lease_and_a_harmful_one_is_refused(self):
        resolver, name = Path("/etc/resolv.conf").read_bytes(), platform.node()
        a, c, world = self.build()
        status = self.router_status()
        assert (status["state"], status["lease"]) == ("waiting", None)
        assert "its gateway has no address: no DHCP server" in status["reason"]
        assert a.reaches(c)

        marker = self.lab.folder / "injected"
        hostile = f"$(touch {marker});`touch {marker}`"
        self.offer(
            FIRST,
            *(f"--dhcp-option-force={code},{hostile}" for code in (12, 15, 67)),
            "--dhcp-option-force=6,192.0.2.53",
            f"--dhcp-option-force=121,198.18.2.13/32,{WORLD}",
        )
        lease = self.await_address(FIRST)["lease"]
        assert (lease["address"], lease["router"], lease["server"]) == (f"{FIRST}/24", WORLD, WORLD)
        assert f"{FIRST}/24" in self.host.agent.command("status").stdout
        assert seen_as(a, world, FAR) == FIRST
        assert seen_as(world, a, FIRST, 2222, 22) == WORLD
        assert a.reaches(c)
        assert not marker.exists()
        assert (Path("/etc/resolv.conf").read_bytes(), platform.node()) == (resolver, name)
        [client] = self.clients()
        facts = dict(re.findall(r"(\w+):\s+(\w+)", self.host.path(f"/proc/{client}/status").read_text()))
        assert facts["Uid"] != "0"
        # Raw sockets and low ports.
        assert (int(facts["CapBnd"], 16), facts["NoNewPrivs"]) == (1 << 13 | 1 << 10, "1")

        # With the provider's server away, the lease outlives the agent and then the client.
        self.stop_provider()
        with Session(a, world, FAR) as session, a.pinging(FAR) as stream:
            self.host.agent.kill_and_restart()
            assert self.clients() == [client]
            self.host.run("kill", "-KILL", client)
            wait_for("a new client", lambda: self.clients() not in ([], [client]))
            self.converge()
            assert session.carries()
        assert stream.lost == 0
        assert self.host.agent.command("verify").returncode == 0

        self.offer(SECOND)
        self.await_address(SECOND)
        assert seen_as(a, world, FAR) == SECOND
        assert seen_as(world, a, SECOND, 2222, 22) == WORLD
        assert FIRST not in self.in_router("cat", "/proc/net/nf_conntrack")

        # The provider revokes the lease, and offers one within the site's own subnet.
        world.ip(
            "address flush dev eth0",
            "address add 198.18.2.254/24 dev eth0",
            f"address add {WORLD}/24 dev eth0",
        )
        self.offer("198.18.2.77")
        self.renew()
        assert "overlaps the router's subnet 198.18.2.0/24" in self.await_router("error")["reason"]
        self.converge()
        assert self.addresses() == []
        assert a.reaches(c)

        self.router["external_gateway"]["mac_address"] = "02:00:00:00:01:01"
        self.offer(FIRST, "--dhcp-host=02:00:00:00:01:01," + SECOND)
        self.apply()
        self.await_address(SECOND)

        self.client.create_subnet("wan", "203.0.113.0/24", gateway_ip=WORLD)
        self.router["external_gateway"] = {"network": "wan", "fixed_ips": [FIRST]}
        self.apply()
        assert (self.clients(), self.addresses()) == ([], [FIRST])
        assert seen_as(world, a, FIRST, 2222, 22) == WORLD

    @pytest.mark.long
    def test_a_lease_is_renewed_with_no_agent_and_ends_with_no_provider(self):
        a, _, world = self.build()
        self.offer(FIRST, "--dhcp-option=option:netmask,255.255.255.255")
        assert self.await_address(FIRST)["lease"]["address"] == f"{FIRST}/32"
        assert seen_as(a, world, FAR) == FIRST
        note = self.host.state_path / "routers/r/lease"
        self.host.agent.stop()
        first = note.read_text()
        wait_for("a renewal", lambda: note.read_text() != first, 120)
        self.stop_provider()
        self.host.agent.start()
        self.converge()
        assert self.addresses() == [FIRST]
        wait_for("the lease to end", lambda: not self.addresses(), 180, pause=1)
        assert "has ended" in self.router_status()["reason"]

        self.offer(SECOND)
        self.await_address(SECOND)
        self.host.run("kill", "-STOP", *(frozen := self.clients()))
        wait_for("a new client", lambda: self.clients() not in ([], frozen), 90, pause=1)
        self.host.agent.stop()
        assert self.host.agent.command("cleanup").returncode == 0
        assert (self.clients(), self.host.namespaces()) == ([], [])
