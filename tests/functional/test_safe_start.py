"""A start that would harm the host is refused, and the firewall's options are heeded."""

import json
import socket

from dpagent.lab.daemon import Daemon
from tests.functional.base import Scenario, address
from tests.functional.frames import udp
from tests.functional.test_security_groups import FirewallScenario


def obstacles(host, *arguments):
    """The checks that `doctor` fails."""
    result = host.agent.command("doctor", "--json", *arguments)
    checks = json.loads(result.stdout)["checks"]
    failed = dict(sorted((each["check"], each["detail"]) for each in checks if each["result"] == "failed"))
    assert result.returncode == bool(failed)
    return failed


def untouched(host):
    rows = [
        host.switch.vsctl("--columns=name,external_ids", "list", table) for table in ("Bridge", "Interface")
    ]
    return rows, host.switch.vsctl("show"), host.switch.all_flows(), host.namespaces()


class TestSafeStart(Scenario):
    def two_guests(self):
        self.host = self.create_host()
        self.create_network("n1")
        self.client.create_port("a", "n1", "h1", address(11))
        self.client.create_port("b", "n1", "h1", address(12))
        return self.boot("a", "b")

    def test_second_agent_on_one_switch_is_refused_whatever_its_state_path(self):
        a, b = self.two_guests()
        (folder := self.host.folder / "second").mkdir()
        second = Daemon(self.host, folder, self.host.agent.options)
        second.options["DEFAULT"] |= {"state_path": folder / "state", "host": "h2"}
        before = untouched(self.host)
        with a.pinging(b) as stream:
            for flags in ((), ("--takeover",)):
                assert second.start(*flags).wait(60) == 1
                assert "another dpagent is already running" in second.log().splitlines()[-1]
            assert second.command("cleanup").returncode == 1
            assert second.command("doctor").returncode == 1
        assert (stream.lost, untouched(self.host), (folder / "state").exists()) == (0, before, False)

    def test_stock_agent_in_another_container_is_known_by_its_listener(self):
        self.two_guests()
        self.host.agent.stop()
        self.host.switch.vsctl("set-controller", "br-int", "tcp:127.0.0.1:6633")
        with self.host.open_socket(socket.AF_INET, socket.SOCK_STREAM) as listener:
            listener.bind(("127.0.0.1", 6633))
            listener.listen(100)
            assert list(obstacles(self.host, "--takeover")) == ["neutron-openvswitch-agent"]
            assert self.host.agent.start("--takeover").wait(60) == 1
        assert obstacles(self.host, "--takeover") == {}

    def test_preflight_names_a_guest_that_the_model_lacks(self):
        self.two_guests()
        assert list(obstacles(self.host, "--takeover")) == ["dpagent"]
        self.host.agent.stop()
        self.host.plug(self.host.add_guest("x", "02:00:00:00:00:01").tap, "x")
        assert list(obstacles(self.host, "--takeover")) == ["port x"]


class TestFirewallOff(FirewallScenario):
    def test_groups_are_not_enforced_and_status_says_so(self):
        self.build()
        a, b = self.boot("a", "b")
        for off in ({"firewall_driver": "noop"}, {"enable_security_group": False}, {}):
            self.host.agent.options["securitygroup"] = off
            warnings = self.host.agent.kill_and_restart()["warnings"]
            self.converge()
            assert ["security groups are not enforced" in text for text in warnings] == [True] * len(off)
            assert self.passes(b, a, 1000 + len(str(off))) == bool(off)
            spoofed = udp(a, b)
            spoofed.src = "02:00:00:00:00:99"
            assert self.receivers(a, spoofed) == []
