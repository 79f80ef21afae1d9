"""A packet moves at each size that the docs claim, and one step beyond it the status says why not."""

import re
from ipaddress import IPv4Address
from types import SimpleNamespace

import pytest
from scapy.layers.inet import IP
from scapy.layers.l2 import ARP, Ether

from tests.functional.base import Scenario, address
from tests.functional.client import egress, ingress
from tests.functional.frames import BROADCAST, Tap, broadcast, udp
from tests.functional.test_security_groups import FirewallScenario


def far(number):
    return str(IPv4Address("198.18.0.1") + number)


class TestFloods(Scenario):
    @pytest.mark.parametrize(("peers", "reached"), [(1000, 1000), (2561, 2560)])
    def test_a_broadcast_reaches_every_peer_up_to_the_limit(self, peers, reached):
        host, router = self.create_host(tunnels=True), self.create_host("router", tunnels=True)
        self.create_network("n", "vxlan", 7)
        self.client.create_port("a", "n", "h1", address(11))
        for number in range(peers):
            self.client.create_host(f"peer{number}", far(number))
            self.client.create_port(f"p{number}", "n", f"peer{number}")
        host.ip("route add 198.18.0.0/15 via 192.0.2.2")
        assert host.attempt("ping", "-c", 1, "-w", 10, "192.0.2.2").returncode == 0
        [a] = self.boot("a")
        asking = Ether(src=a.mac, dst=BROADCAST) / ARP(hwsrc=a.mac, psrc=a.address, pdst=address(99))
        for frame in (broadcast(a), asking):
            with (
                Tap(a) as out,
                Tap(router, "br-underlay" if host.switch.datapath_type == "system" else "nic1") as wire,
            ):
                out.send(frame)
                self.drain()
                copies = [Ether(data) for data in wire.raw_frames() if bytes(frame) in data]
            assert sorted(each[IP].dst for each in copies) == sorted(map(far, range(reached)))
        assert ("reaches only 2,560" in str(host.agent.status()["warnings"])) == (peers > reached)
        assert host.agent.kill_and_restart()["flow_mods_sent"] == 0


class TestRules(FirewallScenario):
    def boot_with_a_sender_of_any_address(self):
        self.client.port("b")["port_security_enabled"] = False
        return self.boot("a", "b", "x")

    def assert_a_pays_alone(self, b, x, reason):
        for status in (self.apply(), self.host.agent.kill_and_restart()):
            ports = {port["id"]: port for port in status["ports"]}
            assert [port["state"] for port in ports.values()] == ["error", "active", "active"]
            assert reason in ports["a"]["reason"]
        assert self.passes(b, x)

    def test_a_port_has_rules_worth_50000_flows(self):
        self.build(*(ingress("udp", 9, remote_ip_prefix=far(number)) for number in range(12_500)))
        a, b, x = self.boot_with_a_sender_of_any_address()
        assert [self.passes(b, a, src=far(number)) for number in (0, 12_499, 12_500)] == [True, True, False]
        self.rules.append(ingress("udp", 10, ethertype="IPv4"))
        self.assert_a_pays_alone(b, x, "they need 50,004 flows")
        self.rules[:] = [ingress("udp", 9)]
        self.apply()
        assert self.passes(b, a)

    @pytest.mark.parametrize("stateful", [True, False])
    def test_a_port_has_1000_groups_with_those_that_they_name(self, stateful):
        self.build(stateful=stateful)
        for number in range(1000):
            # The sender is in every one, which costs the most lookups.
            self.client.create_address_group(f"set{number}", far(0))
        for number in range(999):
            self.rules.append(ingress("udp", 1000 + number, remote_address_group=f"set{number}"))
        a, b, x = self.boot_with_a_sender_of_any_address()
        assert all(self.passes(b, a, port, src=far(0)) for port in range(1000, 1999, 111))
        assert not self.passes(b, a, 1999, src=far(0))
        assert "resubmit" not in (self.host.switch.folder / "ovs-vswitchd.log").read_text()
        self.rules.append(ingress("udp", 9, remote_address_group="set999"))
        self.assert_a_pays_alone(b, x, "they are 1,001 groups")

    def test_an_address_group_has_50000_addresses(self):
        self.build(ingress("udp", 9, remote_address_group="many"), ingress("udp", 7))
        addresses = self.client.create_address_group("many", *map(far, range(50_000)))["addresses"]
        a, b, _ = self.boot_with_a_sender_of_any_address()
        assert [self.passes(b, a, src=far(number)) for number in (0, 49_999, 50_000)] == [True, True, False]
        addresses.append(far(50_000))
        assert "address group many: it has 50,001 addresses" in str(self.apply()["warnings"])
        assert [self.passes(b, a, port, src=far(0)) for port in (7, 9)] == [True, False]


