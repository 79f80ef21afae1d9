"""The commands that explain, and the metrics."""

import json
import random
import signal
import socket
import xml.etree.ElementTree
from collections import Counter

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from dpagent.lab.waiting import wait_for
from tests.functional import test_differential as differential
from tests.functional.base import address
from tests.functional.client import egress, ingress
from tests.functional.extensions.base import ExtensionScenario
from tests.functional.frames import udp
from tests.functional.routing import FLOATING_A, GATEWAY, WORLD, Routing, seen_as


class Asking(ExtensionScenario):
    def ask(self, command, *arguments, status=0):
        result = self.host.agent.command(command, *arguments, "--json")
        assert result.returncode == status, result.stdout + result.stderr
        return json.loads(result.stdout)

    def trace(self, sender, to, *kind):
        result = self.host.agent.command("trace", "--from", sender, "--to", to, *kind, "--json")
        trace = json.loads(result.stdout)
        assert result.returncode == (trace["verdict"] == "dropped")
        return trace | {"story": "\n".join(f"{step['stage']}: {step['text']}" for step in trace["steps"])}


class TestTrace(Routing, Asking):
    def test_it_names_the_rule_or_the_one_that_would_do(self):
        a, b, _ = self.three_guests()
        story = self.trace("a", b.address, "--udp", 9)["story"]
        assert (
            "port b: allowed by the rule {direction: ingress, "
            "ethertype: IPv4, protocol: udp, port_range_min: 9," in story
        )
        assert "of group g" in story
        for port, culprit in ((7, "egress rule of port a"), (10, "ingress rule of port b")):
            trace = self.trace("a", b.address, "--udp", port)
            assert culprit in trace["reason"]
            assert self.receivers(a, udp(a, b, port)) == []
        self.client.model["security_groups"]["g"]["rules"].append(
            yaml.safe_load(trace["remedy"].split("rule ")[1].split(" to ")[0])
        )
        self.apply()
        assert self.receivers(a, udp(a, b, 10)) == ["b"]
        assert (
            "Forwarded." in self.host.agent.command("trace", "--from", "a", "--to", "b", "--udp", 10).stdout
        )

        assert "port security" in self.trace("a", b.address, "--udp", 68)["story"]
        assert "no route" in self.trace("a", "203.0.113.1")["reason"]
        self.host.unplug(b.tap)
        self.converge()
        assert self.trace("a", b.address)["reason"] == self.trace("b", a.address)["reason"]
        for arguments in (
            ("--from", "nobody", "--to", "a"),
            ("--from", "a", "--to", "::x"),
            ("--from", "a", "--to", "::1"),
        ):
            result = self.host.agent.command("trace", *arguments)
            assert (result.returncode, "Traceback" in result.stderr) == (2, False)

    def test_it_follows_routers_tunnels_physnets_and_extensions(self):
        self.plan_site(c_host="h2")
        self.switch_on(self.host, "qos", "mirror", "fwaas")
        self.router["floating_ips"] = {FLOATING_A: "a"}
        self.set_section("qos", {"policies": {"p": {"ports": "a", "dscp_mark": 10}}})
        self.set_section("mirror", {"taps": {"t": {"ports": "a", "to": "b"}}})
        rules = [{"action": "reject", "protocol": "tcp", "destination_port": 25}, {"action": "allow"}]
        self.set_section("fwaas", {"groups": {"g": {"routers": "r", "rules": rules}}})
        self.client.create_security_group("closed")
        self.client.port("c")["security_groups"] = ["closed"]
        a, _, c, world = self.boot_site()
        story = self.trace("a", c.address, "--tcp", 80)["story"]
        for words in (
            "extension qos",
            "extension mirror",
            "also to port b",
            "vxlan tunnel to h2 (192.0.2.2)",
            "h2 will drop it",
        ):
            assert words in story
        story = self.trace("b", WORLD, "--tcp", 80)["story"]
        assert (f"translates the source to {GATEWAY}" in story, "physnet p1" in story) == (True, True)
        assert "delivered to port a" in self.trace("b", FLOATING_A)["reason"]
        assert "extension fwaas rejects it" in self.trace("a", WORLD, "--tcp", 25)["reason"]
        assert seen_as(a, world, port=25) is ConnectionRefusedError

    @pytest.mark.long
    def test_it_agrees_with_real_packets_on_random_groups(self, request):
        chance, seen = random.Random(1), Counter()
        self.host = self.create_host()
        self.create_network("n1")
        self.client.create_subnet("n1", "2001:db8::/64")
        self.client.create_address_group("list")
        for name in differential.STATEFUL + differential.STATELESS:
            rules = (differential.random_rule(chance) for _ in range(12))
            self.client.create_security_group(name, *rules, stateful=name in differential.STATEFUL)
        for number, name in enumerate(differential.LOCAL + differential.REMOTE, 10):
            groups = chance.sample(differential.STATEFUL, 2)
            self.client.create_port(
                name, "n1", "h1", address(number), f"2001:db8::{number}", security_groups=groups
            )
        self.boot(*differential.LOCAL, configure=False)
        for source_port in range(2000, 2600 if request.config.getoption("long") else 2040):
            if not source_port % 10:
                for _ in range(4):
                    differential.random_change(chance, self.client)
                self.apply()
            family, number = chance.randrange(2), chance.choice(differential.EDGES)
            names = chance.sample(differential.LOCAL, 2)
            source, destination = (self.client.port(name)["fixed_ips"][family] for name in names)
            sender, receiver = (self.guests[name] for name in names)
            frame = udp(sender, receiver, number, sport=source_port, src=source, dst=destination)
            trace = self.trace(sender.name, destination, "--udp", number)
            assert (trace["verdict"] == "forwarded") == (self.receivers(sender, frame) == [receiver.name]), (
                trace
            )
            assert "allowed by a rule" not in trace["story"]
            seen[trace["verdict"]] += 1
        assert min(seen["forwarded"], seen["dropped"]) >= 3


