"""Following `dpagent trace` from host to host, and comparing its verdict with what real packets do."""

import contextlib
import io
import itertools
import json
import re
import select
import shlex
import socket
from collections import Counter, defaultdict
from typing import NamedTuple

from scapy.layers.inet import ICMP, IP, TCP, UDP
from scapy.layers.inet6 import ICMPv6EchoRequest, IPv6

from dpagent.cli.main import main
from dpagent.common import linux
from dpagent.common.errors import Failure
from dpagent.lab.waiting import wait_for
from tests.functional.frames import Tap, ip
from tests.functional.routing import WORLD

SERVICES = [("tcp", 22), ("tcp", 80), ("tcp", 2222), ("udp", 53), ("udp", 5000), ("icmp", 0)]
WORLD6, FAR_AWAY, FAR_AWAY6 = "2001:db8:ffff::1", "198.19.0.1", "2001:db8:fa::1"
# All that one machine outside has.
WORLDS = WORLD, WORLD6, FAR_AWAY, FAR_AWAY6

_MOST_COMMANDS = 12
_TOKEN = re.compile(rb"<traced \d+>")
_PROBED = [
    (family, protocol)
    for family, icmp in ((socket.AF_INET, socket.IPPROTO_ICMP), (socket.AF_INET6, socket.IPPROTO_ICMPV6))
    for protocol in (socket.IPPROTO_TCP, socket.IPPROTO_UDP, icmp)
]
_PACKET = re.compile(r"(?:to port (\d+)|ping) from (\S+) to ([0-9a-f.:]+)")
# Each probe has a number, which is its source port too. So none is taken for part of an earlier connection.
_numbers = itertools.count(20_000)


def random_rules(chance, groups, services=5):
    """In the model's form."""
    rules = []
    for direction, ethertype in itertools.product(("ingress", "egress"), ("IPv4", "IPv6")):
        base = {"direction": direction, "ethertype": ethertype}
        if direction == "egress" and chance.random() < 0.7:
            rules.append(base)
            continue
        prefixes = ["198.18.0.0/16", "203.0.113.0/24"] if ethertype == "IPv4" else ["2001:db8::/46"]
        for protocol, port in chance.sample(SERVICES, services):
            remotes = [
                {},
                {},
                {"remote_group": chance.choice(groups)},
                {"remote_ip_prefix": chance.choice(prefixes)},
            ]
            ports = {"port_range_min": port, "port_range_max": port} if port else {}
            rules.append(base | {"protocol": protocol} | ports | chance.choice(remotes))
    return rules


class Sender(NamedTuple):
    # What `--from` may call it.
    names: list[str]
    addresses: list[str]
    # A function that gives the path of its network namespace.
    namespace: object
    # Whether it is a machine that the model does not know.
    is_outside: bool = False


class Probe(NamedTuple):
    sender: Sender
    source: str
    destination: str
    protocol: str
    port: int
    number: int

    @property
    def token(self):
        return f"<traced {self.number}>".encode()

    def send(self):
        is_v6 = ":" in self.source
        payloads = {
            "tcp": TCP(sport=self.number, dport=self.port),
            "udp": UDP(sport=self.number, dport=self.port),
            "icmp": (ICMPv6EchoRequest if is_v6 else ICMP)(id=self.number),
        }
        packet = ip(self.source, self.destination) / payloads[self.protocol] / self.token
        # The sender's own kernel chooses the next hop, and asks for its MAC.
        with linux.entered("net", self.sender.namespace()):
            raw = socket.socket(
                socket.AF_INET6 if is_v6 else socket.AF_INET, socket.SOCK_RAW, socket.IPPROTO_RAW
            )
        with raw, contextlib.suppress(OSError):
            raw.bind((self.source, 0))
            raw.sendto(bytes(packet), (self.destination, 0))


class Wiretaps(contextlib.ExitStack):
    """Sees which probes reach which machines, and with what addresses."""

    def __init__(self, guests, hosts):
        super().__init__()
        # A raw socket gets only what is for the namespace itself, and nothing that it routes.
        self._listeners = {}
        for host, name in ((each, name) for each in hosts for name in each.namespaces()):
            with linux.entered("net", host.path(f"/run/netns/{name}")):
                for family, protocol in _PROBED:
                    raw = socket.socket(family, socket.SOCK_RAW | socket.SOCK_NONBLOCK, protocol)
                    self._listeners[self.enter_context(raw)] = f"a namespace on {host.name}"
        self._taps = {guest: self.enter_context(Tap(guest)) for guest in guests}
        self._seen = defaultdict(set)

    def arrivals(self, probe):
        for guest, tap in self._taps.items():
            for frame in (each for each in tap.frames() if each.dst == guest.mac):
                packet, token = frame.payload, _TOKEN.search(bytes(frame))
                inner = packet.payload
                is_ping = type(inner) is ICMPv6EchoRequest or (type(inner) is ICMP and inner.type == 8)
                if token and type(packet) in (IP, IPv6) and (is_ping or type(inner) in (TCP, UDP)):
                    self._seen[token[0]].add(
                        (guest.name, 0 if is_ping else inner.dport, packet.src, packet.dst)
                    )
        for raw in select.select(self._listeners, [], [], 0)[0]:
            with contextlib.suppress(BlockingIOError):
                while data := raw.recv(2000)[20 if raw.family == socket.AF_INET else 0 :]:
                    is_probe = raw.proto in (socket.IPPROTO_TCP, socket.IPPROTO_UDP) or data[0] in (8, 128)
                    if is_probe and (token := _TOKEN.search(data)):
                        self._seen[token[0]].add(self._listeners[raw])
        return self._seen[probe.token]


