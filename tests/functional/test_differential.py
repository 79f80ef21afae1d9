"""Random groups and ports, changed step by step, judged by real OVS and by the reference."""

import collections
import itertools
import json
import random
import socket

from scapy.layers.inet import ICMP, TCP, UDP
from scapy.layers.inet6 import ICMPv6EchoRequest
from scapy.layers.l2 import Ether

from tests.functional import reference
from tests.functional.base import Scenario, address
from tests.functional.frames import ip
from tests.functional.reference import Packet

LOCAL = ["p0", "p1", "p2", "p3", "p4"]
REMOTE = ["r0", "r1"]
STATEFUL, STATELESS = ["s0", "s1", "s2"], ["l0", "l1"]
PREFIXES = [
    "0.0.0.0/0",
    "::/0",
    "198.51.100.0/24",
    "198.51.100.8/30",
    "198.51.100.12",
    "203.0.113.0/25",
    "2001:db8::10/127",
    "2001:db8::/32",
]
EDGES = [1, 22, 80, 100, 200, 1023, 1024, 40000, 65535]
ICMP_TYPES = [0, 3, 8, 128]


def random_rule(chance):
    rule = {"direction": chance.choice(["ingress", "egress"])}
    remote = chance.choice([None, "remote_ip_prefix", "remote_group", "remote_group", "remote_address_group"])
    if remote:
        names = {
            "remote_ip_prefix": PREFIXES,
            "remote_group": STATEFUL + STATELESS,
            "remote_address_group": ["list"],
        }
        rule[remote] = chance.choice(names[remote])
    if remote != "remote_ip_prefix" and chance.random() < 0.4:
        rule["ethertype"] = chance.choice(["IPv4", "IPv6"])
    if protocol := chance.choice([None, "tcp", "6", "udp", 17, "sctp", "icmp", "gre"]):
        rule["protocol"] = protocol
    if protocol == "icmp":
        rule |= dict(
            zip(
                ["port_range_min", "port_range_max"],
                [chance.choice(ICMP_TYPES), chance.randrange(2)][: chance.randrange(3)],
                strict=False,
            )
        )
    elif protocol not in (None, "gre"):
        rule |= dict(
            zip(
                ["port_range_min", "port_range_max"],
                sorted(chance.sample(EDGES, 2))[: chance.randrange(3)],
                strict=False,
            )
        )
    return rule


def random_change(chance, client):
    port = client.port(chance.choice(LOCAL + REMOTE))
    rules = client.model["security_groups"][chance.choice(STATEFUL + STATELESS)]["rules"]
    match chance.randrange(7):
        case 0:
            port["security_groups"] = chance.choice(
                [None, [], *(chance.sample(kind, n) for kind in (STATEFUL, STATELESS) for n in (1, 2, 2))]
            )
        case 1:
            port["allowed_address_pairs"] = [
                {"ip_address": prefix} for prefix in chance.sample(PREFIXES, chance.randrange(2))
            ]
        case 2:
            client.create_address_group("list", *chance.sample(PREFIXES, chance.randrange(3)))
        case 3 if rules:
            rules.pop(chance.randrange(len(rules)))
        case _:
            rules.append(random_rule(chance))


class Tracer:
    """Asks ovs-vswitchd over one connection: a process for each of thousands of traces would be slow."""

    def __init__(self, switch):
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.connect(str(next(switch.folder.glob("ovs-vswitchd.*.ctl"))))

    def close(self):
        self._socket.close()

    def is_delivered(self, sender, receiver, packet):
        kind, prefix = ("ipv6", "ipv6") if ":" in packet.source else ("ip", "nw")
        flow = f"in_port={sender.tap},dl_src={sender.mac},dl_dst={receiver.mac}"
        flow += f",{kind},nw_proto={packet.protocol}"
        flow += f",{prefix}_src={packet.source},{prefix}_dst={packet.destination}"
        if name := {6: "tcp", 17: "udp", 132: "sctp"}.get(packet.protocol):
            flow += f",{name}_src=5555,{name}_dst={packet.port}"
        elif name := {1: "icmp", 58: "icmpv6"}.get(packet.protocol):
            flow += f",{name}_type={packet.port},{name}_code={packet.code}"
        self._socket.sendall(
            json.dumps({"id": 0, "method": "ofproto/trace", "params": ["--names", "br-int", flow]}).encode()
        )
        data = self._socket.recv(1 << 20)
        while not data.endswith(b"}"):
            data += self._socket.recv(1 << 20)
        reply = json.loads(data)
        assert reply["error"] is None, reply["error"]
        return receiver.tap in reply["result"].rpartition("Datapath actions: ")[2].strip().split(",")


