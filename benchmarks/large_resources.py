"""What a small change costs the agent and its helper, when a router or a DHCP server is large."""

import contextlib
import json
import os
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from ipaddress import ip_address
from statistics import median
from typing import Any

from benchmarks.figure import Figure
from benchmarks.rig import cpu_seconds
from dpagent.common import linux
from dpagent.lab.host import Host
from dpagent.lab.lab import Lab
from dpagent.lab.waiting import wait_for

_INSIDE, _OUTSIDE = ip_address("198.18.1.1"), ip_address("198.19.1.1")
_GATEWAY = "198.19.0.2"
_SAMPLES, _BAR_MILLISECONDS = 7, 50
_CONNECTIONS = 20_000
_PLAIN, _HA, _DISTRIBUTED = (
    ["host: h1"],
    ["hosts: [h1, h2]", "ha_network: sync"],
    ["host: h1", "distributed: true"],
)
# Longer than the pauses within a pass.
_SECONDS_AT_REST, _LOAD_AT_REST = 0.5, 0.004
_SECONDS_BETWEEN_ANNOUNCEMENTS = 2.5


class _Site:
    """One host, whose guests all run elsewhere."""

    def __init__(self, lab: Lab) -> None:
        self.lab, self.host = lab, lab.add_host("h1", physnets=["lan", "wan", "sync"])
        self.subnet: dict[str, Any] = {"cidr": "198.18.0.0/16", "gateway_ip": "198.18.0.1"}
        # Where the router runs, if there is one.
        self.placement: Sequence[str] = _PLAIN
        self.ports: dict[int, str] = {}
        self.floating_ips: list[int] = []
        self.routes: list[int] = []
        self.forwardings: list[int] = []
        self.firewall_rules: list[int] = []
        self.limits: list[int] = []
        # The networks that the router may have further interfaces on, and those that it has.
        self.networks: list[int] = []
        self.interfaces: list[int] = []

    def add_ports(self, count: int) -> None:
        for number in range(len(self.ports), count):
            self.ports[number] = f"{{network: lan, host: h2, fixed_ips: [{_INSIDE + number}]}}"

    def _networks(self) -> Iterator[str]:
        for name, subnets in (
            ("lan", {"lan": self.subnet}),
            ("wan", {"wan": {"cidr": "198.19.0.0/16", "gateway_ip": "198.19.0.1"}}),
            ("sync", {}),
        ):
            segments = {name: {"network_type": "flat", "physical_network": name}}
            yield f"  {name}: {json.dumps({'segments': segments, 'subnets': subnets})}"
        for n in self.networks:
            segment = {"network_type": "vlan", "physical_network": "lan", "segmentation_id": 100 + n}
            subnet = {"cidr": f"2001:db8:{n:x}::/64", "gateway_ip": f"2001:db8:{n:x}::1"}
            yield f"  n{n}: {json.dumps({'segments': {f'n{n}': segment}, 'subnets': {f'n{n}': subnet}})}"

    def _router(self) -> Iterator[str]:
        yield from ("routers:", "  r:", *(f"    {line}" for line in self.placement))
        yield f"    interfaces: [{', '.join(['lan', *(f'n{n}' for n in self.interfaces)])}]"
        yield f"    external_gateway: {{network: wan, fixed_ips: [{_GATEWAY}]}}"
        yield from ("    floating_ips:", *(f"      {_OUTSIDE + n}: p{n}" for n in self.floating_ips))
        yield "    routes:"
        yield from (f"      - {{destination: {_OUTSIDE + n}/32, nexthop: {_INSIDE}}}" for n in self.routes)

    def _sections(self) -> dict[str, list[str]]:
        """Of the extensions that are in use."""
        forwarding = f"router: r, external_ip: {_GATEWAY}, protocol: tcp, port: p0, internal_port: 22"
        forwardings = [f"  f{n}: {{{forwarding}, external_port: {2000 + n}}}" for n in self.forwardings]
        allow = "action: allow, protocol: tcp"
        rules = [f"      - {{{allow}, destination_port: {2000 + n}}}" for n in self.firewall_rules]
        limits = [
            f"  l{n}: {{router: r, floating_ip: {_OUTSIDE + n}, egress_kbps: 1000}}" for n in self.limits
        ]
        sections = {
            "port_forwarding": (["rules:"], forwardings),
            "fwaas": (["groups:", "  g:", "    routers: [r]", "    rules:"], rules),
            "fip_qos": (["limits:"], limits),
        }
        return {name: head + items for name, (head, items) in sections.items() if items}

    def _lines(self) -> Iterator[str]:
        yield from ("version: 1", "networks:", *self._networks())
        yield from ("ports:", *(f"  p{number}: {text}" for number, text in self.ports.items()))
        yield from self._router() if self.placement else ()
        if sections := self._sections():
            yield "extensions:"
        for name, lines in sections.items():
            yield from (f"  {name}:", *(f"    {line}" for line in lines))

    def write(self) -> None:
        self.lab.write_model("\n".join(self._lines()) + "\n")

    def start(self) -> None:
        self.write()
        self.host.agent.options["agent"]["extensions"] = ",".join(self._sections())
        self.host.agent.start()
        self.host.agent.converge(600)
        # A new router announces its addresses for some seconds.
        time.sleep(5)
        self._come_to_rest(_SECONDS_BETWEEN_ANNOUNCEMENTS)

    def cost(self, change: Callable[[], object]) -> float:
        """In milliseconds of CPU. Asking the agent whether it is done would cost it CPU too."""
        progress = self._readings if self.placement else self._last_served
        earlier, before, started = progress(), _cpu_seconds(self.host), time.monotonic()
        change()
        self.write()
        wait_for("the change", lambda: progress() > earlier, 600)
        waited, after = time.monotonic() - started, self._come_to_rest(_SECONDS_AT_REST)
        if not self.placement:
            # After a reload, the agent leaves dnsmasq alone for as long again.
            time.sleep(waited)
        return (after - before) * 1000

    def _last_served(self) -> int:
        """The agent rests while dnsmasq reads its files, and writes this record at the very end."""
        return (self.host.state_path / "dhcp-segments/lan/served.json").stat().st_mtime_ns

    def _come_to_rest(self, seconds: float) -> float:
        """Returns the CPU time so far."""
        last = _cpu_seconds(self.host)
        while True:
            time.sleep(seconds)
            if (now := _cpu_seconds(self.host)) - last < seconds * _LOAD_AT_REST:
                return now
            last = now

    def _readings(self) -> int:
        return self.host.agent.log().count(": read, with ")

    def check(self) -> None:
        """A figure counts only if the work was done."""
        status = self.host.agent.converge()
        assert all(each["state"] == "active" for each in status["routers"] + status["extensions"]), status
        assert not (verdict := self.host.agent.command("verify")).returncode, verdict.stdout


