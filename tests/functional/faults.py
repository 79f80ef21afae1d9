"""Bursts of random faults, and what must hold throughout them and after."""

import contextlib
import random
import signal
import socket
import subprocess
import time

import pytest

from dpagent.lab.waiting import wait_for

FAULTS_IN_A_BURST = 5
FORBIDDEN_PORT = 666


class Faults:
    """A mix-in. Its user has `hosts`, makes a random change in `change`, and may extend `heal`."""

    def prepare(self, seed):
        self.chance = random.Random(seed)

    def give_a_small_disk(self, host):
        host.state_path.mkdir()
        host.run("mount", "-t", "tmpfs", "-o", "size=2m,mode=755", "tmpfs", host.state_path)

    def gentle_faults(self):
        """Those that may cost no packet."""
        return [
            self.kill_agent,
            self.kill_helper,
            self.kill_dnsmasq,
            self.restart_database,
            self.fill_disk,
            self.corrupt_saved_state,
        ]

    def kill_agent(self, host):
        # A pause of up to a start's length puts the kill at any point of a start.
        time.sleep(self.chance.choice([0, 0.005, 0.02, self.chance.random()]))
        host.agent.stop(signal.SIGKILL)
        host.agent.start()

    def kill_helper(self, host):
        wait_for("the agent", lambda: host.agent.command("status").returncode == 0, 60)
        assert host.agent.kill_helper() == 1
        host.agent.start()

    def kill_dnsmasq(self, host):
        for pids in host.dnsmasq_pids().values():
            host.attempt("kill", "-KILL", pids[0])

    def restart_database(self, host):
        host.switch.restart("ovsdb-server")

    def fill_disk(self, host):
        host.attempt("dd", "if=/dev/zero", f"of={host.state_path}/filler", "bs=4k", "count=1000")

    def corrupt_saved_state(self, host):
        folder, noise = host.path(str(host.state_path)), self.chance.randbytes(8)
        where = self.chance.choice([0, self.chance.random()])
        for path in [*folder.glob("last-good-*"), *folder.glob("*/*/*.json")]:
            with contextlib.suppress(OSError), path.open("r+b") as file:
                file.seek(int(path.stat().st_size * where))
                file.write(noise)
        self.kill_agent(host)

    def restart_switch(self, host):
        host.switch.restart("ovs-vswitchd")
        host.add_address("br-underlay", f"{host.agent.options['ovs']['local_ip']}/24")

    def edit_flows(self, host):
        edits = (
            ["del-flows", "br-int"],
            ["del-flows", "br-tun"],
            ["mod-flows", "br-int", "table=0,actions=drop"],
            ["del-meters", "br-int"],
        )
        host.switch.ofctl(*self.chance.choice(edits))

    def burst(self, number, *streams):
        """`streams` are (sender, receiver) pairs. Every second burst also has faults that stop traffic."""
        is_rough = number % 2
        faults = self.gentle_faults() + [self.restart_switch, self.edit_flows] * 3 * is_rough
        self.resolve_underlay()
        with contextlib.ExitStack() as stack:
            pings = [stack.enter_context(one.pinging(other)) for one, other in streams if not is_rough]
            for _ in range(FAULTS_IN_A_BURST):
                self.change()
                fault, host = self.chance.choice(faults), self.chance.choice(self.hosts)
                print("fault:", number, fault.__name__, host.name)
                fault(host)
                # The userspace switch only queues packets until it has its database again. After a second
                # loss it waits twice as long, and the queue overflows.
                if fault == self.restart_database and not is_rough:
                    faults.remove(fault)
                self.change()
            self.heal()
        assert [each.lost for each in pings] == [0] * len(pings)
        for host in self.hosts:
            self.assert_equals_a_fresh_build(host)

    def heal(self):
        for host in self.hosts:
            host.run("rm", "-f", host.state_path / "filler")
        for host in self.hosts:
            self.await_mending(host)

    def await_mending(self, host):
        wait_for("all to be mended", lambda: host.agent.command("verify").returncode == 0, 90, 0.3)

    def snapshot(self, host):
        """All that must not depend on history."""
        status, folder = host.agent.status(), host.path(str(host.state_path))
        dhcp = {
            str(path.relative_to(folder)): sorted(path.read_text().splitlines())
            for path in folder.glob("dhcp-segments/*/[hno]*s")
        }
        rules = [
            sorted(host.run("ip", "netns", "exec", name, "nft", "list", "ruleset").split("table "))
            for name in host.namespaces()
        ]
        states = [(port["id"], port["state"]) for port in status["ports"]]
        return states, status["routers"], host.namespaces(), dhcp, rules, self.switch_state(host)

    def assert_equals_a_fresh_build(self, host):
        """A new process builds from the source alone, and must find nothing to change."""
        before = self.snapshot(host)
        host.agent.stop(signal.SIGKILL)
        for path in host.path(str(host.state_path)).glob("last-good-*"):
            path.unlink()
        host.agent.start()
        self.await_source(host)
        for now, earlier in zip(self.snapshot(host), before, strict=True):
            assert now == earlier
        assert host.agent.converge()["flow_mods_sent"] == 0

    def await_source(self, host):
        host.agent.converge()

    @contextlib.contextmanager
    def probing_in_vain(self, sender, receiver, allow):
        """`allow` is called at the end, to show that the probe would have been seen."""
        probing = (
            f"while :; do echo forbidden >/dev/udp/{receiver.address}/{FORBIDDEN_PORT}; sleep 0.02; done"
        )
        with receiver.open_socket(socket.AF_INET, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK) as listener:
            listener.bind(("", FORBIDDEN_PORT))
            prober = sender.spawn("timeout", 900, "bash", "-c", probing, output=subprocess.DEVNULL)
            yield
            with pytest.raises(BlockingIOError):
                listener.recv(100)
            allow()
            listener.settimeout(60)
            assert listener.recv(100) == b"forbidden\n"
            prober.terminate()
