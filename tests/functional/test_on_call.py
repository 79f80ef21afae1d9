"""What the person on call uses: `history`, `capture`, a port's counters and `support-bundle`."""

import json
import os
import signal
import tarfile
from datetime import datetime

from scapy.layers.inet import IP
from scapy.utils import rdpcap

from dpagent.lab.sandbox import family
from dpagent.lab.waiting import wait_for
from tests.functional.base import Scenario
from tests.functional.client import egress, ingress
from tests.functional.frames import udp
from tests.functional.routing import Routing, Session
from tests.functional.vlans import WithVlans


def history(host, *resource):
    result = host.agent.command("history", "--json", *resource)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)["history"]


def told(host, *resource):
    return [f"{each['resource']} {each['event']}: {each['detail']}" for each in history(host, *resource)]


def unpacked(host, *arguments):
    path = host.folder / "bundle.tar.gz"
    result = host.agent.command("support-bundle", "--output", path, *arguments)
    assert result.returncode == 0, result.stderr
    assert path.stat().st_mode & 0o077 == 0
    with tarfile.open(path) as archive:
        return {each.name.partition("/")[2]: archive.extractfile(each).read().decode() for each in archive}


def capturing(host, *arguments):
    process = host.spawn(
        *host.agent.program, "capture", f"--config-file={host.agent.config_file}", *arguments
    )
    lines = []
    while "listening on" not in (line := process.stdout.readline()):
        assert line, lines
        lines.append(line)
    return process


class TestHistory(Routing, Scenario):
    def test_it_tells_what_changed_and_outlives_the_agent_and_a_full_disk(self):
        self.plan_site()
        host, port = self.host, self.client.port("a")
        self.client.model["networks"]["n1"]["subnets"]["n1-0"]["dhcp_servers"] = {"h1": "198.18.1.2"}
        web = self.client.create_security_group("web", ingress("tcp", 80, remote_address_group="office"))
        other = self.client.create_security_group("other")
        office = self.client.create_address_group("office", "192.0.2.1")
        port["security_groups"], self.client.port("b")["security_groups"] = ["web"], ["other"]
        began = datetime.now().astimezone()
        a, *_ = self.boot_site()
        before = len(told(host, "a"))
        for change in (
            lambda: web["rules"].append(ingress("tcp", 22, ethertype="IPv4")),
            lambda: other["rules"].append(ingress("tcp", 23)),
            lambda: office["addresses"].append("192.0.2.2"),
            lambda: port.update(admin_state_up=False),
            lambda: port.update(admin_state_up=True, security_groups=["other"]),
            lambda: web["rules"].pop(),
            lambda: self.router["floating_ips"].update({"203.0.113.50": "a"}),
        ):
            change()
            self.apply()
        rule = "{direction: ingress, ethertype: IPv4, protocol: tcp, port_range_min: 22, port_range_max: 22}"
        assert told(host, a.address)[before:] == [
            f"web changed: gained rule {rule}",
            "office changed: gained 192.0.2.2/32",
            "a state: down: its admin_state_up is false",
            "a changed: gained security group other; lost security group web",
            "a state: active",
        ]
        assert "r changed: gained floating IP 203.0.113.50 for port a" in told(host, "r")
        assert began < datetime.fromisoformat(history(host, "a")[0]["time"]) < datetime.now().astimezone()

        host.switch.ofctl("del-flows", "br-int")
        host.run("kill", "-9", *host.dnsmasq_pids()["n1"])
        wait_for("the repairs", lambda: sum(each["event"] == "repair" for each in history(host)) == 2)
        assert "n1 repair: dnsmasq has ended, and will be replaced" in told(host, "n1")
        host.switch.kill("ovs-vswitchd")
        wait_for("the outage", lambda: "h1 outage: bridge br-int" in "".join(told(host, "a")))
        host.switch.start("ovs-vswitchd")
        self.converge()
        assert history(host, "a")[-1]["event"] == "recovered"

        earlier = told(host)
        host.agent.stop()
        assert told(host) == [*earlier, "h1 stopped: the dataplane runs on"]
        other["rules"].clear()
        self.client.delete("ports", "b")
        host.unplug(self.guests["b"].tap)
        self.lab.write_model(self.client.text())
        host.agent.start()
        self.converge()
        assert sorted(told(host)[len(earlier) + 1 :]) == [
            "b removed: it is no longer on this host",
            "h1 started: the agent has started",
            "other changed: while the agent was away; it now has nothing",
        ]
        assert "  port b  removed: " in host.agent.command("history", "b").stdout.splitlines()[-1]
        assert "has nothing about 'zz'" in host.agent.command("history", "zz").stderr

        folder = host.state_path / "history"
        host.run("mount", "-t", "tmpfs", "-o", "size=4k", "full", folder)
        host.attempt("dd", "if=/dev/zero", f"of={folder}/filler", "count=100")
        port["admin_state_up"] = False
        self.apply()
        wait_for("the warning", lambda: "history can't be saved" in str(host.agent.status()["warnings"]))
        assert told(host, "a") == ["a state: down: its admin_state_up is false"]
        host.run("rm", folder / "filler")
        host.run("mount", "-o", "remount,size=1m", folder)
        wait_for("room", lambda: not host.agent.status()["warnings"])
        host.agent.stop(signal.SIGKILL)
        assert told(host, "a") == ["a state: down: its admin_state_up is false"]


