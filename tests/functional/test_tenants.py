"""One tenant does its worst, through the model and through packets, and another does not notice."""

import contextlib
import random
import threading
from ipaddress import IPv4Address, IPv6Address

from scapy.layers.dhcp6 import DHCP6_Solicit
from scapy.layers.dns import DNS, DNSQR
from scapy.layers.inet6 import ICMPv6ND_NS, ICMPv6NDOptSrcLLAddr, IPv6
from scapy.layers.l2 import ARP, Ether

from dpagent.lab.waiting import wait_for
from tests.functional.base import Scenario, address
from tests.functional.client import egress, ingress
from tests.functional.dhcp_clients import client6, message, message6, replies
from tests.functional.frames import BROADCAST, Tap, udp

NEIGHBOURS, CONNECTIONS = 50, 200
BOUNDS = (
    "port greedy has 200 connections",
    "port open has sent from 1,024 MACs",
    "segment shared: port rude asks more often",
    "segment shared: port rude sends DHCP messages in another client's name",
    "router theirs: it has used up its share of the host's neighbour table",
)


def pytest_generate_tests(metafunc):
    metafunc.parametrize("seed", range(8 if metafunc.config.getoption("long") else 1))


def theirs(number):
    return str(IPv4Address("198.18.0.0") + number)


