"""Security-group logging from a model file."""

import re
import stat

import pytest

from dpagent.lab.waiting import wait_for
from tests.functional.base import address
from tests.functional.client import ingress
from tests.functional.extensions.base import ExtensionScenario
from tests.functional.frames import udp
from tests.functional.monitoring import Monitor, send, whole_lines


def lines_with(path, *words):
    return [line for line in whole_lines(path) if all(word in line for word in words)]


def await_line(path, *words):
    return wait_for(f"a line with {words}", lambda: lines_with(path, *words))[0]


def skipped(path):
    return sum(map(int, re.findall(r" skipped=(\d+)", path.read_text())))


class TestLog(ExtensionScenario):
    def logging_host(self, path):
        host = self.create_host()
        if path:
            host.agent.options["network_log"] = {"local_output_log_base": path, "rate_limit": 100}
        return self.three_guests("log", host=host)

    def test_it_logs_what_the_section_asks_for_and_a_flood_silences_nobody(self):
        a, b, c = self.logging_host(path := self.lab.folder / "packets.log")
        idle = self.switch_state(self.host)
        assert not idle["br-int"]["meters"]
        self.client.create_security_group("dns", ingress("udp", 53))
        self.client.port("b")["security_groups"].append("dns")
        logs = {
            "refused": {"event": "DROP"},
            "queries": {"security_groups": ["dns"], "event": "accept"},
            "all-of-a": {"ports": ["a"]},
            "off": {"enabled": False},
        }
        self.set_section("log", {"logs": logs})
        self.apply()
        assert self.extension_status(self.host, "log")["details"] == ["logs 2 ports"]

        assert [self.receivers(c, udp(c, b, port)) for port in (9, 53, 22)] == [["b"], ["b"], []]
        assert self.receivers(a, udp(a, c, 8)) == ["c"]
        assert "ACCEPT project_id=None log_resource_ids=['all-of-a'] vm_port=a" in await_line(path, "port=8 ")
        assert await_line(path, "destination_port=22 ").partition(" ")[2] == (
            "action=DROP project_id=None log_resource_ids=['refused'] vm_port=b direction=ingress protocol=udp "
            f"source={address(13)} source_port=4000 destination={address(12)} destination_port=22 "
            f"source_mac={c.mac} destination_mac={b.mac} cause=ingress_rules "
            'reason="no ingress rule of groups dns, g allows it"'
        )
        assert len(lines_with(path, "ACCEPT", "['queries']", "destination_port=53 ")) == 1
        assert lines_with(path, "destination_port=9 ") == []
        assert stat.S_IMODE(path.stat().st_mode) & 0o007 == 0

        # A monitor comes and goes beside it, and the file is rotated.
        logging = self.switch_state(self.host)
        monitor = Monitor(self.host, "--json")
        path.rename(path.with_suffix(".1"))
        send(a, udp(a, c, 7))
        monitor.await_report(destination_port=7)
        await_line(path, "['all-of-a', 'refused']")
        monitor.kill()
        wait_for("the monitor's flows to go", lambda: self.switch_state(self.host) == logging)

        # What the meter refused before a restart is not counted after it.
        send(b, *[bytes(udp(b, c, 6))] * 100)
        self.drain()
        assert self.host.agent.kill_and_restart()["flow_mods_sent"] == 0
        path.unlink()
        for number in range(20):
            send(b, *[bytes(udp(b, c, 7))] * 100)
            send(a, udp(a, c, 7, sport=number))
            self.drain()
        wait_for("the count", lambda: len(lines_with(path, "vm_port=b")) + skipped(path) >= 2000)
        assert len(lines_with(path, "vm_port=b")) + skipped(path) == 2000
        assert lines_with(path, "skipped=", "project_id=None vm_ports=['b']")
        assert len(lines_with(path, "vm_port=a")) == 20
        assert self.host.agent.command("verify").returncode == 0
        traces = [self.host.agent.command("trace", "--from=a", "--to=b", f"--udp={port}") for port in (9, 10)]
        assert [each.returncode for each in traces] == [0, 1]
        assert "no ingress rule" in " ".join(traces[1].stdout.split())

        self.client.port("b")["security_groups"].remove("dns")
        self.set_section("log", {"logs": {}})
        self.apply()
        assert self.switch_state(self.host) == idle

    @pytest.mark.long
    def test_a_file_that_cannot_be_written_is_reported_until_it_can(self):
        self.set_section("log", {"logs": {"all": {}}})
        a, b, _ = self.logging_host(path := self.lab.folder / "absent" / "packets.log")
        assert "can't be written: No such file" in self.extension_status(self.host, "log")["reason"]
        assert self.receivers(a, udp(a, b)) == ["b"]
        self.check_restarts(self.host)
        send(a, udp(a, b, 7))
        self.host.agent.converge()
        path.parent.mkdir()
        wait_for("the problem to go", lambda: not self.extension_status(self.host, "log")["reason"])
        wait_for("the packet", lambda: skipped(path) or lines_with(path, "destination_port=7 "))

    @pytest.mark.long
    def test_without_a_file_it_uses_the_agents_log_and_follows_a_port_that_is_plugged_again(self):
        self.set_section("log", {"logs": {"one": {"ports": ["a"]}}})
        a, b, _ = self.logging_host(None)
        self.host.unplug(a.tap)
        self.converge()
        assert not self.switch_state(self.host)["br-int"]["meters"]
        self.host.plug(a.tap, "a")
        self.converge()
        send(a, udp(a, b, 7))
        await_line(self.host.agent.log_file, "INFO action=DROP", "vm_port=a", "destination_port=7 ")
        self.switch_on(self.host)
        state = self.switch_state(self.host)["br-int"]
        assert (state["meters"], [flow for flow in state["flows"] if "resubmit(,92)" in flow]) == ([], [])