class TestCrowdedHost(Scenario):
    def passes(self, sender, receiver, source):
        return self.receivers(sender, udp(sender, receiver, 443, src=source)) == [receiver.name]

    def build(self, ports):
        """`web` and the last of the others are guests. The rest are plugged, and have no guest."""
        self.host = self.create_host()
        self.create_network("n")
        self.rules = [ingress("udp", 443, remote_ip_prefix=far(number)) for number in range(150)]
        self.rules = self.client.create_security_group("web", *self.rules)["rules"]
        self.client.create_port("web", "n", "h1", address(11), security_groups=["web"])
        self.client.create_port("sender", "n", "h1", port_security_enabled=False)
        for number, rules in enumerate(ports):
            self.client.create_security_group(f"g{number}", *rules)
            self.client.create_port(
                f"p{number}", "n", "h1", address(100 + number), security_groups=[f"g{number}"]
            )
        names = [f"p{number}" for number in range(len(ports) - 1)]
        self.apply()
        self.host.ip(*(f"link add {name} type veth peer {name}-end" for name in names))
        self.host.plug_many(names)
        guests = self.boot("web", "sender", f"p{len(names)}")
        assert {port["state"] for port in self.converge()["ports"]} == {"active"}
        return guests

    def test_4000_rules_of_others_for_the_same_service_block_no_port(self):
        rules = [ingress("udp", 443, remote_ip_prefix=far(number)) for number in range(200, 4200)]
        web, sender, last = self.build([rules[start : start + 100] for start in range(0, 4000, 100)])
        assert [self.passes(sender, web, far(number)) for number in (149, 4199)] == [True, False]
        assert [self.passes(sender, last, far(number)) for number in (149, 4199)] == [False, True]

    def test_90_groups_that_name_each_other_cost_anothers_change_nothing(self):
        def naming_all_but(own):
            return [ingress("udp", 443, remote_group=f"g{number}") for number in range(90) if number != own]

        web, sender, last = self.build([naming_all_but(number) for number in range(90)])
        assert [self.passes(sender, last, address(number)) for number in (100, 189)] == [True, False]
        assert self.passes(sender, web, far(149))
        before = self.converge()["flow_mods_sent"]
        self.rules.pop()
        assert self.apply()["flow_mods_sent"] - before == 4
        assert not self.passes(sender, web, far(149))


@pytest.mark.long
@pytest.mark.timeout(1200)
class TestLargeHosts(Scenario):
    """The switch's dummy ports take and count real frames, without a device each."""

    def plug(self, names):
        self.host = self.create_host(datapath_type="dummy")
        self.apply()
        for start in range(0, len(names), 700):
            self.host.plug_many(names[start : start + 700])
        return self.host.agent.converge(900)

    def reached(self, sender, receiver_mac, dport=9):
        """The ports that have got a frame since the last call."""

        def counters():
            listing = self.host.switch.ofctl("--names", "dump-ports", "br-int")
            return dict(re.findall(r'port +"?([\w-]+)"?: rx.*\s+tx pkts=(\d+)', listing))

        port, before = self.client.port(sender), counters()
        source = SimpleNamespace(mac=port["mac_address"], address=port["fixed_ips"][0])
        target = "255.255.255.255" if receiver_mac == BROADCAST else far(0)
        frame = udp(source, None, dport, dst=target, dst_mac=receiver_mac)
        self.host.switch.appctl("netdev-dummy/receive", sender, bytes(frame).hex())
        self.drain()
        return {name for name, count in counters().items() if count != before[name]}

    def test_5000_ports_of_which_2000_share_a_segment(self):
        names = [f"p{number}" for number in range(5000)]
        for number, name in enumerate(names):
            network, group = "big" if number < 2000 else f"n{number // 25}", f"g{number // 100}"
            self.client.create_network(network, "local")
            self.client.create_subnet(network, "198.18.0.0/16")
            self.client.create_security_group(group, egress(), ingress("udp", 9, remote_group=group))
            self.client.create_port(name, network, "h1", far(number), security_groups=[group])
        assert {port["state"] for port in self.plug(names)["ports"]} == {"active"}
        assert self.reached("p0", BROADCAST) == set(names[1:2000])
        last = self.client.port("p4999")["mac_address"]
        assert (self.reached("p4998", last), self.reached("p4998", last, 10)) == ({"p4999"}, set())

    def test_4094_segments_and_no_more(self):
        names = [f"p{number}" for number in range(4095)]
        for number, name in enumerate(names):
            self.client.create_network(f"n{number}", "local")
            self.client.create_subnet(f"n{number}", "198.18.0.0/16")
            self.client.create_port(name, f"n{number}", "h1", far(0))
        [refused] = (port for port in self.plug(names)["ports"] if port["state"] != "active")
        assert "4094 segments" in refused["reason"]
        name = next(name for name in reversed(names) if name != refused["id"])
        self.client.create_port("mate", self.client.port(name)["network"], "h1", far(1))
        self.host.plug_many(["mate"])
        self.apply()
        assert self.reached("mate", BROADCAST) == {name}


@pytest.mark.long
@pytest.mark.timeout(600)
class TestManyNamespaces(Scenario):
    def test_the_last_of_200_dhcp_servers_and_of_50_routers_serves(self):
        self.create_host()
        for number in range(200):
            self.client.create_network(f"n{number}", "local")
            own = {"gateway_ip": f"198.18.{number}.1", "dhcp_servers": {"h1": f"198.18.{number}.2"}}
            self.client.create_subnet(f"n{number}", f"198.18.{number}.0/24", **own)
        for number in range(100, 200, 2):
            self.client.create_router(f"r{number}", "h1", f"n{number}-0", f"n{number + 1}-0")
        for name, number in (("a", 198), ("b", 199)):
            self.client.create_port(name, f"n{number}", "h1", f"198.18.{number}.11")
        a, b = self.boot("a", "b", configure=False)
        assert [guest.lease()["ip"] for guest in (a, b)] == ["198.18.198.11", "198.18.199.11"]
        assert a.reaches(b)
