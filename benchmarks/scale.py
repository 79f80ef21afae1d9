"""Hosts far larger than W500, in one dimension or in all.

The switch is slow with thousands of dummy ports, so the figures are the agent's own CPU, not waits.
"""

from collections.abc import Iterator
from ipaddress import IPv4Address
from statistics import median

from benchmarks.figure import Figure
from benchmarks.rig import Rig, flow_count, rig
from benchmarks.workload import OTHER_HOST, Workload

_CHANGES = 7
_SEGMENT_PORTS, _PEERS = 2000, 1000
_WIDE = "198.18.0.0/16"
# How many times W500's figure W5000's may be.
_FOR_THE_HOST, _FOR_A_CHANGE = 12, 2


def _start(bench: Rig) -> list[Figure]:
    bench.start()
    return [
        Figure("CPU for the start", [bench.cpu_seconds()], "s"),
        Figure("memory", [bench.megabytes()], "MB"),
        Figure("flows", [flow_count(bench.host)], ""),
    ]


def _changes(bench: Rig) -> list[Figure]:
    workload, rules, members = bench.workload, [], []
    plugs = [bench.cpu_of_plug(name) for name in workload.spares]
    for number in range(_CHANGES):
        workload.add_tcp_rule("g0")
        rules.append(bench.cpu_of_new_flows())
        workload.add_port(f"remote{number}", "n0", f"198.18.0.{200 + number}", "g0", OTHER_HOST)
        members.append(bench.cpu_of_new_flows())
    return [
        Figure(f"CPU for one more {what}", samples, "ms")
        for what, samples in (("port", plugs), ("rule", rules), ("remote member", members))
    ]


def _measure(workload: Workload) -> list[Figure]:
    with rig(workload) as bench:
        return _start(bench) + _changes(bench)


def _named(label: str, figure: Figure) -> Figure:
    return figure._replace(name=f"{label}: {figure.name}")


def scale() -> Iterator[Figure]:
    """W500 is measured before and after, so that a change in the machine's mood falls on both."""
    before, large, after = (_measure(Workload(ports, spares=_CHANGES)) for ports in (500, 5000, 500))
    for first, figure, second in zip(before, large, after, strict=True):
        samples = first.samples + second.samples
        yield _named("W500", first._replace(samples=samples))
        factor = _FOR_A_CHANGE if figure.unit == "ms" else _FOR_THE_HOST
        yield _named("W5000", figure._replace(at_most=median(samples) * factor))


def large_segment() -> Iterator[Figure]:
    workload = Workload(_SEGMENT_PORTS, spares=_CHANGES)
    networks = workload.model["networks"] = {"n0": workload.model["networks"]["n0"]}
    networks["n0"]["subnets"]["n0"]["cidr"] = _WIDE
    for port in workload.model["ports"].values():
        port["network"] = "n0"
    for figure in _measure(workload):
        yield _named(f"One segment of {_SEGMENT_PORTS:,} ports", figure)


def many_peers() -> Iterator[Figure]:
    """Every peer has a port on the same segment, so its floods go to them all."""
    workload = Workload(spares=_CHANGES)
    workload.model["networks"]["n0"]["subnets"]["n0"]["cidr"] = _WIDE

    def add_peer(number: int) -> None:
        name = f"peer{number}"
        workload.model["hosts"][name] = {"tunnel_ip": str(IPv4Address("198.19.128.1") + number)}
        workload.add_port(name, "n0", str(IPv4Address("198.18.128.1") + number), "g0", name)

    for number in range(_PEERS):
        add_peer(number)
    with rig(workload) as bench:
        figures, costs = _start(bench) + _changes(bench), []
        for number in range(_CHANGES):
            add_peer(_PEERS + number)
            costs.append(bench.cpu_of_new_flows())
    for figure in (*figures, Figure("CPU for one more peer", costs, "ms")):
        yield _named(f"W500 with {_PEERS:,} peers", figure)
