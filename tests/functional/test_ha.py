"""HA routers from the model file."""

import contextlib
import json
import signal

from dpagent.lab.waiting import wait_for
from tests.functional.extensions.base import ExtensionScenario
from tests.functional.failover import OUTSIDE, Failover
from tests.functional.frames import Tap
from tests.functional.routing import FLOATING_A, FLOATING_B, GATEWAY, WORLD, Session, seen_as


class TestHa(Failover, ExtensionScenario):
    @contextlib.contextmanager
    def sessions(self, a, b, world):
        """Through SNAT, out of a floating IP, and into one."""
        with (
            Session(b, world) as shared,
            Session(a, world) as outward,
            Session(world, a, FLOATING_A) as inward,
        ):
            assert (shared.seen_as, outward.seen_as) == (GATEWAY, FLOATING_A)
            yield shared, outward, inward

    def test_connections_outlive_a_cut_and_the_host_that_returns_takes_nothing(self):
        self.plan_ha_site(3)
        a, b, world = self.boot_ha_site()
        master, *standbys = self.await_roles(self.hosts)
        with self.sessions(a, b, world) as sessions:
            for host in standbys:
                self.await_copies(host, 3)
            with b.pinging(world):
                with self.cut(master):
                    heir, _ = self.await_roles(standbys)
                    assert all(each.carries(20, back_first=True) for each in sessions)
                    wait_for(
                        "it to see that it is alone",
                        lambda: "does not answer" in str(self.router_status(host=master)),
                    )
                assert self.await_roles(self.hosts)[0] is heir
            assert all(each.carries(20) for each in sessions)

    def test_a_standby_is_silent_and_neither_a_new_host_nor_a_restart_costs_a_packet(self):
        self.plan_ha_site(3)
        self.router["hosts"] = ["h2", "h3"]
        self.client.create_subnet(
            "n1", "2001:db8:1::/64", gateway_ip="2001:db8:1::1", ipv6_address_mode="slaac"
        )
        self.router["interfaces"].append("n1-1")
        _, b, world = self.boot_ha_site()
        master, standby = self.await_roles(self.hosts[1:])
        earlier = len(standby.agent.log())
        with b.pinging(world) as pings:
            self.router["hosts"].insert(0, "h1")
            self.apply()
            assert self.await_roles(self.hosts)[0] is master
            plugs = [
                name for name in standby.switch.vsctl("list-ports", "br-int").split() if name.startswith("rt")
            ]
            devices = json.loads(self.in_router("ip", "-json", "link", host=standby))
            shared = {each["address"] for each in devices if each["ifname"].startswith("q")}
            with contextlib.ExitStack() as stack:
                taps = [stack.enter_context(Tap(standby, plug)) for plug in plugs]
                before = [self.daemons(host, "keepalived") for host in self.hosts]
                for host in self.hosts:
                    assert host.agent.kill_and_restart()["flow_mods_sent"] == 0
                    assert self.await_roles(self.hosts)[0] is master
                assert [self.daemons(host, "keepalived") for host in self.hosts] == before
                senders = {frame.src for tap in taps for frame in tap.frames()}
        assert (pings.lost, len(shared), senders & shared) == (0, 2, set())
        assert "is the master" not in self.host.agent.log() + standby.agent.log()[earlier:]

    def test_it_fails_over_with_every_agent_stopped_and_ipv6_follows(self):
        self.plan_ha_site()
        self.client.create_subnet(
            "n1", "2001:db8:1::/64", gateway_ip="2001:db8:1::1", ipv6_address_mode="slaac"
        )
        self.router["interfaces"].append("n1-1")
        self.router["routes"] = [
            {"destination": "192.0.2.128/25", "nexthop": f"198.18.1.{n}"} for n in (11, 12)
        ]
        self.client.port("b")["port_security_enabled"] = False
        _, b, world = self.boot_ha_site()
        master, standby = self.await_roles(self.hosts)
        self.router["floating_ips"][FLOATING_B] = "b"
        self.apply()
        assert world.reaches(FLOATING_B)
        with Session(b, world) as session:
            self.await_copies(standby, 1)
            for host in self.lab.hosts.values():
                host.agent.stop(signal.SIGKILL)
            with self.cut(master):
                wait_for("the takeover", lambda: self.holders([standby]))
                assert session.carries(20)
                assert seen_as(world, b, FLOATING_B) == WORLD
                assert "nexthop via 198.18.1.12" in self.in_router("ip", "route", host=standby)
                b.sysctl("ipv6/conf/eth0/router_solicitations", -1)
                b.ip("link set eth0 down", "link set eth0 up")
                assert b.reaches("2001:db8:1::1", seconds=30)

    def test_a_plain_router_becomes_an_ha_one_and_back_with_its_connections(self):
        self.plan_ha_site()
        placement = {key: self.router.pop(key) for key in ("hosts", "ha_network")}
        self.router["host"] = "h2"
        guests = self.boot_ha_site()
        with self.sessions(*guests) as sessions:
            del self.router["host"]
            self.router |= placement
            self.apply()
            master, standby = self.await_roles(self.hosts)
            assert master.name == "h2"
            assert all(each.carries(20, back_first=True) for each in sessions)
            self.await_copies(standby, 3)

            del self.router["hosts"], self.router["ha_network"]
            self.router["host"] = "h2"
            self.apply()
            assert all(each.carries(20, back_first=True) for each in sessions)
        assert self.router_status(host=master) == {"id": "r", "state": "active", "reason": None}
        assert standby.namespaces() == []
        assert self.daemons(master, "keepalived") == self.daemons(master, "conntrackd") == []

    def test_failover_hands_over_to_a_standby_with_its_rules_and_refuses_without_one(self):
        self.plan_ha_site()
        for host in self.hosts:
            self.switch_on(host, "fwaas")
        rules = [{"action": "reject", "protocol": "tcp", "destination_port": 666}, {"action": "allow"}]
        self.set_section("fwaas", {"groups": {"g": {"routers": "r", "rules": rules}}})
        a, b, world = self.boot_ha_site()
        first, second = self.await_roles(self.hosts)
        assert "not its master" in second.agent.command("failover", "r").stderr
        assert "not on this host" in first.agent.command("failover", "x").stderr
        with self.sessions(a, b, world) as sessions:
            for master, standby, argument in ((first, second, "r"), (second, first, "--all")):
                self.await_copies(standby, 3)
                result = master.agent.command("failover", argument)
                assert (result.returncode, result.stdout) == (0, "router r: handed over\n"), result.stderr
                assert self.await_roles(self.hosts) == [standby, master]
                assert all(each.carries(20) for each in sessions)
                assert seen_as(b, world, port=666) is ConnectionRefusedError
        with self.cut(second, OUTSIDE), b.pinging(world) as pings:
            result = first.agent.command("failover", "r")
        assert (result.returncode, result.stderr, pings.lost) == (
            1,
            "router r: no standby can take over\n",
            0,
        )
        with self.cut(second):
            assert "no standby answers" in first.agent.command("failover", "--all").stderr
            assert self.holders([first])

    def test_a_master_without_the_outside_gives_way_only_to_a_host_that_has_it(self):
        self.plan_ha_site()
        _, b, world = self.boot_ha_site()
        master, standby = self.await_roles(self.hosts)
        with Session(b, world) as session, self.cut(master, OUTSIDE):
            self.await_holder(standby, self.hosts)
            assert session.carries(20)
            assert self.await_roles(self.hosts) == [standby, master]
            with self.cut(standby, OUTSIDE), b.pinging("198.18.1.1") as pings:
                wait_for(
                    "the remark", lambda: "does not answer" in str(self.router_status(host=standby)), 60, 0.2
                )
                assert standby.agent.command("failover", "r").returncode == 1
            assert (self.holders(self.hosts), pings.lost) == ([standby], 0)

    def test_killed_daemons_and_a_deleted_address_are_put_back(self):
        self.plan_ha_site()
        _, b, world = self.boot_ha_site()
        master, _ = self.await_roles(self.hosts)
        for name in ("keepalived", "conntrackd"):
            pids = self.daemons(master, name)
            status = master.run("cat", f"/proc/{pids[0]}/status")
            assert ("Uid:\t65534" in status, "CapBnd:\t0000000000003400" in status) == (True, True)
            master.run("kill", "-KILL", *pids)
            wait_for(
                f"another {name}", lambda name=name, pids=pids: set(self.daemons(master, name)) - set(pids)
            )
        master, standby = self.await_roles(self.hosts)
        with Session(b, world):
            self.await_copies(standby, 1)
        [device] = (name for name in self.router_state(host=master)[1] if name.startswith("qg-"))
        self.in_router("ip", "address", "delete", f"{FLOATING_A}/32", "dev", device, host=master)
        assert (
            f"address {FLOATING_A}/32 on {device} is missing"
            in master.agent.command("verify", "--repair").stdout
        )
        assert world.reaches(FLOATING_A, seconds=30)
