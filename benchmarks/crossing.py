"""Every kind of change, to a large resource and to a small one, on a host that has all the large ones."""

import contextlib
import json
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks import crowd
from benchmarks.crowd import CLIENTS, LARGE, SMALL, Crowd
from benchmarks.figure import Figure
from benchmarks.rig import cpu_seconds
from benchmarks.workload import HOST, LOCAL_IP
from dpagent.lab.lab import Lab

_ROUNDS, _BAR_MILLISECONDS = 3, 50
_SECONDS_BETWEEN_LOOKS, _CPU_SECONDS_AT_REST = 0.05, 0.0005
_SECONDS_AT_REST = 0.25
# The longer dnsmasq has been busy, the less often the agent looks at it.
_SECONDS_TO_NOTICE = 1
_SECONDS_FOR_A_CHANGE = 60
# A number that no address, rule or route of the crowd has.
_NEW = 10_500
_PAIRS = [{"ip_address": "198.18.0.7"}]

# Makes one change at a time, says what it was, and leaves the host as it found it.
Changes = Iterator[str]


class Site:
    def __init__(self, lab: Lab, tenths: int) -> None:
        self.lab, self.crowd = lab, Crowd(tenths)
        self.host = lab.add_host(HOST, datapath_type="dummy")
        self.host.agent.options["ovs"]["local_ip"] = LOCAL_IP
        self.host.agent.options["agent"] |= {"tunnel_types": "vxlan", "extensions": "port_forwarding,qos"}
        # The other hosts don't exist, and the pings would go on between the changes.
        self.host.agent.options["agent"]["health_probes"] = False
        self.host.ip(f"address add {LOCAL_IP}/32 dev lo")
        self.host.switch.add_bridge("br-int", "fail_mode=secure")
        self.host.plug_many(self.crowd.plugged)
        self._text = ""
        self._write()
        self.host.agent.start()
        self.check()
        # A new router announces its addresses for some seconds.
        time.sleep(5)

    def _write(self) -> None:
        if (text := self.crowd.text()) != self._text:
            self.lab.write_model(text)
            self._text = text

    def check(self) -> None:
        """A change that was refused would seem cheap."""
        status = self.host.agent.converge(600)
        refusals = [line for line in self.host.agent.log().splitlines() if " ERROR " in line]
        assert not (status["warnings"] or refusals), (status["warnings"], refusals)

    def _is_dnsmasq_busy(self) -> bool:
        with contextlib.suppress(OSError):
            for pid in self.host.dnsmasq_pids().get(CLIENTS, ()):
                if self.host.path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] in "RD":
                    return True
        return False

    def costs(self, changes: Changes) -> Iterator[tuple[str, float]]:
        """In milliseconds of CPU."""
        processes = self.host.agent.processes()
        before = cpu_seconds(processes)
        for what in changes:
            self._write()
            yield what, self._cost_until_rest(processes, before) * 1000
            before = cpu_seconds(processes)

    def _cost_until_rest(self, processes: list[Path], before: float) -> float:
        """Asking the agent whether it is done would cost it CPU too."""
        last, seconds_reloading = before, 0.0
        started = end = time.monotonic()
        while last == before or time.monotonic() < end:
            time.sleep(_SECONDS_BETWEEN_LOOKS)
            earlier, last, now = last, cpu_seconds(processes), time.monotonic()
            assert self.host.agent.is_running, self.host.agent.log()
            assert now - started < _SECONDS_FOR_A_CHANGE
            if last - earlier > _CPU_SECONDS_AT_REST:
                end = max(end, now + _SECONDS_AT_REST)
            if self._is_dnsmasq_busy():
                seconds_reloading = now - started
                end = now + _SECONDS_AT_REST + min(seconds_reloading, _SECONDS_TO_NOTICE)
        # After a reload, the agent leaves dnsmasq alone for as long again.
        time.sleep(seconds_reloading + min(seconds_reloading, _SECONDS_TO_NOTICE))
        return last - before


def _entry(what: str, entries: dict[str, Any], name: str, first: object, second: object) -> Changes:
    entries[name] = first
    yield f"add {what}"
    entries[name] = second
    yield f"edit {what}"
    del entries[name]
    yield f"remove {what}"


def _item(what: str, items: list[str], first: str, second: str) -> Changes:
    items.append(first)
    yield f"add {what}"
    items[-1] = second
    yield f"edit {what}"
    items.pop()
    yield f"remove {what}"


