"""Random changes mixed with faults, on two hosts that have everything switched on."""

import signal
from ipaddress import IPv4Address

import pytest

from dpagent.lab.waiting import wait_for
from dpagent.ovs import appctl
from tests.functional.client import egress, ingress
from tests.functional.extensions.base import ExtensionScenario
from tests.functional.failover import OUTSIDE, UNDERLAY, Failover
from tests.functional.faults import FORBIDDEN_PORT, Faults
from tests.functional.routing import FLOATING_A, FLOATING_B, Routing, Session

EXTENSIONS = "qos", "mirror", "fwaas", "port_forwarding"
CHURN = [f"x{number}" for number in range(6)]
CROWD = [str(IPv4Address("198.19.0.0") + number) for number in range(4000)]


def pytest_generate_tests(metafunc):
    # Forty runs of five bursts are a thousand faults.
    runs = 40 if metafunc.cls is TestChaos else 10
    metafunc.parametrize("seed", range(runs if metafunc.config.getoption("long") else 1))


class TestChaos(Faults, Routing, ExtensionScenario):
    def build(self, seed):
        self.prepare(seed)
        self.plan_site(c_host="h2")
        self.hosts = list(self.lab.hosts.values())
        for host in self.hosts:
            self.switch_on(host, *EXTENSIONS)
            self.give_a_small_disk(host)
        networks = self.client.model["networks"]
        networks["n1"]["subnets"]["n1-0"]["dhcp_servers"] = {"h1": "198.18.1.2"}
        networks["n2"]["subnets"]["n2-0"]["dhcp_servers"] = {"h2": "198.18.2.2"}
        self.crowd = self.client.create_address_group("crowd")["addresses"]
        self.client.create_security_group(
            "steady", egress(), ingress("icmp"), ingress("tcp", 1000, remote_address_group="crowd")
        )
        self.client.create_security_group("churning", egress())
        for name in "abc":
            self.client.port(name)["security_groups"] = ["steady"]
        self.cables = {
            (name, host.name): host.add_guest(name, "02:00:00:00:00:01").tap
            for name in CHURN
            for host in self.hosts
        }
        return self.boot_site()

    def change(self):
        chance, model = self.chance, self.client.model
        name, host = chance.choice(CHURN), chance.choice(self.hosts)
        match chance.randrange(6):
            case 0 | 1:
                number = 2 if host.name == "h2" else chance.choice([1, 2])
                groups = chance.choice([None, ["churning"], ["churning", "steady"]])
                self.client.create_port(
                    name,
                    f"n{number}",
                    host.name,
                    f"198.18.{number}.{100 + CHURN.index(name)}",
                    security_groups=groups,
                )
            case 2:
                model["ports"].pop(name, None)
            case 3:
                rules = [
                    ingress(
                        "tcp", chance.randrange(1, 100), remote_group=chance.choice(["steady", "churning"])
                    )
                    for _ in range(chance.randrange(4))
                ]
                self.client.create_security_group("churning", egress(), *rules)
            case _:
                tap = self.cables[name, host.name]
                host.unplug(tap) if tap in host.switch.vsctl("list-ports", "br-int").split() else host.plug(
                    tap, name
                )
        existing = [each for each in CHURN if each in model["ports"]]
        some = chance.sample(existing, min(len(existing), chance.randrange(3)))
        self.router["floating_ips"] = dict(zip((FLOATING_A, FLOATING_B), some, strict=False))
        self.set_section(
            "qos", {"policies": {"p": {"ports": some, "egress_kbps": chance.choice([1000, 2000])}}}
        )
        self.set_section("mirror", {"taps": {to: {"ports": some[:1], "to": to} for to in some[1:]}})
        rules = [
            {"action": "deny", "protocol": "tcp", "destination_port": chance.randrange(1, 4)},
            {"action": "allow"},
        ]
        self.set_section("fwaas", {"groups": {"g": {"routers": "r", "rules": rules}}})
        self.lab.write_model(self.client.text())

    def gentle_faults(self):
        return [*super().gentle_faults(), self.kill_agent_in_a_commit]

    def kill_agent_in_a_commit(self, host):
        """The switch has had part of a large bundle. It must end with all of it or none."""
        wait_for("the agent", lambda: host.agent.command("status", "--wait", 30).returncode == 0, 90)
        self.crowd[:] = CROWD
        with appctl.connected(host.switch.folder, None) as run:

            def received():
                return int(run("coverage/read-counter", "ofproto_recv_openflow"))

            before = received()
            self.lab.write_model(self.client.text())
            wait_for("the bundle to begin", lambda: received() > before + 200, 60, pause=0)
            host.agent.stop(signal.SIGKILL)
        installed = sum("nw_src=198.19." in flow for flow in host.switch.flows("br-int"))
        print("killed", "after" if installed else "within", "the commit")
        assert installed in (0, len(CROWD))
        self.crowd.clear()
        self.lab.write_model(self.client.text())
        host.agent.start()

    @pytest.mark.timeout(900)
    def test_nothing_forbidden_passes_and_the_host_ends_as_if_built_afresh(self, seed, request):
        a, b, c, world = self.build(seed)

        def allow():
            self.client.model["security_groups"]["steady"]["rules"].append(ingress("udp", FORBIDDEN_PORT))
            self.apply()

        with self.probing_in_vain(a, b, allow):
            for number in range(5 if request.config.getoption("long") else 3):
                # Not through a tunnel: the userspace switch may drop such a packet as any port is added.
                self.burst(number, (a, b), (a, world))
                assert a.reaches(c)


class TestHaChaos(Faults, Failover, ExtensionScenario):
    def change(self):
        self.router["floating_ips"] = {FLOATING_A: "a"} if self.chance.randrange(2) else {}
        self.router["routes"] = [{"destination": "192.0.2.128/25", "nexthop": "198.18.1.11"}][
            : self.chance.randrange(2)
        ]
        self.lab.write_model(self.client.text())

    def fail_over(self, host):
        host.agent.command("failover", "--all")

    def split(self, host):
        with self.cut(host, *self.chance.choice([[UNDERLAY], [UNDERLAY, OUTSIDE]])):
            wait_for("two masters", lambda: self.holders(self.hosts) == self.hosts, 60)

    def kill_keepalived(self, host):
        pids = self.daemons(host, "keepalived")
        host.attempt("kill", "-KILL", *self.chance.choice([pids, pids[:1], pids[1:]]))

    def kill_conntrackd(self, host):
        host.attempt("kill", "-KILL", *self.daemons(host, "conntrackd"))

    @pytest.mark.long
    @pytest.mark.timeout(900)
    def test_one_master_remains_and_an_open_connection_outlives_it_all(self, seed):
        self.prepare(seed)
        self.plan_ha_site()
        _, b, world = self.boot_ha_site()
        faults = [self.fail_over, self.split, self.kill_keepalived, self.kill_conntrackd, self.kill_agent]
        with Session(b, world) as session:
            for fault in self.chance.sample(faults, len(faults)):
                for host in self.await_roles(self.hosts):
                    self.await_copies(host, 1)
                self.change()
                host = self.chance.choice(self.hosts)
                print("fault:", fault.__name__, host.name)
                fault(host)
                for each in self.hosts:
                    self.await_mending(each)
                assert session.carries(60)
        master, _ = self.await_roles(self.hosts)
        assert self.holders(self.hosts) == [master]
        assert b.reaches(world)
        assert [host.agent.kill_and_restart()["flow_mods_sent"] for host in self.hosts] == [0, 0]