def _cpu_seconds(host: Host) -> float:
    """With the programs that they have run, such as nft."""
    processes = host.agent.processes()
    fields = ((each / "stat").read_text().rpartition(")")[2].split() for each in processes)
    return cpu_seconds(processes) + sum(int(each[13]) + int(each[14]) for each in fields) / os.sysconf(
        "SC_CLK_TCK"
    )


@contextlib.contextmanager
def _site() -> Iterator[_Site]:
    with Lab() as lab:
        yield _Site(lab)


# Fills a site with so many of something. What it returns makes one change, given the number of its turn.
_Fill = Callable[[_Site, int], Callable[[int], object]]


def _floating_ips(site: _Site, size: int) -> Callable[[int], object]:
    site.add_ports(size + _SAMPLES)
    site.floating_ips += range(size)
    return lambda turn: site.floating_ips.pop(turn) if turn % 2 else site.floating_ips.append(size + turn)


def _more_in(attribute: str) -> _Fill:
    def fill(site: _Site, size: int) -> Callable[[int], object]:
        site.add_ports(1)
        (items := getattr(site, attribute)).extend(range(size))
        return lambda turn: items.append(size + turn)

    return fill


_forwardings, _routes, _firewall_rules = map(_more_in, ("forwardings", "routes", "firewall_rules"))


