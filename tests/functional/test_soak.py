"""Many ports come and go, and the host ends as it began."""

import contextlib
import re

import pytest

from dpagent.lab.waiting import wait_for
from tests.functional.client import egress, ingress
from tests.functional.extensions.base import ExtensionScenario

PORTS = 50


class TestSoak(ExtensionScenario):
    def cycle(self, number):
        """Every round has ids of its own, so that whatever is kept by id would grow."""
        client, names = self.client, [f"p{number}-{place}" for place in range(PORTS)]
        client.create_security_group(f"g{number}", egress(), ingress("tcp", 22, remote_group=f"g{number}"))
        for side in range(2):
            client.create_network(f"n{number}-{side}", "vxlan", side + 1)
            client.create_subnet(
                f"n{number}-{side}",
                f"198.18.{side}.0/24",
                gateway_ip=f"198.18.{side}.1",
                dhcp_servers={"h1": f"198.18.{side}.2"},
            )
        for place, name in enumerate(names):
            client.create_port(
                name,
                f"n{number}-{place % 2}",
                "h1",
                f"198.18.{place % 2}.{10 + place}",
                security_groups=[f"g{number}"],
            )
        client.create_router(f"r{number}", "h1", f"n{number}-0-0", f"n{number}-1-0")
        self.set_section("qos", {"policies": {"p": {"ports": names, "egress_kbps": 1000}}})
        self.lab.write_model(client.text())
        self.host.plug_many(names)
        assert [port["state"] for port in self.host.agent.converge()["ports"]] == ["active"] * PORTS
        self.host.switch.vsctl(*(word for name in names for word in ("--", "del-port", name)))
        for section in ("networks", "ports", "security_groups", "routers", "extensions"):
            client.model[section].clear()
        self.lab.write_model(client.text())
        self.host.agent.converge()

    def holdings(self):
        host, descriptors = self.host, []
        for process in self.host.agent.processes():
            descriptors.append(len(list(process.glob("fd/*"))))
        marks = host.switch.vsctl("get", "Bridge", "br-int", "external_ids")
        limits = host.switch.appctl("dpctl/ct-get-limits", "dummy@ovs-dummy").count("zone=")
        # A journal of the history gets one older half when it first fills.
        files = sorted(path.name for path in host.state_path.rglob("*") if not path.match("*.old.jsonl"))
        return (
            self.switch_state(host),
            marks,
            limits,
            host.namespaces(),
            files,
            descriptors,
            host.run("ip", "-brief", "link"),
        )

    def total(self, field):
        return sum(
            int(re.search(rf"{field}:\s*(\d+)", (process / "status").read_text())[1])
            for process in self.host.agent.processes()
        )

    @pytest.mark.timeout(3600)
    def test_everything_returns_to_where_it_began(self, request):
        self.switch_on(host := self.create_host(datapath_type="dummy"), "qos", "fwaas")
        self.host = host
        host.agent.options["ovs"]["local_ip"], host.agent.options["agent"]["tunnel_types"] = (
            "192.0.2.1",
            "vxlan",
        )
        self.apply()
        # Imports, thread pools and bounded caches fill first.
        warm_up, rounds = (20, 10_000 // PORTS) if request.config.getoption("long") else (2, 6)
        for number in range(warm_up):
            self.cycle(number)
        before, kilobytes, threads = self.holdings(), self.total("RssAnon"), self.total("Threads")
        for number in range(warm_up, warm_up + rounds):
            self.cycle(number)
        with contextlib.suppress(Exception):
            wait_for("the host to be as before", lambda: self.holdings() == before, 10)
        assert self.holdings() == before
        print(
            f"kB: {kilobytes}, then {self.total('RssAnon')}; threads: {threads}, then {self.total('Threads')}"
        )
        assert self.total("RssAnon") < kilobytes * 1.1
        # A pool adds a thread when it is busier than ever. A leak would add one in every round.
        assert self.total("Threads") - threads < min(rounds, 10)