def story(traces):
    lines = (
        line
        for trace in traces
        for line in (
            f"{trace['host']}$ {trace['command']}",
            *(f"  {step['stage']}: {step['text']}" for step in trace["steps"]),
            f"  -> {trace['verdict']}",
        )
    )
    return "\n".join(lines)


class Tracing:
    """A mix-in for a scenario."""

    def status_on(self, host, command):
        """Through the command's own parser, but in this process: a start would take most of the time."""
        program, *words = shlex.split(command)
        assert program == "dpagent"
        with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(out):
            status = main([*words, "--json", f"--config-file={host.agent.config_file}"])
        return status, out.getvalue()

    def trace_on(self, host, command):
        status, text = self.status_on(host, command)
        assert text.startswith("{"), f"{host.name}$ {command}\n{text}"
        trace = json.loads(text)
        assert status == (trace["verdict"] == "dropped")
        return trace | {"host": host.name, "command": command}

    def follow(self, host, arguments):
        """Each host's answer. Where one can't name the next host, all that have not been asked yet are."""
        traces, asked = [self.trace_on(host, f"dpagent trace {arguments}")], {host.name}
        while onward := traces[-1]["next"]:
            assert len(traces) < _MOST_COMMANDS, story(traces)
            assert traces[-1]["verdict"] != "dropped"
            if onward["host"] or "leaves by" in traces[-1]["reason"]:
                asked = {traces[-1]["host"]}
            if not (name := onward["host"] or min(self.lab.hosts.keys() - asked, default=None)):
                break
            asked.add(name)
            traces.append(self.trace_on(self.lab.hosts[name], onward["command"]))
        return traces

    def has_handed_over(self, master, router_id):
        return not master.agent.command("failover", router_id).returncode

    def guest_with_port(self, port_id):
        return port_id if port_id in self.guests else None

    def predicted(self, traces, outsiders):
        """The arrivals that the last answer foretells. `outsiders` has the machine with each address."""
        last = traces[-1]
        if last["verdict"] == "dropped":
            return set()
        delivery = re.match(r"it is delivered to port (\S+?),?( |$)", last["reason"])
        if last["reason"] == "it is for the router itself" or (
            delivery and not self.guest_with_port(delivery[1])
        ):
            return {f"a namespace on {last['host']}"}
        if delivery:
            port, source, destination = _PACKET.findall(f"{last['packet']} {last['reason']}")[-1]
            return {(self.guest_with_port(delivery[1]), int(port or 0), source, destination)}
        # It has left by a physnet, and no host has claimed it.
        assert "machine outside" in last["reason"] or last["next"], story(traces)
        if not (leaving := [each for each in traces if "leaves by physnet" in each["reason"]]):
            return set()
        text = f"{leaving[-1]['packet']} {leaving[-1]['reason']}"
        hop = re.search(r", for (?:floating IP )?([0-9a-f.:]+)", text)[1]
        port, source, destination = _PACKET.findall(text)[-1]
        return {(outsiders[hop], int(port or 0), source, destination)} if hop in outsiders else set()

    def random_probe(self, chance, senders, destinations):
        sender = chance.choice(senders)
        source = chance.choice([sender.addresses[0], *sender.addresses])
        own = WORLDS if source in WORLDS else sender.addresses
        fitting = [each for each in destinations if (":" in each) == (":" in source) and each not in own]
        return Probe(sender, source, chance.choice(fitting), *chance.choice(SERVICES), next(_numbers))

    def compare(self, chance, count, senders, destinations, outsiders, hosts_for=None):
        """Returns how often each thing happened, for the test to check that it has tried enough."""
        seen, cases = Counter(), []
        with Wiretaps(self.guests.values(), self.lab.hosts.values()) as taps:
            for _ in range(count):
                probe = self.random_probe(chance, senders, destinations)
                name = probe.source if probe.sender.is_outside else chance.choice(probe.sender.names)
                arguments = f"--from {name} --to {probe.destination}"
                arguments += "" if probe.sender.is_outside else f" --source {probe.source}"
                if probe.protocol != "icmp":
                    arguments += f" --{probe.protocol} {probe.port} --source-port {probe.number}"
                hosts = hosts_for(probe.sender) if hosts_for else list(self.lab.hosts.values())
                traces = self.follow(chance.choice(hosts), arguments)
                expected = self.predicted(traces, outsiders)
                cases.append((probe, traces, expected))
                probe.send()
                if expected:
                    self._await_arrival(taps, probe)
                seen.update(["arrived" if expected else "lost", f"{min(len(traces), 3)} hosts"])
                seen.update(set(re.findall(_NOTABLE, story(traces))))
            # By now each next hop has been found, so a packet that can arrive does so at once.
            for probe, _, expected in cases:
                if not expected:
                    probe.send()
            self.drain()
            self.drain()
            wrong = [
                f"{story(traces)}\nforetold {expected}, but it reached {arrivals}"
                for probe, traces, expected in cases
                if (arrivals := taps.arrivals(probe)) != expected
            ]
        assert not wrong, f"{len(wrong)} of {count} are wrong:\n" + "\n\n".join(wrong[:4])
        return seen

    def _await_arrival(self, taps, probe):
        looks = itertools.count(1)

        def has_arrived():
            if not next(looks) % 100:
                probe.send()
            return taps.arrivals(probe)

        # What does not arrive is reported with all else that is wrong.
        with contextlib.suppress(Failure):
            wait_for("the packet", has_arrived, 10, 0.01)


_NOTABLE = "|".join(
    [
        *(
            "translates the destination",
            "translates the source",
            "come from outside",
            "sends the packet itself",
        ),
        *("is a standby", "SNAT part", "under VLAN tag", "remote_group", "no ingress rule", "no egress rule"),
        *("extension port_forwarding", "extension fwaas", "comes in from physnet", "comes in by the"),
    ]
)
