"""Random changes mixed with faults, on two hosts that have everything switched on."""

import contextlib
import os
import random
import signal
import socket
import subprocess
import time
from pathlib import Path

import pytest

from dpagent.lab.waiting import wait_for
from tests.functional.client import egress, ingress
from tests.functional.extensions.base import ExtensionScenario
from tests.functional.routing import FLOATING_A, FLOATING_B, Routing

EXTENSIONS = "qos", "mirror", "fwaas", "port_forwarding"
CHURN = [f"x{number}" for number in range(6)]
FORBIDDEN_PORT = 666
FAULTS_IN_A_BURST = 5


def pytest_generate_tests(metafunc):
    # Forty runs of five bursts are a thousand faults.
    metafunc.parametrize("seed", range(40 if metafunc.config.getoption("long") else 1))


class Chaos(Routing, ExtensionScenario):
    def build(self, seed):
        self.chance = random.Random(seed)
        self.plan_site(c_host="h2")
        self.hosts = list(self.lab.hosts.values())
        for host in self.hosts:
            self.switch_on(host, *EXTENSIONS)
            host.state_path.mkdir()
            host.run("mount", "-t", "tmpfs", "-o", "size=2m,mode=755", "tmpfs", host.state_path)
        networks = self.client.model["networks"]
        networks["n1"]["subnets"]["n1-0"]["dhcp_servers"] = {"h1": "198.18.1.2"}
        networks["n2"]["subnets"]["n2-0"]["dhcp_servers"] = {"h2": "198.18.2.2"}
        self.client.create_security_group("steady", egress(), ingress("icmp"))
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

    def kill_agent(self, host):
        # A pause of up to a start's length puts the kill at any point of a start or a commit.
        time.sleep(self.chance.choice([0, 0.005, 0.02, self.chance.random()]))
        host.agent.stop(signal.SIGKILL)
        host.agent.start()

    def kill_helper(self, host):
        host.agent.converge()
        pid = host.agent.process.pid
        os.kill(int(Path(f"/proc/{pid}/task/{pid}/children").read_text()), signal.SIGKILL)
        assert host.agent.process.wait(60) == 1
        host.agent.start()

    def kill_dnsmasq(self, host):
        for pids in host.dnsmasq_pids().values():
            host.attempt("kill", "-KILL", pids[0])

    def restart_database(self, host):
        host.switch.restart("ovsdb-server")

    def fill_disk(self, host):
        host.attempt("dd", "if=/dev/zero", f"of={host.state_path}/filler", "bs=4k", "count=1000")

    def corrupt_saved_state(self, host):
        folder = host.path(str(host.state_path))
        for path in [*folder.glob("last-good-model"), *folder.glob("*/*/*.json")]:
            with contextlib.suppress(OSError), path.open("r+b") as file:
                file.write(self.chance.randbytes(8))
        self.kill_agent(host)

    def restart_switch(self, host):
        host.switch.restart("ovs-vswitchd")
        if "local_ip" in host.agent.options["ovs"]:
            host.add_address("br-underlay", f"{host.agent.options['ovs']['local_ip']}/24")

    def edit_flows(self, host):
        edits = (
            ["del-flows", "br-int"],
            ["del-flows", "br-tun"],
            ["mod-flows", "br-int", "table=0,actions=drop"],
            ["del-meters", "br-int"],
        )
        host.switch.ofctl(*self.chance.choice(edits))

    def snapshot(self, host):
        """All that must not depend on history."""
        status = host.agent.status()
        dhcp = {
            str(path.relative_to(host.path(str(host.state_path)))): sorted(path.read_text().splitlines())
            for path in host.path(str(host.state_path)).glob("dhcp-segments/*/[ho]*s")
        }
        rules = (
            sorted(self.in_router("nft", "list", "ruleset").split("table ")) if host is self.host else None
        )
        return (
            [(port["id"], port["state"]) for port in status["ports"]],
            status["routers"],
            host.namespaces(),
            dhcp,
            rules,
        )

    def settle(self):
        for host in self.hosts:
            host.run("rm", "-f", host.state_path / "filler")
        for host in self.hosts:
            wait_for(
                "all to be mended", lambda host=host: host.agent.command("verify").returncode == 0, 90, 0.3
            )

    def assert_equals_a_fresh_build(self):
        """A new process compiles the model from nothing, and must find nothing to change."""
        for host in self.hosts:
            before = self.snapshot(host), self.switch_state(host)
            assert host.agent.kill_and_restart()["flow_mods_sent"] == 0
            assert (self.snapshot(host), self.switch_state(host)) == before


class TestChaos(Chaos):
    @pytest.mark.timeout(900)
    def test_nothing_forbidden_passes_and_the_host_ends_as_if_built_afresh(self, seed, request):
        a, b, c, world = self.build(seed)
        gentle = [
            self.kill_agent,
            self.kill_agent,
            self.kill_helper,
            self.kill_dnsmasq,
            self.restart_database,
            self.fill_disk,
            self.corrupt_saved_state,
        ]
        bursts = 5 if request.config.getoption("long") else 3
        probing = f"while :; do echo forbidden >/dev/udp/{b.address}/{FORBIDDEN_PORT}; sleep 0.02; done"
        prober = a.spawn("timeout", 900, "bash", "-c", probing, output=subprocess.DEVNULL)
        with b.open_socket(socket.AF_INET, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK) as listener:
            listener.bind(("", FORBIDDEN_PORT))
            for burst in range(bursts):
                # A dead switch carries nothing, and edited flows take a moment to mend.
                is_rough = burst % 2
                self.resolve_underlay()
                # Not through a tunnel: the userspace switch may drop such a packet as any port is added.
                with contextlib.nullcontext() if is_rough else a.pinging(world) as stream:
                    for _ in range(FAULTS_IN_A_BURST):
                        self.change()
                        fault = self.chance.choice(
                            gentle + [self.restart_switch, self.edit_flows] * 4 * is_rough
                        )
                        print(burst, fault.__name__, (host := self.chance.choice(self.hosts)).name)
                        fault(host)
                        self.change()
                    self.settle()
                assert is_rough or stream.lost == 0
                self.assert_equals_a_fresh_build()
                assert a.reaches(c)
            assert prober.poll() is None
            with pytest.raises(BlockingIOError):
                listener.recv(100)
            self.client.model["security_groups"]["steady"]["rules"].append(ingress("udp", FORBIDDEN_PORT))
            self.apply()
            listener.settimeout(30)
            assert listener.recv(100) == b"forbidden\n"