class TestHostileTenant(Scenario):
    """`web` and `client` are the honest tenant's. `rude` shares a network with them."""

    def build(self):
        self.host = self.create_host()
        self.host.agent.options["DEFAULT"]["max_neighbours_per_namespace"] = NEIGHBOURS
        self.host.agent.options["securitygroup"]["max_connections_per_port"] = CONNECTIONS
        client = self.client
        self.create_network("shared", gateway_ip=address(1), dhcp_servers={"h1": address(2)})
        for name, cidr, gateway in (
            ("back", "203.0.113.0/24", "203.0.113.1"),
            ("own", "198.18.0.0/16", theirs(1)),
        ):
            client.create_network(name, "local")
            client.create_subnet(name, cidr, gateway_ip=gateway)
        client.create_subnet("own", "2001:db8::/64", gateway_ip="2001:db8::1")
        client.create_router("ours", "h1", "shared-0", "back-0")
        client.create_router("theirs", "h1", "own-0", "own-1")
        self.rules = client.create_security_group("web", egress(), ingress("icmp"))["rules"]
        client.create_security_group("out", egress())
        client.create_security_group("wild")
        client.create_port("web", "shared", "h1", address(11), security_groups=["web"])
        client.create_port("client", "back", "h1", "203.0.113.11")
        client.create_port("rude", "shared", "h1", address(12), security_groups=["out"])
        client.create_port("greedy", "own", "h1", theirs(11), security_groups=["out"])
        client.create_port("open", "own", "h1", theirs(12), port_security_enabled=False)
        client.create_port("huge", "own", "h1", theirs(13), security_groups=["wild"])
        guests = self.boot("web", "client", "rude", "greedy", "open", "huge")
        for guest in guests[:2]:
            guest.ip(f"route add default via {guest.address.rpartition('.')[0]}.1")
        return guests[:2]

    def hostile_frames(self, chance):
        web, rude, greedy, unsecured = (self.guests[name] for name in ("web", "rude", "greedy", "open"))
        assert greedy.reaches(theirs(1))
        router = greedy.run("ip", "neighbour", "show", theirs(1)).split()[4]

        def mac():
            return "02:" + chance.randbytes(5).hex(":")

        def anyone():
            return theirs(chance.randrange(256, 65000))

        def soliciting():
            source = str(IPv6Address("2001:db8::") + chance.getrandbits(60))
            carrier = Ether(src=unsecured.mac, dst=router) / IPv6(src=source, dst="2001:db8::1")
            return carrier / ICMPv6ND_NS(tgt="2001:db8::1") / ICMPv6NDOptSrcLLAddr(lladdr=unsecured.mac)

        server = ("server_id", address(2))
        question = udp(rude, None, 53, dst=address(2), dst_mac=BROADCAST) / DNS(qd=DNSQR(qname="x.test"))
        kinds = [
            (rude, 50, lambda: message(rude, "decline", ("requested_addr", web.address), server, about=web)),
            (rude, 50, lambda: message(rude, "release", server, source=rude.address, about=web)),
            (rude, 50, lambda: message(rude, "request", source=rude.address)),
            (rude, 20, lambda: message6(rude, client6(DHCP6_Solicit, "01"))),
            (rude, 20, lambda: question),
            (rude, 20, lambda: Ether(src=rude.mac, dst=BROADCAST) / ARP(hwsrc=rude.mac, psrc=web.address)),
            (greedy, 400, lambda: udp(greedy, unsecured, sport=chance.randrange(1024, 65536))),
            (unsecured, 1200, lambda: udp(unsecured, greedy, src_mac=mac())),
            (unsecured, 300, lambda: udp(unsecured, None, dst=anyone(), dst_mac=router)),
            (
                unsecured,
                300,
                lambda: (
                    Ether(src=unsecured.mac, dst=router)
                    / ARP(psrc=anyone(), hwsrc=unsecured.mac, pdst=theirs(1))
                ),
            ),
            (unsecured, 300, soliciting),
        ]
        frames = [(guest, bytes(make())) for guest, count, make in kinds for _ in range(count)]
        chance.shuffle(frames)
        return frames

    @contextlib.contextmanager
    def flooding(self, frames):
        stop = threading.Event()

        def send(taps):
            # About 3,000 frames a second, for at most five minutes: more would only measure this machine.
            for start in range(0, 900_000, 30):
                for guest, frame in frames[start % len(frames) :][:30]:
                    taps[guest].send(frame)
                if stop.wait(0.01):
                    return

        with contextlib.ExitStack() as stack:
            taps = {guest: stack.enter_context(Tap(guest)) for guest in {guest for guest, _ in frames}}
            sender = threading.Thread(target=send, args=(taps,))
            sender.start()
            stack.callback(sender.join)
            stack.callback(stop.set)
            yield

    def change_their_rules(self, chance, is_too_many):
        count = 4000 if is_too_many else chance.randrange(500)
        self.client.model["security_groups"]["wild"]["rules"] = [
            ingress(
                "tcp",
                low := chance.randrange(1, 443),
                chance.randrange(low + 443, 65535),
                remote_ip_prefix=theirs(number),
            )
            for number in range(count)
        ] + [ingress("tcp", 443, remote_group=name) for name in ("web", "out", "wild")]

    def test_pings_leases_and_rule_changes_go_on(self, seed):
        chance, (web, client) = random.Random(seed), self.build()
        with self.flooding(self.hostile_frames(chance)), client.pinging(web) as pings:
            for step in range(4):
                self.change_their_rules(chance, is_too_many := step % 2 == 1)
                self.apply()
                if step == 3:
                    self.host.agent.kill_and_restart()
                status = self.converge()
                down = [port["id"] for port in status["ports"] if port["state"] != "active"]
                assert down == (["huge"] if is_too_many else [])
                assert not client.connects(web, 443, seconds=0.3)

                self.rules.append(ingress("tcp", 443, remote_ip_prefix=client.address))
                assert self.apply()["flow_mods_sent"] - status["flow_mods_sent"] <= 10
                assert client.connects(web, 443)
                assert self.is_leased(web)
                self.rules.pop()

            def unreported():
                warnings = "\n".join(self.host.agent.status()["warnings"])
                assert "port web" not in warnings
                assert "router ours" not in warnings
                return [bound for bound in BOUNDS if bound not in warnings]

            wait_for("each bound to be reported", lambda: not unreported(), pause=0.5)
            for family in ("-4", "-6"):
                entries = self.host.run(
                    "ip", "-netns", "qrouter-theirs", family, "neighbour", "show", "nud", "incomplete"
                )
                assert len(entries.splitlines()) <= 2 * NEIGHBOURS
        assert pings.lost == 0

    def is_leased(self, guest):
        request = message(guest, "discover")
        with Tap(guest) as tap:
            tap.send(request)
            offers = wait_for(
                "an offer", lambda: [each for each in replies(tap.frames()) if each.xid == request.xid]
            )
        return offers[0].yiaddr == guest.address