class TestPlanAndVerify(Routing, Asking):
    def site(self):
        self.plan_site(c_host="h2")
        self.client.model["networks"]["n1"]["subnets"]["n1-0"]["dhcp_servers"] = {"h1": "198.18.1.2"}
        self.client.create_security_group("g", egress(), ingress("tcp", 22))
        self.client.port("a")["security_groups"] = ["g"]
        self.router["floating_ips"] = {FLOATING_A: "a"}
        return self.boot_site()

    def test_plan_predicts_exactly_what_then_happens(self):
        self.site()
        model, draft = self.client.model, self.lab.folder / "next.yaml"

        def flows():
            bridges = ("br-int", "br-tun")
            return {
                (name, flow.partition(", ")[2].partition("actions")[0]): flow
                for name in bridges
                for flow in self.host.switch.flows(name)
            }

        def carried_out():
            draft.write_text(self.client.text())
            before, sent = flows(), self.host.agent.status()["flow_mods_sent"]
            plan = self.ask("plan", draft)
            assert (flows(), self.host.agent.status()["flow_mods_sent"]) == (before, sent)
            states = {port["id"]: port["state"] for port in self.apply()["ports"]}
            after = flows()
            assert plan["flows"] == {
                "add": len(after.keys() - before.keys()),
                "remove": len(before.keys() - after.keys()),
                "modify": sum(after[name] != before[name] for name in after.keys() & before.keys()),
            }
            assert all(
                states.get(each["id"]) == each["state"] for each in plan["changes"] if each["kind"] == "port"
            )
            return [f"{each['change']} {each['kind']} {each['id']}" for each in plan["changes"]]

        assert carried_out() == []
        model["security_groups"]["g"]["rules"].append(ingress("udp", 53, remote_group="g"))
        self.client.port("b")["admin_state_up"] = False
        assert carried_out() == ["modify port b"]
        self.client.create_port("d", "n1", "h1", "198.18.1.14")
        model["networks"]["n2"]["subnets"]["n2-0"]["dhcp_servers"] = {"h1": "198.18.2.2"}
        assert carried_out() == ["add port d", "modify DHCP server n1", "add DHCP server n2"]
        (wan := model["networks"]["wan"]["segments"]["wan"])["physical_network"] = "absent"
        draft.write_text(self.client.text())
        assert "~ router r will be unserved: its gateway" in self.host.agent.command("plan", draft).stdout
        wan["physical_network"] = "p1"
        self.client.delete("routers", "r")
        assert carried_out() == ["remove segment wan", "remove router r"]
        draft.write_text("version: 1")
        assert self.host.agent.command("plan", draft).returncode == 2

    def test_verify_finds_and_mends_what_was_changed_by_hand(self):
        a, _, _, world = self.site()
        self.set_section("qos", {"policies": {"p": {"ports": "a", "egress_kbps": 1000}}})
        self.apply()
        self.switch_on(self.host, "qos")
        assert self.ask("verify") == {"differences": [], "repaired": []}
        [meter] = self.switch_state(self.host)["br-int"]["meters"]
        self.host.switch.ofctl("mod-meter", "br-int", f"{meter.split()[0]},kbps,band=type=drop,rate=1")
        self.in_router("nft", "flush", "chain", "inet", "dpagent", "inward")
        self.in_router("ip", "route", "del", "default")
        self.in_router("sysctl", "net.ipv4.ip_forward=0")
        self.host.run("ip", "-n", "qdhcp-n1", "address", "add", "198.18.1.99/32", "dev", "eth0")
        (self.host.state_path / "dhcp-segments/n1/hosts").write_text("")
        found = self.ask("verify", status=1)["differences"]
        assert self.ask("verify", status=1)["differences"] == found
        text = "\n".join(each["difference"] for each in found)
        for words in (
            "meter",
            "table dpagent",
            "route to 0.0.0.0/0",
            "forwarding is off",
            "198.18.1.99",
            "hosts",
        ):
            assert words in text
        assert self.ask("verify", "--repair") == {"differences": [], "repaired": found}
        assert seen_as(world, a, FLOATING_A, 22) == WORLD
        assert a.lease()["ip"] == a.address

    def test_flows_status_and_topology_name_things(self):
        a, b, *_ = self.site()
        assert a.reaches(b)
        flows = self.ask("flows")["flows"]
        own = [flow for flow in flows if flow["owner"] == "core"]
        assert all(flow["resources"] and not flow["table_name"].isdigit() for flow in own)
        assert len(own) >= len(self.host.switch.flows("br-int") + self.host.switch.flows("br-tun"))
        wait_for("the counters", lambda: any(flow["packets"] for flow in self.ask("flows", "a")["flows"]))
        assert "core: port a" in self.host.agent.command("flows", "a").stdout

        [port] = self.ask("status", "a")["ports"]
        assert (port["state"], port["security_groups"], port["floating_ips"]) == (
            "active",
            ["g"],
            [FLOATING_A],
        )
        assert "bound to host h2" in self.host.agent.command("status", "c").stdout
        assert self.host.agent.command("status", "nobody").returncode == 1

        self.host.plug(self.host.add_guest("odd", "02:00:00:00:00:09").tap, '<b>&"odd')
        self.converge()
        pictures = {
            kind: self.host.agent.command("topology", "--format", kind).stdout
            for kind in ("text", "dot", "svg")
        }
        titles = [
            each.text for each in xml.etree.ElementTree.fromstring(pictures["svg"]).findall(".//{*}title")
        ]
        for name in ("br-int", "br-tun", "br-p1", "qdhcp-n1", "qrouter-r", "n2", "a", '<b>&"odd'):
            assert (name in titles, name in pictures["text"], json.dumps(name)[1:-1] in pictures["dot"]) == (
                True,
            ) * 3

    def test_doctor_names_what_is_wrong_with_a_host(self):
        self.site()
        assert {each["result"] for each in self.ask("doctor")["checks"]} == {"ok"}
        self.host.agent.stop()
        self.client.model["networks"]["wan"]["mtu"] = self.client.model["networks"]["n2"]["mtu"] = 9000
        self.lab.write_model(self.client.text())
        self.host.agent.options["ovs"]["bridge_mappings"] += ",p2:br-absent"
        self.host.agent.options["DEFAULT"]["daemon_user"] = "absent"
        self.host.agent.write_config()
        self.host.switch.kill("ovs-vswitchd")
        failed = [
            each["check"] for each in self.ask("doctor", status=1)["checks"] if each["result"] == "failed"
        ]
        assert failed == ["daemon_user", "ovs-vswitchd", "physnet p2", "underlay", "MTU", "MTU"]


