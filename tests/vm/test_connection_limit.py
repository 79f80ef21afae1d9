"""The bound on a port's connections, on the kernel's datapath."""

import itertools
import re
import signal
import socket
import time
from pathlib import Path

import pytest

from dpagent.lab.waiting import wait_for
from tests.functional.client import egress
from tests.functional.test_security_groups import FirewallScenario
from tests.vm.machine import OnTheMachine

UDP_TIMEOUT = Path("/proc/sys/net/netfilter/nf_conntrack_udp_timeout")


class BusyGuest(OnTheMachine, FirewallScenario):
    @pytest.fixture(autouse=True)
    def _lasting_connections(self):
        usual = UDP_TIMEOUT.read_text()
        UDP_TIMEOUT.write_text("3600")
        yield
        UDP_TIMEOUT.write_text(usual)

    def start(self, **options):
        self.build(egress())
        self.client.port("x")["security_groups"] = ["g"]
        self.host.agent.options["securitygroup"].update(options)
        self.a, self.b, self.x = self.boot("a", "b", "x")
        assert self.a.reaches(self.b)
        self.zone = int(self.host.switch.vsctl("get", "Interface", self.a.tap, "ofport"))
        self._ports = itertools.count(2000)
        # Once the datapath has its flows, the sender's own thread does all the work, and nothing is lost.
        self.open(1)
        self.drain()

    def open(self, count):
        with self.a.open_socket(socket.AF_INET, socket.SOCK_DGRAM) as sender:
            for port in itertools.islice(self._ports, count):
                sender.sendto(b"", (self.b.address, port))

    def limit(self):
        listing = self.host.switch.appctl("dpctl/ct-get-limits", f"zone={self.zone}")
        return int(re.search(rf"zone={self.zone},limit=(\d+)", listing)[1])

    def connections(self):
        return len(self.host.switch.appctl("dpctl/dump-conntrack", f"zone={self.zone}").splitlines())


class TestBusyPort(BusyGuest):
    def test_it_loses_the_kernels_limit_until_it_is_nearly_full(self):
        self.start(max_connections_per_port=5000)
        assert self.limit() == 5000
        self.open(1500)
        wait_for("the limit to go", lambda: self.limit() == 0)
        self.host.agent.stop()
        assert 3000 < self.limit() <= 5000

        self.host.agent.start()
        wait_for("the limit to go again", lambda: self.limit() == 0)
        self.open(3200)
        wait_for("the limit to return", self.limit)
        wait_for("the last of the room", lambda: self.open(500) or self.connections() >= 4900)
        self.open(1000)
        assert self.connections() <= 5001
        assert any("port a has 5,000 connections" in each for each in self.host.agent.status()["warnings"])
        assert self.x.reaches(self.b)

    def test_a_flood_between_two_counts_is_forgotten_and_not_repeated(self):
        self.start(max_connections_per_port=2500)
        self.open(1200)
        wait_for("the limit to go", lambda: self.limit() == 0)
        self.host.agent.send_signal(signal.SIGSTOP)
        self.open(4500)
        self.host.agent.send_signal(signal.SIGCONT)
        wait_for("the zone to be emptied", lambda: self.connections() < 100 and self.limit() == 2500)
        self.open(1500)
        self.host.agent.converge()
        self.open(4500)
        assert self.connections() <= 2500


@pytest.mark.long
class TestCost(BusyGuest):
    """A benchmark: run it with --long --capture=no."""

    @pytest.mark.parametrize(
        "options", [{"max_connections_per_port": 0}, {}, {"exact_connection_limit": True}], ids=str
    )
    def test_microseconds_for_a_new_connection_as_the_zone_fills(self, options):
        self.start(**options)
        for thousands in range(2, 22, 2):
            started = time.thread_time()
            self.open(2000)
            print(f"up to {thousands},000: {(time.thread_time() - started) * 500:.0f} µs")
        assert self.connections() > 19_000
