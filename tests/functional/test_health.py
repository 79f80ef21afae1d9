"""Ordinary faults around the agent show in `status`, name their place, and clear by themselves."""

import contextlib
import json
import re
import signal
import socket
import struct
import time
from pathlib import Path

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from dpagent.lab.waiting import wait_for
from tests.functional.base import Scenario, address
from tests.functional.checkup import alarms, await_faults, await_health, faults, health, set_switch_port
from tests.functional.failover import Failover
from tests.functional.frames import Tap, broadcast, tagged
from tests.functional.routing import FLOATING_A, FLOATING_B, GATEWAY, WORLD
from tests.functional.test_distributed import Distributed

ETC = Path(__file__).parents[2] / "etc"
WRONG_MAC = "02:00:00:00:0b:ad"
_SO_TIMESTAMP, _ALL_PROTOCOLS = 29, 3


def page(host, path):
    return host.run("busybox", "wget", "-qO-", f"http://127.0.0.1:9476{path}")


def samples(host):
    return [
        each for family in text_string_to_metric_families(page(host, "/metrics")) for each in family.samples
    ]


def shipped_queries():
    rules = yaml.safe_load((ETC / "prometheus-alerts.yaml").read_text())
    dashboard = json.loads((ETC / "grafana-dashboard.json").read_text())
    return [
        *(rule["expr"] for group in rules["groups"] for rule in group["rules"]),
        *(target["expr"] for panel in dashboard["panels"] for target in panel["targets"]),
        *(each["query"] for each in dashboard["templating"]["list"]),
    ]


def assert_shipped_queries_fit(found):
    """Each metric that they name exists, with the labels and the values that they select."""
    named = re.findall(r"\b((?:dpagent|process)_\w+)(?:\{(.*?)\})?", " ".join(shipped_queries()))
    assert len(named) > 30
    for name, selector in named:
        labels = [each.labels for each in found if each.name == name]
        assert labels, name
        for label, pattern in re.findall(r'(\w+)(?:=~?|!=)"(.*?)"', selector):
            for value in () if label in ("instance", "job") else pattern.split("|"):
                assert any(each.get(label) == value for each in labels), (name, label, value)


