"""The installed service under the real systemd. It runs last, and leaves a site for the reboot."""

import json
import os
import pwd
import re
import signal
from pathlib import Path

from dpagent.lab.waiting import wait_for
from tests.functional.base import Scenario
from tests.functional.client import egress, ingress
from tests.functional.routing import FLOATING_A, WORLD, Routing, Session, seen_as
from tests.vm.machine import MODEL_FILE, OnTheMachine, service_property, systemctl

SITE = Path("/srv/site")
WATCHDOG = Path("/run/systemd/system/dpagent.service.d/watchdog.conf")


def identity(pid):
    status = dict(re.findall(r"(\w+):\s*(.*)", Path(f"/proc/{pid}/status").read_text()))
    return pwd.getpwuid(int(status["Uid"].split()[0])).pw_name, int(status["CapEff"], 16)


class TestService(OnTheMachine, Routing, Scenario):
    def test_it_runs_unprivileged_through_restarts_and_a_freeze(self):
        self.plan_site()
        self.client.model["networks"]["n1"]["subnets"]["n1-0"]["dhcp_servers"] = {"h1": "198.18.1.2"}
        self.client.create_security_group("g", egress(), ingress("tcp", 5000))
        self.client.port("a")["security_groups"] = ["g"]
        self.router["floating_ips"] = {FLOATING_A: "a"}
        WATCHDOG.parent.mkdir(exist_ok=True)
        WATCHDOG.write_text("[Service]\nWatchdogSec=15\nTimeoutStopSec=2\n")
        systemctl("daemon-reload")
        a, b, _, world = self.boot_site()
        host, [dnsmasq] = self.host, self.host.dnsmasq_pids()["n1"]
        assert "system@ovs-system" in host.switch.appctl("dpif/show")
        assert (identity(service_property("MainPID")), identity(dnsmasq)) == (
            ("dpagent", 0),
            ("dpagent-daemon", 0x3400),
        )
        assert host.run("ss", "--listening", "--tcp", "--no-header") == ""
        opening = f"import socket; socket.socket(socket.AF_UNIX).connect('{host.state_path}/control.sock')"
        assert (
            "PermissionError"
            in host.attempt("runuser", "-u", "nobody", "--", "python3", "-c", opening).stderr
        )
        assert host.attempt("runuser", "-u", "dpagent", "--", "sudo", "-n", "id").returncode
        wait_for("the status line", lambda: service_property("StatusText") == "ports: 3 active")
        entries = map(json.loads, host.run("journalctl", "--unit=dpagent", "--output=json").splitlines())
        assert ("6", "port a: active") in [(entry["PRIORITY"], entry["MESSAGE"]) for entry in entries]

        with Session(world, a, FLOATING_A) as session, a.pinging(world) as stream:
            systemctl("reload", "dpagent")
            systemctl("restart", "dpagent")
            assert host.agent.status()["flow_mods_sent"] == 0
            frozen = service_property("MainPID")
            os.kill(int(frozen), signal.SIGSTOP)
            wait_for(
                "the watchdog",
                lambda: service_property("MainPID") not in (frozen, "0") and host.agent.is_running,
                60,
                1,
            )
            assert session.carries()
        assert (stream.lost, host.dnsmasq_pids()["n1"]) == (0, [dnsmasq])
        assert "Watchdog timeout" in host.agent.log()

        # Debian makes the sockets anew, for root alone.
        systemctl("restart", "openvswitch-switch")
        assert a.reaches(b, seconds=30)
        assert host.agent.converge()["warnings"] == []
        assert seen_as(world, a, FLOATING_A) == WORLD

        systemctl("enable", "dpagent")
        MODEL_FILE.unlink()
        SITE.write_text(json.dumps({guest.name: [guest.tap, guest.mac] for guest in (a, b, world)}))
        self.lab.keeps_machine = True