def pytest_generate_tests(metafunc):
    metafunc.parametrize("seed", range(30 if metafunc.config.getoption("long") else 2))


class TestDifferential(Scenario):
    def random_packet(self, chance, protocols):
        sender, receiver = chance.sample(LOCAL, 2)
        family = chance.randrange(2)
        source, destination = (self.client.port(name)["fixed_ips"][family] for name in (sender, receiver))
        others = [self.client.port(name)["fixed_ips"][family] for name in REMOTE] + [
            ["203.0.113.127", "2001:db9::1"][family]
        ]
        if chance.random() < 0.3:
            destination = chance.choice(others)
        if sender == "p0" and chance.random() < 0.5:
            source = chance.choice([other for other in others if other != destination])
        protocol = chance.choice(protocols)
        if protocol == 1:
            packet = Packet(
                source, destination, [1, 58][family], chance.choice(ICMP_TYPES), chance.randrange(2)
            )
        else:
            packet = Packet(
                source,
                destination,
                protocol,
                min(max(chance.choice(EDGES) + chance.randrange(-1, 2), 1), 65535),
            )
        return sender, receiver, packet

    def test_switch_agrees_with_the_reference(self, seed):
        chance, ports = random.Random(seed), itertools.count(2000)
        host = self.create_host()
        self.create_network("n1")
        self.client.create_subnet("n1", "2001:db8::/64")
        self.client.create_address_group("list")
        for name in STATEFUL + STATELESS:
            self.client.create_security_group(
                name, *(random_rule(chance) for _ in range(9)), stateful=name in STATEFUL
            )
        for number, name in enumerate(LOCAL + REMOTE, 10):
            groups = chance.sample(chance.choice([STATEFUL, STATEFUL, STATELESS]), 2)
            self.client.create_port(
                name,
                "n1",
                "h1" if name in LOCAL else "h2",
                address(number),
                f"2001:db8::{number}",
                security_groups=groups,
            )
        # The guests have no addresses, so that they answer nothing.
        self.boot(*LOCAL, configure=False)
        tracer, seen = Tracer(host.switch), collections.Counter()

        for step in range(10):
            for _ in range(4):
                random_change(chance, self.client)
            # One port may send from any address, to stand for the world.
            self.client.port("p0")["allowed_address_pairs"] = [
                {"ip_address": "0.0.0.0/0"},
                {"ip_address": "::/0"},
            ]
            self.apply()
            for _ in range(300):
                sender, receiver, packet = case = self.random_packet(chance, [1, 6, 6, 17, 47, 132])
                expected = reference.passes(self.client.model, *case)
                assert tracer.is_delivered(self.guests[sender], self.guests[receiver], packet) == expected, (
                    step,
                    case,
                )
                seen["trace", expected] += 1
            for _ in range(12):
                sender, receiver, packet = self.random_packet(chance, [1, 6, 17])
                packet = packet._replace(port={1: 8, 58: 128}.get(packet.protocol, packet.port), code=0)
                expected = reference.passes(self.client.model, sender, receiver, packet)
                ends = self.guests[sender], self.guests[receiver]
                number = next(ports)
                assert self.is_carried(*ends, packet, number) == expected, (step, sender, receiver, packet)
                seen["packet", expected] += 1
                if expected and self.may_reply(sender, receiver, packet):
                    assert self.is_reply_carried(*ends, packet, number), (step, sender, receiver, packet)
        tracer.close()
        assert min(seen[kind, verdict] for kind in ("trace", "packet") for verdict in (True, False)) >= 3, (
            seen
        )

    def is_carried(self, sender, receiver, packet, number):
        layers = {
            1: ICMP(type=8, id=number),
            58: ICMPv6EchoRequest(id=number),
            6: TCP(sport=number, dport=packet.port, flags="S"),
            17: UDP(sport=number, dport=packet.port),
        }
        frame = (
            Ether(src=sender.mac, dst=receiver.mac)
            / ip(packet.source, packet.destination)
            / layers[packet.protocol]
        )
        return self.receivers(sender, frame) == [receiver.name]

    def may_reply(self, sender, receiver, packet):
        groups = [
            group for name in (sender, receiver) for group in self.client.port(name)["security_groups"] or ()
        ]
        is_own = packet.destination in self.client.port(receiver)["fixed_ips"]
        return packet.protocol in (6, 17) and is_own and set(groups) <= set(STATEFUL)

    def is_reply_carried(self, sender, receiver, packet, number):
        ports = {"sport": packet.port, "dport": number}
        layer = TCP(flags="SA", ack=1, **ports) if packet.protocol == 6 else UDP(**ports)
        frame = Ether(src=receiver.mac, dst=sender.mac) / ip(packet.destination, packet.source) / layer
        return self.receivers(receiver, frame) == [sender.name]
