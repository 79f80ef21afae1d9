"""What a small change costs the agent and its helper, when a router or a DHCP server is large."""

import contextlib
import json
import os
import socket
import time
from collections.abc import Callable, Iterator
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
# Longer than the pauses within a pass.
_SECONDS_AT_REST, _CPU_SECONDS_AT_REST = 0.5, 0.002


class _Site:
    """One host, whose guests all run elsewhere."""

    def __init__(self, lab: Lab) -> None:
        self.lab, self.host = lab, lab.add_host("h1", physnets=["lan", "wan"])
        self.subnet: dict[str, Any] = {"cidr": "198.18.0.0/16", "gateway_ip": "198.18.0.1"}
        self.has_router = True
        self.ports: dict[int, str] = {}
        self.floating_ips: list[int] = []
        self.routes: list[int] = []
        self.forwardings: list[int] = []

    def add_ports(self, count: int) -> None:
        for number in range(count):
            self.ports[number] = f"{{network: lan, host: h2, fixed_ips: [{_INSIDE + number}]}}"

    def _lines(self) -> Iterator[str]:
        yield from ("version: 1", "networks:")
        for name, subnet in (
            ("lan", self.subnet),
            ("wan", {"cidr": "198.19.0.0/16", "gateway_ip": "198.19.0.1"}),
        ):
            segments = {name: {"network_type": "flat", "physical_network": name}}
            yield f"  {name}: {json.dumps({'segments': segments, 'subnets': {name: subnet}})}"
        yield from ("ports:", *(f"  p{number}: {text}" for number, text in self.ports.items()))
        if self.has_router:
            yield from ("routers:", "  r:", "    host: h1", "    interfaces: [lan]")
            yield f"    external_gateway: {{network: wan, fixed_ips: [{_GATEWAY}]}}"
            yield from ("    floating_ips:", *(f"      {_OUTSIDE + n}: p{n}" for n in self.floating_ips))
            yield "    routes:"
            for number in self.routes:
                yield f"      - {{destination: {_OUTSIDE + number}/32, nexthop: {_INSIDE}}}"
        if self.forwardings:
            yield from ("extensions:", "  port_forwarding:", "    rules:")
            rule = f"router: r, external_ip: {_GATEWAY}, protocol: tcp, port: p0, internal_port: 22"
            yield from (f"      f{n}: {{{rule}, external_port: {2000 + n}}}" for n in self.forwardings)

    def write(self) -> None:
        self.lab.write_model("\n".join(self._lines()) + "\n")

    def start(self) -> None:
        self.write()
        self.host.agent.start()
        self.host.agent.converge(600)
        # A new router announces its addresses for some seconds.
        time.sleep(5)

    def cost(self, change: Callable[[], object]) -> float:
        """In milliseconds of CPU. Asking the agent whether it is done would cost it CPU too."""
        folder = self.host.state_path
        record = folder / ("routers/r/applied.json" if self.has_router else "dhcp-segments/lan/served.json")
        written, before = record.stat().st_mtime_ns, _cpu_seconds(self.host)
        change()
        self.write()
        if not self.routes:
            wait_for("the change", lambda: record.stat().st_mtime_ns != written, 600)
        last = before
        while True:
            time.sleep(_SECONDS_AT_REST)
            if (now := _cpu_seconds(self.host)) - last < _CPU_SECONDS_AT_REST and now > before:
                return (now - before) * 1000
            last = now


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


def _floating_ips(site: _Site, size: int) -> Callable[[int], object]:
    site.add_ports(size + _SAMPLES)
    site.floating_ips += range(size)
    return lambda turn: site.floating_ips.pop(turn) if turn % 2 else site.floating_ips.append(size + turn)


def _forwardings(site: _Site, size: int) -> Callable[[int], object]:
    site.host.agent.options["agent"]["extensions"] = "port_forwarding"
    site.add_ports(1)
    site.forwardings += range(size)
    return lambda turn: site.forwardings.append(size + turn)


def _routes(site: _Site, size: int) -> Callable[[int], object]:
    site.add_ports(1)
    site.routes += range(size)
    return lambda turn: site.routes.append(size + turn)


def _dhcp_clients(site: _Site, size: int) -> Callable[[int], object]:
    site.add_ports(size)
    site.subnet["dhcp_servers"], site.has_router = {"h1": "198.18.0.2"}, False
    return site.ports.pop


def _row(name: str, size: int, fill: Callable[[_Site, int], Callable[[int], object]]) -> Iterator[Figure]:
    samples = []
    for count in (size // 10, size):
        with _site() as site:
            change = fill(site, count)
            site.start()
            samples.append([site.cost(lambda: change(turn)) for turn in range(_SAMPLES)])  # noqa: B023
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