class TestFaults(Scenario):
    def plan(self):
        """h1 has one of everything. h2 and h3 share an overlay with it, and h4 shares nothing."""
        self.host = self.create_host("h1", tunnels=True, physnets=["p1", "p2"])
        self.host.agent.options["metrics"] = {"listen_port": 9476}
        self.host.agent.options["agent"]["extensions"] = "qos"
        # These two run no agent.
        self.peers = [self.create_host(name, tunnels=True) for name in ("h2", "h3")]
        for peer in self.peers:
            del self.lab.hosts[peer.name]
        self.client.create_host("h4", "192.0.2.44")
        self.create_network("n1", "vxlan", 1, dhcp_servers={"h1": address(2)})
        self.create_network("n2", "vxlan", 2)
        self.create_network("static", "vxlan", 3)
        self.client.create_network("wan", "flat", physnet="p1")
        self.client.create_subnet("wan", "203.0.113.0/24", gateway_ip=WORLD)
        self.client.create_router("r", "h1", external_gateway={"network": "wan", "fixed_ips": [GATEWAY]})
        self.client.model["routers"]["pair"] = {"hosts": ["h1", "h2"], "ha_network": "sync"}
        self.client.create_network("sync", "vxlan", 9)
        places = [("n1", "h1")] * 3 + [("n2", "h1"), ("static", "h1"), ("n1", "h2"), ("n1", "h3")]
        for number, (name, place) in enumerate(zip("abcdefg", places, strict=True), 11):
            self.client.create_port(name, *place, address(number))

    def test_eight_faults_show_and_clear_and_never_touch_ports_or_readiness(self):
        self.plan()
        host, (h2, h3) = self.host, self.peers
        world = self.create_outsider(host, "br-p1", "world", WORLD)
        a, b, c, d, _ = self.boot(*"abcde")
        checked = [
            *((check, "h1") for check in ("switch", "underlay", "tap", "mac")),
            *((check, peer) for check in ("peer", "mtu") for peer in ("h2", "h3")),
            *(("physnet", "p1"), ("physnet", "p2"), ("gateway", "r"), ("dhcp", "n1"), ("dnsmasq", "n1")),
        ]
        assert c.lease()
        assert await_health(host, *checked).keys() == set(checked)
        assert alarms(host) == []
        flow_mods = host.agent.status()["flow_mods_sent"]

        host.run("kill", "-STOP", *host.dnsmasq_pids()["n1"])
        set_switch_port(self.lab, h2, "nic1", "down")
        set_switch_port(self.lab, h3, "nic1", "mtu 1400")
        set_switch_port(self.lab, host, "nic3", "down")
        world.ip("address flush dev eth0")
        host.ip(f"link set {a.tap} down")
        b.ip(f"link set eth0 address {WRONG_MAC}")
        assert not b.reaches(c, seconds=0)
        assert d.try_lease(tries=2) is None
        expected = {
            ("physnet", "p2"): "failed physnet p2: nic3 has no carrier",
            ("peer", "h2"): "failed host h2 does not answer pings at 192.0.2.2",
            ("mtu", "h3"): "failed the MTU of the path to host h3 at 192.0.2.3 is too small.* 1500 bytes",
            ("gateway", "r"): f"failed router r: its gateway {WORLD} on segment wan does not answer",
            ("dnsmasq", "n1"): "failed the DHCP server of segment n1: dnsmasq does not answer",
            ("tap", "a"): f"failed port a: its interface {a.tap} is set down",
            ("dhcp", "n2"): "warning port d asks for an address, and segment n2 has no DHCP server",
            ("mac", "b"): f"warning port b has the MAC {b.mac}, but its guest sends from {WRONG_MAC};",
        }
        for key, row in await_faults(host, *expected).items():
            assert re.match(expected[key], f"{row['result']} {row['reason']}")
            assert ("MTU" in row["reason"]) == (key == ("mtu", "h3"))

        text, found = host.agent.command("status").stdout, samples(host)
        assert text.splitlines()[1] == "Failed (physnet): physnet p2: nic3 has no carrier"
        assert text.splitlines()[2].startswith("  Remedy: check the bridge's NIC")
        series = [each.labels for each in found if each.name == "dpagent_health_fault"]
        assert {"check": "mtu", "resource": "h3", "result": "failed"} in series
        assert_shipped_queries_fit(found)
        assert page(host, "/ready") == "ready\n"
        status = host.agent.status()
        assert {port["state"] for port in status["ports"]} == {"active"}
        assert status["flow_mods_sent"] == flow_mods

        set_switch_port(self.lab, h2, "nic1", "up")
        set_switch_port(self.lab, h3, "nic1", "mtu 1600")
        set_switch_port(self.lab, host, "nic3", "up")
        world.configure(f"{WORLD}/24")
        host.ip(f"link set {a.tap} up")
        b.ip(f"link set eth0 address {b.mac}")
        self.client.model["networks"]["n2"]["subnets"]["n2-0"]["dhcp_servers"] = {"h1": address(2)}
        self.apply()
        await_health(host, *checked, ("dhcp", "n2"))
        assert "ok, no fault found" in host.agent.command("status").stdout.splitlines()[1]


def outgoing_times(node, device, seconds):
    """Of the ARP and IPv4 packets that the node's own stack sends, as the kernel stamped them."""
    with node.open_socket(socket.AF_PACKET, socket.SOCK_RAW) as listener:
        listener.setsockopt(socket.SOL_SOCKET, _SO_TIMESTAMP, 1)
        with node.entered():
            listener.bind((device, _ALL_PROTOCOLS))
        listener.settimeout(0.2)
        times, deadline = [], time.monotonic() + seconds
        while time.monotonic() < deadline:
            with contextlib.suppress(TimeoutError):
                data, [(_, _, stamp)], _, (_, _, kind, *_) = listener.recvmsg(64, 64)
                if kind == socket.PACKET_OUTGOING and data[12:14] in (b"\x08\x06", b"\x08\x00"):
                    whole, micro = struct.unpack("ll", stamp)
                    times.append(whole + micro / 1e6)
    return times