class TestLooking(WithVlans, Routing, Scenario):
    def captured(self, sender, target, port, *words):
        """The source addresses of the first two frames of a stream of pings."""
        path = self.host.folder / "frames.pcap"
        process = capturing(self.host, port, "--count", 2, "--write", path, *words)
        with sender.pinging(target):
            assert process.wait(30) == 0
        return {frame[IP].src for frame in rdpcap(str(path))}

    def test_capture_and_counters_see_one_port_of_any_kind(self):
        self.plan_site()
        host = self.host
        self.client.model["networks"]["n1"]["subnets"]["n1-0"]["dhcp_servers"] = {"h1": "198.18.1.2"}
        self.client.create_security_group("g", egress(), ingress("tcp", 5000), ingress("icmp"))
        self.client.port("b")["security_groups"] = ["g"]
        self.client.create_port("far", "n1", "h2", "198.18.1.99")
        trunk = self.client.create_port(
            "node", "n1", "h1", "198.18.1.20", sub_ports=[{"port": "pod", "segmentation_id": 101}]
        )
        inner = self.client.create_port("pod", "n1", "h1", "198.18.1.21", security_groups=["g"])
        node = self.add_trunk_guest(host, "node", trunk["mac_address"])
        pod = self.add_vlan(node, "pod", inner["mac_address"], 101)
        node.configure("198.18.1.20/24")
        pod.configure("198.18.1.21/24")
        a, b, c, _ = self.boot_site()
        host.plug(node.tap, "node")
        self.converge()

        def counters(port):
            host.switch.drop_cached_flows()
            return host.agent.status(port)["ports"][0]

        for guest in (b, pod):
            before, others = counters(guest.name), counters("node")
            for port in (7, 8, 9):
                assert self.receivers(a, udp(a, guest, dport=port)) == []
            assert self.receivers(guest, udp(guest, a, src="198.18.1.77")) == []
            with Session(a, guest) as session:
                session.say(b"x" * 1000)
                assert session.carries()
                after = counters(guest.mac.upper())
            assert (after["id"], after["drops"] - before["drops"], after["connections"]) == (guest.name, 4, 1)
            assert 3 <= after["packets"]["sent"] - before["packets"]["sent"] < 30
            assert 1000 < after["bytes"]["received"] - before["bytes"]["received"] < 4000
            assert counters("node")["bytes"]["received"] - others["bytes"]["received"] < 1000
        assert " sent, " in host.agent.command("status", b.tap).stdout

        both = {a.address, b.address}
        assert self.captured(a, b, b.tap, "icmp") == both
        assert self.captured(a, c, "198.18.2.1", "icmp and", "src", c.address) == {c.address}
        assert self.captured(a, "198.18.1.2", "n1", "icmp") == {a.address, "198.18.1.2"}
        with b.pinging(node):
            assert self.captured(a, pod, "pod", "icmp") == {a.address, pod.address}
        with b.pinging(pod):
            assert self.captured(a, node, "node", "icmp") == {a.address, node.address}

        def state():
            return host.switch.all_flows(), host.switch.vsctl("show"), host.run("ip", "-details", "link")

        before, process = state(), capturing(host, "a")
        assert a.reaches(b)
        wait_for("a line", lambda: "ICMP echo request" in process.stdout.readline())
        [tcpdump] = family(process)
        os.kill(int(tcpdump.name), signal.SIGKILL)
        process.wait(30)
        assert state() == before
        assert "is on host h2" in host.agent.command("capture", "far").stderr
        assert "fits 3 ports" in host.agent.command("capture", "r").stderr


class TestSupportBundle(Routing, Scenario):
    def test_it_has_the_hosts_state_and_no_secret_whatever_is_down(self):
        self.plan_site()
        host = self.host
        host.agent.options["DEFAULT"] |= {
            "metadata_proxy_shared_secret": "planted-1",
            "log_file": host.folder / "agent.log",
        }
        host.agent.options |= {
            "database": {"connection": "mysql+pymysql://neutron:planted%2D2@192.0.2.9/neutron"},
            "keystone_authtoken": {"password": "planted-3", "memcache_secret_key": "planted-4"},
            "vendor": {"odd_name": "planted-5", "; password": "planted-6"},
        }
        self.boot_site()
        host.switch.vsctl(
            "set", "Bridge", "br-p1", "other_config:psk=planted-7", "external_ids:copy=planted-2"
        )
        with (host.folder / "agent.log").open("a") as log:
            log.write("an extension says: planted-1 and amqp://user:planted-8@192.0.2.9\n")

        files = unpacked(host)
        assert "missing.txt" not in files
        assert json.loads(files["status.json"])["host"] == "h1"
        assert "health" in json.loads(files["health.json"])
        assert set(json.loads(files["model.json"])["ports"]) == {"a", "b", "c"}
        assert "port a" in files["flows.json"]
        expected = {
            "history.json": "the agent has started",
            "flows/br-int.txt": "cookie=0xda",
            "ovsdb.txt": "iface-id=a",
            "namespaces/qrouter-r.txt": "198.18.2.1/24",
            "versions.txt": "Open vSwitch",
            "configuration.ini": "bridge_mappings = p1:br-p1",
            "log.txt": "an extension says",
        }
        assert [name for name, text in expected.items() if text not in files[name]] == []
        assert [name for name, text in files.items() if "planted" in text] == []

        host.agent.stop()
        (broken := host.folder / "broken.conf").write_text("[nova]\npassword planted-9\n")
        files = unpacked(host, f"--config-file={broken}")
        assert "no agent is running" in files["missing.txt"]
        assert [name for name, text in expected.items() if text not in files[name]] == []
        assert [name for name, text in files.items() if "planted" in text] == []

        host.switch.kill("ovs-vswitchd")
        host.switch.kill("ovsdb-server")
        assert "ovsdb.txt is missing" in unpacked(host)["missing.txt"]
        assert host.agent.command("support-bundle", "--output", host.folder).returncode == 2