class TestMetrics(Asking):
    def get(self, path):
        with self.host.open_socket(socket.AF_INET, socket.SOCK_STREAM) as client:
            client.connect(("127.0.0.1", 9777))
            client.sendall(f"GET {path} HTTP/1.0\r\n\r\n".encode())
            head, _, body = client.makefile().read().partition("\n\n")
        return int(head.split()[1]), body

    def samples(self):
        families = text_string_to_metric_families(self.get("/metrics")[1])
        return {
            (each.name, *each.labels.values()): each.value for family in families for each in family.samples
        }

    def test_nothing_listens_until_it_is_switched_on(self):
        self.three_guests()
        assert self.host.run("ss", "--listening", "--tcp", "--no-header") == ""

    def test_they_follow_drops_repairs_restarts_and_readiness(self):
        (host := self.create_host()).agent.options["metrics"] = {"listen_port": 9777}
        self.install("raiser", "class It(L2Extension):\n def handle_port(self, port): raise OSError")
        a, b, _ = self.three_guests("raiser", host=host)
        self.client.model["networks"]["n"]["subnets"]["n-0"]["dhcp_servers"] = {"h1": address(2)}
        self.apply()
        assert host.run("ss", "--listening", "--tcp", "--no-header").split()[3] == "127.0.0.1:9777"
        assert [self.get(path)[0] for path in ("/live", "/ready", "/other")] == [200, 200, 404]
        drops = {
            ("egress_rules", "a"): udp(a, b, 7),
            ("ingress_rules", "b"): udp(a, b, 10),
            ("port_security", "a"): udp(a, b, src=address(99)),
        }
        before = self.samples()
        for frame in drops.values():
            assert self.receivers(a, frame) == []
        names = [("dpagent_port_drops_total", *labels) for labels in drops]
        wait_for(
            "the drops", lambda: (now := self.samples()) and all(now[name] > before[name] for name in names)
        )
        assert "ingress rule of port b" in self.trace("a", b.address, "--udp", 10)["reason"]

        host.run("kill", host.dnsmasq_pids()["n"][0])
        host.switch.ofctl("del-flows", "br-int", "table=0")
        counters = ("dpagent_daemon_restarts_total", "dnsmasq"), ("dpagent_repairs_total", "br-int")
        now = wait_for(
            "the counters",
            lambda: (now := self.samples()) and all(now[name] == 1 for name in counters) and now,
        )
        assert (now["dpagent_ports", "active"], now["dpagent_segments", "in_use"]) == (3, 1)
        assert now["dpagent_port_wiring_seconds_count",] >= 3
        assert now["dpagent_extension_errors_total", "raiser"] >= 3
        host.switch.kill("ovs-vswitchd")
        wait_for("it to be unready", lambda: self.get("/ready")[0] == 503)
        assert self.get("/live")[0] == 200

    @pytest.mark.parametrize("daemon", ["ovs-vswitchd", "ovsdb-server"])
    def test_a_frozen_daemon_of_the_switch_is_named_until_it_thaws(self, daemon):
        (host := self.create_host()).agent.options["metrics"] = {"listen_port": 9777}
        a, b, _ = self.three_guests(host=host)
        host.switch.processes[daemon].send_signal(signal.SIGSTOP)
        # This step then waits for the switch.
        self.client.port("b")["admin_state_up"] = False
        self.lab.write_model(self.client.text())
        assert [
            each["check"] for each in self.ask("doctor", status=1)["checks"] if each["result"] == "failed"
        ] == [daemon]
        wait_for("it to be unready", lambda: self.get("/ready")[0] == 503, 60, 0.2)
        status = host.agent.status()
        assert not status["converged"]
        for words in (self.get("/ready")[1], status["warnings"][0], host.agent.command("verify").stderr):
            assert f"{daemon} does not answer" in words
        assert self.get("/live")[0] == 200

        host.switch.processes[daemon].send_signal(signal.SIGCONT)
        assert self.converge()["warnings"] == []
        assert self.get("/ready")[0] == 200
        assert "b" not in self.receivers(a, udp(a, b, 9))