@pytest.mark.long
class TestBounds(Scenario):
    @pytest.mark.parametrize("are_alive", [True, False])
    def test_a_thousand_peers_cost_twenty_packets_a_second_and_the_option_stops_them(self, are_alive):
        host, far = (
            self.create_host(name, tunnels=True, underlay="198.19.0.{}/16") for name in ("h1", "far")
        )
        del self.lab.hosts["far"]
        self.client.create_network("n", "vxlan", 1)
        self.client.create_subnet("n", "198.18.0.0/16")
        self.client.create_port("a", "n", "h1", "198.18.0.1")
        for number in range(1000):
            tail = f"{1 + number // 250}.{1 + number % 250}"
            self.client.create_host(f"peer{number}", f"198.19.{tail}")
            self.client.create_port(f"p{number}", "n", f"peer{number}", f"198.18.{tail}")
        if are_alive:
            # Behind a router, so that they don't fill the machine's one table of neighbours.
            far.ip("route add local 198.19.0.0/21 dev lo", "route add 198.19.0.1 dev br-underlay table local")
            host.ip(*(f"route add 198.19.{n}.0/24 via 198.19.0.2" for n in range(1, 5)))
            for one, other, last in ((host, far, 2), (far, host, 1)):
                mac = other.path("/sys/class/net/br-underlay/address").read_text().strip()
                one.ip(f"neighbour replace 198.19.0.{last} lladdr {mac} dev br-underlay")
        self.boot("a")
        times = outgoing_times(host, "br-underlay", 30)
        busiest = max(sum(start <= each < start + 1 for each in times) for start in times)
        print(f"{len(times)} packets, at most {busiest} in a second")
        assert len(times) > 100
        assert busiest <= 20
        if are_alive:
            await_health(host, *(("mtu", f"peer{number}") for number in range(1000)))
        else:
            wait_for("the first faults", lambda: len(faults(host)) > 5, 60, 0.5)
            assert {row["result"] for key, row in health(host).items() if key[0] in ("peer", "mtu")} == {
                "failed"
            }
            assert "more, which --json lists" in host.agent.command("status").stdout

        host.agent.options["agent"]["health_probes"] = False
        host.agent.kill_and_restart()
        host.ip("neighbour flush all")
        assert outgoing_times(host, "br-underlay", 12) == []
        assert {check for check, _ in await_health(host, ("tap", "h1"))} == {
            "switch",
            "underlay",
            "tap",
            "mac",
        }


@pytest.mark.long
class TestLinks(Scenario):
    def test_an_ipv6_underlay_own_cable_own_mtu_and_a_frozen_switch(self):
        host, peer = (
            self.create_host(name, tunnels=True, physnets=["p1"], underlay="2001:db8::{}/64")
            for name in ("h1", "h2")
        )
        self.create_network("n1", "vxlan", 1)["mtu"] = 1430
        self.create_network("jumbo", "vlan", 7, "p1")
        for number, (name, *place) in enumerate(
            [("a", "n1", "h1"), ("b", "n1", "h2"), ("c", "jumbo", "h1")], 11
        ):
            self.client.create_port(name, *place, address(number))
        self.boot("a", "b", "c")
        well = ("mtu", "h2"), ("physnet", "p1"), ("underlay", "h1"), ("tap", "h1"), ("switch", "h1")
        assert await_health(host, *well)["mtu", "h2"]["reason"] == "packets of 1500 bytes pass"

        self.client.model["networks"]["n1"]["mtu"] = 1431
        self.client.model["networks"]["jumbo"]["mtu"] = 9000
        self.apply()
        found = await_faults(host, ("mtu", "h2"), ("physnet", "p1"))
        assert "1501 bytes" in found["mtu", "h2"]["reason"]
        assert "nic2 has an MTU of 1600, and network jumbo needs 9000" in found["physnet", "p1"]["reason"]
        self.client.model["networks"]["n1"]["mtu"] = self.client.model["networks"]["jumbo"]["mtu"] = 1430
        self.apply()
        await_health(host, *well)

        set_switch_port(self.lab, host, "nic1", "down")
        found = await_faults(host, ("underlay", "h1"), ("peer", "h2"))
        assert found["underlay", "h1"]["reason"] == "the underlay of host h1: nic1 has no carrier"
        await_faults(peer, ("peer", "h1"))
        set_switch_port(self.lab, host, "nic1", "up")
        await_health(host, *well)

        needing_it = {"physnet", "tap", "mac"}
        for daemon in host.switch.processes.values():
            daemon.send_signal(signal.SIGSTOP)
            wait_for("the switch's row", lambda: ("switch", "h1") in faults(host), 90, 0.5)
            wait_for("no stale ok", lambda: not needing_it & {check for check, _ in health(host)}, 60, 0.5)
            assert "can't be checked" in faults(host)["checks", "links"]["reason"]
            daemon.send_signal(signal.SIGCONT)
            await_health(host, *well)


