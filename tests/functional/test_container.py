"""In a container the agent is the first process of a PID namespace, whose end kills all that is in it."""

import os
import signal

import pytest

from dpagent.lab.daemon import COMMAND
from dpagent.lab.waiting import wait_for
from tests.functional.base import Scenario
from tests.functional.routing import GATEWAY, Routing, Session, seen_as

CONTAINER = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc", "--propagation", "unchanged"]


class TestContainer(Routing, Scenario):
    def build(self, *, shares_namespaces):
        self.plan_site()
        self.client.create_subnet(
            "n1", "2001:db8:1::/64", gateway_ip="2001:db8:1::1", ipv6_address_mode="slaac"
        )
        self.router["interfaces"].append("n1-1")
        self.client.model["networks"]["n1"]["subnets"]["n1-0"]["dhcp_servers"] = {"h1": "198.18.1.2"}
        self.host.run("sh", "-c", "mkdir /run/netns && mount -t tmpfs tmpfs /run/netns")
        if shares_namespaces:
            self.host.run("mount", "--make-shared", "/run/netns")
        self.host.agent.program = [*CONTAINER, *COMMAND]
        return self.boot_site()

    def first_process(self):
        return self.host.agent.processes()[1]

    def daemons(self):
        return self.host.run("ps", "-eo", "stat=,comm=")

    def end(self, number):
        os.kill(int(self.first_process().name), number)
        status = self.host.agent.process.wait(60)
        assert self.host.dnsmasq_pids() == {}
        assert "radvd" not in self.daemons()
        return status

    @pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
    def test_replacing_it_loses_no_packet_and_its_daemons_come_back(self, number):
        a, b, _, world = self.build(shares_namespaces=True)
        assert "radvd" in self.daemons()
        with Session(a, world) as session, a.pinging(world) as stream:
            assert (self.end(number) == 0) == (number == signal.SIGTERM)
            self.host.agent.start()
            status = self.host.agent.converge()
            assert session.carries(back_first=True)
        assert (stream.lost, status["flow_mods_sent"], status["warnings"]) == (0, 0, [])
        assert b.lease()["ip"] == "198.18.1.12"
        assert "radvd" in self.daemons()

    def test_daemons_that_end_are_reaped_and_replaced(self):
        _, b, *_ = self.build(shares_namespaces=True)
        before = self.host.dnsmasq_pids()
        self.host.run("kill", "-KILL", *(pid for pids in before.values() for pid in pids))
        wait_for("new servers", lambda: self.host.dnsmasq_pids().keys() == before.keys())
        assert b.lease()["ip"] == "198.18.1.12"
        wait_for("no zombie", lambda: not any(line.startswith("Z") for line in self.daemons().splitlines()))

    def test_namespaces_that_end_with_it_are_made_again(self):
        a, b, _, world = self.build(shares_namespaces=False)
        with a.pinging(b) as stream:
            self.end(signal.SIGKILL)
            self.host.agent.start()
            assert self.host.agent.converge()["warnings"] == []
        assert stream.lost == 0
        assert a.reaches(world)
        assert (seen_as(a, world), b.lease()["ip"]) == (GATEWAY, "198.18.1.12")
