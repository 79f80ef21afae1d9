"""`dpagent monitor`, with real packets."""

import json
import re
import signal
import socket
from datetime import UTC, datetime

import pytest
from scapy.layers.inet import TCP
from scapy.layers.inet6 import ICMPv6ND_RA
from scapy.layers.l2 import ARP, Ether

from dpagent.lab.waiting import wait_for
from tests.functional.base import Scenario, address
from tests.functional.client import egress, ingress
from tests.functional.frames import BROADCAST, ip, tagged, udp
from tests.functional.monitoring import Monitor, send

STRANGER = "02:00:00:00:99:99"


def tcp(sender, receiver, dport, flags):
    link = Ether(src=sender.mac, dst=receiver.mac)
    return link / ip(sender.address, receiver.address) / TCP(sport=4000, dport=dport, flags=flags)


class Watched(Scenario):
    def guests_with_groups(self, **more_ports):
        """a and b are in the group web. c is not filtered."""
        self.host = self.lab.hosts.get("h1") or self.create_host()
        self.create_network("n", "local")
        self.client.create_subnet("n", "2001:db8::/64")
        self.web = self.client.create_security_group(
            "web",
            egress("udp", 8, 65535),
            egress("tcp"),
            egress("icmp"),
            ingress("icmp"),
            ingress("udp", 9),
            ingress("tcp", 80, remote_group="web"),
        )
        self.client.create_port("a", "n", "h1", address(11), "2001:db8::11", security_groups=["web"])
        self.client.create_port("b", "n", "h1", address(12), "2001:db8::12", security_groups=["web"])
        self.client.create_port("c", "n", "h1", address(13), port_security_enabled=False)
        for number, (name, fields) in enumerate(more_ports.items(), 14):
            self.client.create_port(name, "n", "h1", address(number), **fields)
        return self.boot("a", "b", "c", *more_ports)

    def switch_state(self):
        return self.host.switch.all_flows(), self.host.switch.ofctl("dump-meters", "br-int").count("meter=")

    def await_state(self, state):
        wait_for("the monitor's flows and meters to go", lambda: self.switch_state() == state)

    def send_paced(self, guest, frame, count):
        """No more at once than the switch's socket holds, so that each one is decided."""
        for _ in range(count // 100):
            send(guest, *[bytes(frame)] * 100)
            self.drain()


class TestMonitor(Watched):
    def test_each_decision_is_shown_with_its_cause_and_stays_what_it_was(self):
        self.client.create_security_group("plain", ingress("tcp", 80), ingress("udp", 9), stateful=False)
        a, b, c, closed, down, plain = self.guests_with_groups(
            closed={"security_groups": []},
            down={"admin_state_up": False},
            plain={"security_groups": ["plain"]},
        )
        agent, idle = self.host.agent, self.switch_state()
        drops, only_b = Monitor(self.host, "--json"), Monitor(self.host, address(12), "--json", "--allowed")
        everything, text = Monitor(self.host, "--allowed", "--json"), Monitor(self.host, "b", "--allowed")

        from_a = Ether(src=a.mac, dst=b.mac)
        claim = ARP(hwsrc=a.mac, psrc=address(99), pdst=b.address)
        forged_mac = udp(a, b, src_mac=STRANGER)
        for sender, frame, port, cause, words in [
            (a, udp(a, b, 22), "b", "ingress_rules", "no ingress rule of group web allows it"),
            (a, udp(a, b, 7), "a", "egress_rules", "no egress rule of group web allows it"),
            (a, udp(a, b, 7, src="2001:db8::11", dst="2001:db8::12"), "a", "egress_rules", "no egress rule"),
            (a, udp(a, closed), "closed", "ingress_rules", "the port is in no security group"),
            (c, udp(c, plain, 10), "plain", "ingress_rules", "no ingress rule of group plain"),
            (a, forged_mac, "a", "port_security", f"{STRANGER} is not the port's MAC, which is {a.mac}"),
            (a, tagged(udp(a, b), 7), "a", "port_security", "it has the VLAN tag 7"),
            (a, udp(a, b, src=address(98)), "a", "port_security", f"{address(98)} with MAC {a.mac} is not"),
            (a, Ether(src=a.mac, dst=BROADCAST) / claim, "a", "port_security", f"{address(99)} with MAC"),
            (a, udp(a, b, 68, sport=67), "a", "port_security", "may not answer DHCP"),
            (a, from_a / ip("2001:db8::11", "ff02::1") / ICMPv6ND_RA(), "a", "port_security", "router adv"),
            (
                a,
                Ether(src=a.mac, dst=BROADCAST) / ARP(hwsrc=STRANGER, psrc="0.0.0.0", pdst=b.address),
                "a",
                "port_security",
                f"it announces {STRANGER}",
            ),
            (a, Ether(src=a.mac, dst=b.mac, type=0x88B5), "a", "egress_rules", "ethertype 0x88b5 is not"),
            (a, tcp(a, b, 80, "SF"), "a", "invalid_state", "fits no connection"),
            (down, udp(down, b), "down", "port_state", "its admin_state_up is false"),
        ]:
            before = len(drops.reports(port=port))
            assert self.receivers(sender, frame) == [], words

            def shown(port=port, before=before, words=words):
                return [each for each in drops.reports(port=port)[before:] if words in each["reason"]]

            assert wait_for(words, shown)[0]["cause"] == cause

        [refused] = drops.reports(destination_port=22)
        assert abs((datetime.now(UTC) - datetime.fromisoformat(refused.pop("time"))).total_seconds()) < 600
        assert refused == {
            "verdict": "dropped",
            "port": "b",
            "port_name": None,
            "direction": "ingress",
            "source_mac": a.mac,
            "destination_mac": b.mac,
            "protocol": "udp",
            "source": a.address,
            "destination": b.address,
            "source_port": 4000,
            "destination_port": 22,
            "icmp_type": None,
            "icmp_code": None,
            "cause": "ingress_rules",
            "reason": "no ingress rule of group web allows it",
            "security_groups": [],
        }

        # A connection shows once at each end, however many packets it has.
        assert a.connects(b, 80)
        for flags in ("A", "SA", "S"):
            assert self.receivers(c, tcp(c, plain, 80, flags)) == ["plain"]
        assert self.receivers(c, udp(c, plain)) == ["plain"]
        everything.await_report(port="plain", protocol="udp", verdict="allowed")
        opened = everything.reports(verdict="allowed", destination_port=80)
        assert [(each["port"], each["direction"], each["security_groups"]) for each in opened] == [
            ("a", "egress", ["web"]),
            ("b", "ingress", ["web"]),
            ("plain", "ingress", ["plain"]),
        ]
        rule = "{direction: ingress, ethertype: IPv4, protocol: tcp, port_range_min: 80, port_range_max: 80"
        assert opened[1]["reason"] == f"group web has the rule {rule}, remote_group: web}}"

        # The reply to a connection whose rule has gone, also while the port's pause lasts.
        assert self.receivers(c, udp(c, b, sport=4001)) == ["b"]
        self.web["rules"].remove(ingress("udp", 9))
        self.apply()
        for _ in range(3):
            assert self.receivers(b, udp(b, c, 4001, sport=9)) == []
        wait_for("the replies", lambda: len(only_b.reports(source_port=9, verdict="dropped")) == 3)
        assert "allows its connection any more" in only_b.reports(source_port=9)[0]["reason"]

        assert {each["port"] for each in only_b.reports()} == {"b"}
        assert drops.reports(verdict="allowed") == []
        assert drops.skipped() == everything.skipped() == 0
        line = f"dropped to b: udp {a.address}:4000 > {b.address}:22: no ingress rule of group web allows it"
        assert line in [each.partition(" ")[2] for each in text.lines()]
        assert agent.command("verify").returncode == 0
        verdicts = [agent.command("trace", "--from=a", "--to=b", f"--tcp={port}") for port in (80, 81)]
        assert [each.returncode for each in verdicts] == [0, 1]
        assert "no ingress rule" in " ".join(verdicts[1].stdout.split())

        # The others go on when one is killed, and the last takes all the flows with it.
        for monitor in (everything, text, drops):
            monitor.kill()
        send(a, udp(a, b, 23))
        only_b.await_report(destination_port=23)
        self.web["rules"].append(ingress("udp", 9))
        self.apply()
        only_b.process.send_signal(signal.SIGINT)
        assert only_b.process.wait() == 130
        self.await_state(idle)

    def test_a_flood_is_counted_hides_no_other_port_and_a_restart_ends_the_watch(self):
        self.create_host().agent.options["metrics"] = {"listen_port": 9100}
        self.client.create_host("h2", "192.0.2.2")
        a, b, c = self.guests_with_groups()
        self.client.create_port("far", "n", "h2", address(50))
        self.client.create_port("late", "n", "h1", address(51), security_groups=["web"])
        self.apply()
        agent = self.host.agent
        for port, complaint in (("nobody", "'nobody'"), ("far", "run this on host h2")):
            refusal = agent.command("monitor", port)
            assert (refusal.returncode, complaint in refusal.stderr) == (1, True), refusal.stderr

        with a.pinging(c) as stream:
            monitor = Monitor(self.host, "--json")
            [late] = self.boot("late")
            for number in range(10):
                self.send_paced(b, udp(b, c, 7), 300)
                send(late, udp(late, c, 7, sport=number + 1))
            wait_for("the count", lambda: self.accounted(monitor) >= 3000)
        assert stream.lost == 0
        assert self.accounted(monitor) == 3000
        assert monitor.skipped() > 0
        monitor.await_report(port="late", source_port=10)
        assert [each["source_port"] for each in monitor.reports(port="late")] == list(range(1, 11))
        counted = re.compile('dpagent_port_drops_total{cause="egress_rules",port="late"} [1-9]')
        scrape = "busybox", "wget", "-qO-", "http://127.0.0.1:9100/metrics"
        wait_for("the drop counter", lambda: counted.search(self.host.run(*scrape)))

        agent.kill_and_restart()
        assert monitor.process.wait(30) == 1
        assert "the agent has stopped" in monitor.lines()[-1]
        flows, meters = self.switch_state()
        assert meters == 0
        assert [flow for flow in flows["br-int"] if "table=91" in flow or "resubmit(,91)" in flow] == []

    def accounted(self, monitor):
        return len(monitor.reports(port="b")) + monitor.skipped()


@pytest.mark.long
class TestMonitorAtLength(Watched):
    def test_subports_and_a_restart_of_the_switch(self):
        self.create_host()
        self.create_network("inner", "local")
        self.client.create_port("sub", "inner", "h1", address(40), security_groups=[])
        a, b, _ = self.guests_with_groups()
        self.client.port("a")["sub_ports"] = [{"port": "sub", "segmentation_id": 7}]
        self.apply()
        sub, parent = Monitor(self.host, "sub", "--json"), Monitor(self.host, "a", "--json")
        own = udp(a, b, src=address(40), src_mac=self.client.port("sub")["mac_address"])
        send(a, tagged(udp(a, b, 1), 7), tagged(own, 7, 8), tagged(own, 7), tagged(udp(a, b, 2), 9))
        sub.await_report(destination_port=9)
        for report, words in zip(
            sub.reports(), ("is not the port's MAC", "two VLAN tags", "in no security group"), strict=True
        ):
            assert words in report["reason"]
        assert "no such subport" in parent.await_report(destination_port=2)["reason"]

        state = self.switch_state()
        self.host.switch.restart("ovs-vswitchd")
        self.await_state(state)
        self.converge()
        self.send_paced(a, udp(a, b, 7), 1000)
        wait_for("the count", lambda: len(parent.reports(destination_port=7)) + parent.skipped() == 1000)

    def test_a_reader_that_stops_is_told_what_it_missed(self):
        a, b, _ = self.guests_with_groups()
        idle = self.switch_state()
        stopped, brisk = Monitor(self.host, "--json"), Monitor(self.host, "--json")
        stopped.process.send_signal(signal.SIGSTOP)

        def has_shown_many():
            self.send_paced(a, udp(a, b, 7), 100)
            self.send_paced(b, udp(b, a, 7), 100)
            sent.append(200)
            return len(brisk.reports(destination_port=7)) > 2000

        sent = []
        wait_for("more than the sockets hold", has_shown_many, 120, 0.3)
        stopped.process.send_signal(signal.SIGCONT)
        for monitor in (brisk, stopped):
            wait_for(
                "the count", lambda m=monitor: len(m.reports(destination_port=7)) + m.skipped() == sum(sent)
            )
        assert len(stopped.reports(destination_port=7)) < 1000

        # One that is killed with lines unread is noticed too, and so is one watcher too many.
        request = json.dumps({"command": "monitor", "port": None, "allowed": False}).encode() + b"\n"
        clients = [socket.socket(socket.AF_UNIX) for _ in range(14)]
        for client in clients:
            client.connect(str(self.host.state_path / "control.sock"))
            client.sendall(request)
            client.recv(1)
        assert "16 monitors are running" in self.host.agent.command("monitor").stderr
        for client in clients:
            client.close()
        stopped.kill()
        brisk.kill()
        self.await_state(idle)

    def test_a_switch_that_refuses_the_flows_fails_the_monitor_alone(self):
        a, b, _ = self.guests_with_groups()
        idle = self.switch_state()
        limit = "--id=@t", "create", "Flow_Table", "flow_limit=1", "overflow_policy=refuse"
        self.host.switch.vsctl("--", *limit, "--", "set", "Bridge", "br-int", "flow_tables:91=@t")
        refusal = self.host.agent.command("monitor")
        assert (refusal.returncode, "the switch refuses" in refusal.stderr) == (1, True), refusal.stderr
        assert self.host.agent.converge()["warnings"] == []
        self.await_state(idle)
        assert a.reaches(b)