def _ports(site: Site, size: str) -> Changes:
    ports = site.crowd.ports
    ports["new"] = crowd.port(size, HOST, _NEW, size)
    yield "add a local port"
    site.host.plug("new", "new")
    yield "plug a port"
    ports["new"] = crowd.port(size, HOST, _NEW, size, mac_address="fa:16:3e:00:00:01")
    yield "edit a local port"
    site.host.unplug("new")
    yield "unplug a port"
    del ports["new"]
    yield "remove a local port"
    for what, text in (
        ("add a remote port", crowd.port(size, "peer0", _NEW)),
        ("add a membership", crowd.port(size, "peer0", _NEW, size)),
        ("edit a remote port's host", crowd.port(size, "peer1", _NEW, size)),
        ("add an address", crowd.port(size, "peer1", 0, size, fixed_ips=["198.18.0.8", "198.18.0.9"])),
        ("remove an address", crowd.port(size, "peer1", 0, size, fixed_ips=["198.18.0.8"])),
        ("add an address pair", crowd.port(size, "peer1", _NEW, size, allowed_address_pairs=_PAIRS)),
        ("remove an address pair", crowd.port(size, "peer1", _NEW, size)),
        ("remove a membership", crowd.port(size, "peer1", _NEW)),
    ):
        ports["new"] = text
        yield what
    del ports["new"]
    yield "remove a remote port"


def _rules(site: Site, size: str) -> Changes:
    return _item("a rule", site.crowd.groups[size]["rules"], crowd.rule(_NEW), crowd.rule(_NEW + 1))


def _clients(site: Site, size: str) -> Changes:
    ports, network = site.crowd.ports, CLIENTS if size == LARGE else size
    ports["new"] = crowd.port(network, "peer0", _NEW)
    yield "add a DHCP client"
    ports["new"] = crowd.port(network, "peer0", _NEW, extra_dhcp_opts=[{"opt_name": "67", "opt_value": "a"}])
    yield "add a DHCP option"
    ports["new"] = crowd.port(network, "peer0", _NEW)
    yield "remove a DHCP option"
    del ports["new"]
    yield "remove a DHCP client"


def _subnets(site: Site, size: str) -> Changes:
    first, second = ({"cidr": "203.0.113.0/24", "gateway_ip": f"203.0.113.{n}"} for n in (1, 2))
    return _entry("a subnet", site.crowd.networks[size]["subnets"], "new", first, second)


def _router_parts(site: Site, size: str) -> Changes:
    router, network = site.crowd.routers[size], CLIENTS if size == LARGE else size
    # The first that have no floating IP.
    guests = [f"{network}{len(router['floating_ips']) + number}" for number in (0, 1)]
    yield from _item("a route", router["routes"], crowd.route(_NEW), crowd.route(_NEW, 1))
    first, second = (crowd.forwarding(size, guests[0], _NEW, number) for number in (22, 23))
    yield from _entry("a forwarding", site.crowd.forwardings, "new", first, second)
    yield from _entry("a floating IP", router["floating_ips"], crowd.outside(_NEW), *guests)
    router["interfaces"].append(crowd.SPARE)
    yield "add an interface"
    router["interfaces"].pop()
    yield "remove an interface"


def _whole_resources(site: Site) -> Changes:
    """These are new, so they are related to nothing."""
    model = site.crowd
    yield from _entry("a host", model.hosts, "new", {"tunnel_ip": "192.0.2.8"}, {"tunnel_ip": "192.0.2.9"})
    yield from _entry("a group", model.groups, "new", {"rules": [crowd.rule(0)]}, {"rules": [crowd.rule(1)]})
    network = crowd.network("new", _NEW)
    yield from _entry("a network", model.networks, "new", network, network | {"mtu": 1400})
    first, second = (json.dumps({"ports": [crowd.SPARE], "egress_kbps": rate}) for rate in (1000, 2000))
    yield from _entry("a QoS policy", model.policies, "new", first, second)
    router = {"host": HOST, "interfaces": [crowd.SPARE]}
    yield from _entry("a router", model.routers, "new", router, router | {"project_id": "new"})


def every_change(site: Site) -> Changes:
    for kind in (_ports, _rules, _subnets, _clients, _router_parts):
        for size in (SMALL, LARGE):
            yield from (f"{what}, {size} resource" for what in kind(site, size))
    yield from _whole_resources(site)


def _costs(tenths: int) -> dict[str, list[float]]:
    costs: defaultdict[str, list[float]] = defaultdict(list)
    with Lab() as lab:
        site = Site(lab, tenths)
        for _ in range(_ROUNDS):
            for what, milliseconds in site.costs(every_change(site)):
                costs[what].append(milliseconds)
            site.check()
    return costs


def crossing() -> Iterator[Figure]:
    few, many = _costs(1), _costs(10)
    for what, samples in many.items():
        tenth = median(few[what])
        name = f"CPU to {what} ({tenth:.1f} ms at a tenth)"
        yield Figure(name, samples, "ms", min(2 * tenth, _BAR_MILLISECONDS))