@pytest.mark.long
class TestGuests(Scenario):
    def test_only_a_guest_that_is_really_cut_off_is_named(self):
        host = self.create_host(physnets=["p1"])
        self.create_network("n")
        self.create_network("outside", "vlan", 7, "p1")
        self.create_network("misplaced", dhcp_servers={"h1": address(2)})
        host.agent.options["DEFAULT"]["services"] = "l2"
        pair = {"ip_address": address(50), "mac_address": WRONG_MAC}
        self.client.create_port("paired", "n", "h1", address(11), allowed_address_pairs=[pair])
        self.client.create_port("open", "n", "h1", address(12), port_security_enabled=False)
        self.client.create_port("stray", "n", "h1", address(13))
        self.client.create_port("sub", "n", "h1", address(14))
        self.client.create_port(
            "trunk", "n", "h1", address(15), sub_ports=[{"port": "sub", "segmentation_id": 5}]
        )
        self.client.create_port("metal", "outside", "h1", address(16))
        self.client.create_port("lost", "misplaced", "h1", address(17))
        early = self.client.create_port("early", "n", "h1", address(18), admin_state_up=False)
        guests = paired, unsecured, stray, trunk, metal, _, too_early = self.boot(
            "paired", "open", "stray", "trunk", "metal", "lost", "early"
        )
        outsider = self.create_outsider(host, "br-p1", "outsider", address(99))

        def send(guest, frame):
            with Tap(guest) as tap:
                tap.send(frame)

        send(too_early, broadcast(too_early))
        for guest in (paired, unsecured, outsider):
            send(guest, broadcast(guest, src_mac=WRONG_MAC))
        send(trunk, tagged(broadcast(trunk), 6))
        # One exchange on a physnet may well have been answered by a server of the site's.
        assert metal.try_lease(tries=2) is None
        early["admin_state_up"] = True
        self.apply()
        assert len(host.switch.flows("br-int", learnt=True)) < len(guests)
        found = await_faults(host, ("dhcp", "misplaced"))
        assert "no host runs a DHCP server for subnet 198.51.100.0/24" in found["dhcp", "misplaced"]["reason"]
        assert len(alarms(host)) == 1
        self.client.delete("ports", "lost")
        self.apply()
        await_health(host, ("mac", "h1"))

        send(stray, broadcast(stray, src_mac=WRONG_MAC))
        seen = set()

        def has_lasted():
            send(trunk, tagged(broadcast(trunk), 5))
            assert metal.try_lease(tries=2) is None
            seen.update(now := {(*key, row["result"]) for key, row in faults(host).items()})
            return now == {("mac", "sub", "failed"), ("dhcp", "outside", "warning")}

        wait_for("the lasting faults alone", has_lasted, 90)
        assert {each for each in seen if each[1] not in ("sub", "outside")} == {("mac", "stray", "warning")}


@pytest.mark.long
class TestHaRouters(Failover, Scenario):
    def test_a_standby_checks_its_gateway_and_neither_a_failover_nor_a_restart_is_a_fault(self):
        self.plan_ha_site()
        a, _, world = self.boot_ha_site()
        master, standby = self.await_roles(self.hosts)
        with a.pinging(world) as stream:
            for host in self.hosts:
                await_health(host, ("gateway", "r"), ("mtu", "far"))
            standby.agent.kill_and_restart()
            await_health(standby, ("gateway", "r"), ("mtu", "far"))
        assert stream.lost == 0
        assert master.agent.command("failover", "r").returncode == 0
        master, standby = self.await_roles(self.hosts)
        standby.switch.restart("ovsdb-server")
        for host in self.hosts:
            await_health(host, ("gateway", "r"), ("switch", host.name), ("physnet", "p1"))
        assert [alarms(host) for host in self.lab.hosts.values()] == [[], [], []]

        # The userspace switch stalls without its database, which may have moved the router again.
        master, standby = self.await_roles(self.hosts)
        world.ip("address flush dev eth0")
        results = [
            await_faults(host, ("gateway", "r"))["gateway", "r"]["result"] for host in (master, standby)
        ]
        assert results == ["failed", "warning"]
        world.configure(f"{WORLD}/24")
        for host in self.hosts:
            await_health(host, ("gateway", "r"))


@pytest.mark.long
class TestDistributedRouters(Distributed):
    def test_each_host_with_a_way_out_checks_it_in_both_families(self):
        self.plan_distributed_site()
        self.router["floating_ips"] = {FLOATING_A: "a", FLOATING_B: "b"}
        world = self.create_outsider(self.h1, "br-p1", "world", WORLD)
        world.configure("2001:db8:ffff::1/64")
        self.boot("a", "b")
        key = "gateway", "r"
        assert "2001:db8:ffff::1" in await_health(self.snat, key)[key]["reason"]
        await_health(self.h1, key)
        assert key not in await_health(self.h2, ("mtu", "snat"))
        assert [alarms(host) for host in self.lab.hosts.values()] == [[], [], []]

        world.ip("address del 2001:db8:ffff::1/64 dev eth0")
        reason = await_faults(self.snat, key)[key]["reason"]
        assert reason == "router r: its gateway 2001:db8:ffff::1 on segment wan does not answer"
        assert not faults(self.h1)
        world.ip("address flush dev eth0")
        assert await_faults(self.h1, key)[key]["result"] == "failed"
        # The gateway comes back as another machine.
        world.ip(f"link set eth0 address {WRONG_MAC}")
        world.configure(f"{WORLD}/24", "2001:db8:ffff::1/64")
        for host in (self.snat, self.h1):
            await_health(host, key)