def _limits(site: _Site, size: int) -> Callable[[int], object]:
    _floating_ips(site, size + _SAMPLES)
    return _more_in("limits")(site, size)


def _interfaces(site: _Site, size: int) -> Callable[[int], object]:
    site.networks += range(size + _SAMPLES)
    return _more_in("interfaces")(site, size)


def _placed(placement: Sequence[str], fill: _Fill) -> _Fill:
    def placed(site: _Site, size: int) -> Callable[[int], object]:
        site.placement = placement
        return fill(site, size)

    return placed


def _port_beside_everything(site: _Site, size: int) -> Callable[[int], object]:
    for fill in (_limits, _forwardings, _routes, _firewall_rules):
        fill(site, size)
    return lambda turn: site.add_ports(len(site.ports) + 1)


def _dhcp_clients(site: _Site, size: int) -> Callable[[int], object]:
    site.add_ports(size)
    site.subnet["dhcp_servers"], site.placement = {"h1": "198.18.0.2"}, ()
    return site.ports.pop


def _row(name: str, size: int, fill: _Fill) -> Iterator[Figure]:
    samples = []
    for count in (size // 10, size):
        with _site() as site:
            change = fill(site, count)
            site.start()
            samples.append([site.cost(lambda: change(turn)) for turn in range(_SAMPLES)])  # noqa: B023
            site.check()
    yield Figure(f"CPU for {name}, of {size // 10:,}", samples[0], "ms")
    yield Figure(
        f"CPU for {name}, of {size:,}", samples[1], "ms", min(2 * median(samples[0]), _BAR_MILLISECONDS)
    )


def many_floating_ips() -> Iterator[Figure]:
    return _row("one floating IP more or less", 1000, _floating_ips)


def many_forwardings() -> Iterator[Figure]:
    return _row("one more port forwarding", 2000, _forwardings)


def many_routes() -> Iterator[Figure]:
    return _row("one more route", 2000, _routes)


def large_routers() -> Iterator[Figure]:
    for kind, placement in (("an HA", _HA), ("a distributed", _DISTRIBUTED)):
        yield from _row(f"{kind} router's floating IP", 1000, _placed(placement, _floating_ips))
        yield from _row(f"{kind} router's forwarding", 2000, _placed(placement, _forwardings))
        yield from _row(f"{kind} router's route", 2000, _placed(placement, _routes))
    yield from _row("one more firewall rule", 2000, _firewall_rules)
    yield from _row("one more floating IP's limit", 1000, _limits)
    yield from _row("one more interface", 100, _interfaces)
    yield from _row("a new port, beside a router with all else", 1000, _port_beside_everything)


def many_dhcp_clients() -> Iterator[Figure]:
    return _row("one DHCP client less", 10_000, _dhcp_clients)


def many_connections() -> Iterator[Figure]:
    with _site() as site:
        site.add_ports(_SAMPLES)
        site.floating_ips += range(_SAMPLES)
        site.start()
        with linux.entered("net", site.host.path("/run/netns/qrouter-r")):
            with open("/proc/sys/net/netfilter/nf_conntrack_udp_timeout", "w") as setting:
                setting.write("3600")
            with socket.socket(type=socket.SOCK_DGRAM) as sender:
                for number in range(_CONNECTIONS):
                    sender.sendto(b"", (_GATEWAY, 10_000 + number))
            with open("/proc/sys/net/netfilter/nf_conntrack_count") as count:
                assert int(count.read()) >= _CONNECTIONS
        samples = [site.cost(site.floating_ips.pop) for _ in range(_SAMPLES)]
    yield Figure(
        f"CPU for removing an idle floating IP, beside {_CONNECTIONS:,} connections", samples, "ms", 200
    )
