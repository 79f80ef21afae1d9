"""What one more rule, member or host costs on W500, beside many of them and beside a tenth as many."""

from collections.abc import Callable, Iterator
from ipaddress import IPv4Address
from statistics import median

from benchmarks.figure import Figure
from benchmarks.rig import rig
from benchmarks.workload import OTHER_HOST, Workload

_SAMPLES, _BAR_MILLISECONDS = 7, 50
_WIDE, _REMOTE = "198.18.0.0/16", IPv4Address("198.18.128.1")


def _rule(workload: Workload, number: int) -> None:
    workload.add_tcp_rule("g0")


def _member(workload: Workload, number: int) -> None:
    workload.add_port(f"remote{number}", "n0", str(_REMOTE + number), "g0", OTHER_HOST)


def _host(workload: Workload, number: int) -> None:
    """It comes with a port on each network."""
    name = f"peer{number}"
    workload.model["hosts"][name] = {"tunnel_ip": str(IPv4Address("198.19.128.1") + number)}
    for network in workload.model["networks"]:
        workload.add_port(f"{name}-{network}", network, str(_REMOTE + number), "g1", name)


def _costs(add: Callable[[Workload, int], None], size: int) -> list[float]:
    workload, costs = Workload(), []
    for name, network in workload.model["networks"].items():
        network["subnets"][name]["cidr"] = _WIDE
    for number in range(size):
        add(workload, number)
    with rig(workload) as bench:
        bench.start()
        for number in range(size, size + _SAMPLES):
            add(workload, number)
            costs.append(bench.cpu_of_new_flows())
    return costs


def large_groups() -> Iterator[Figure]:
    for what, add, size in (("rule", _rule, 3000), ("remote member", _member, 10_000), ("host", _host, 500)):
        few = _costs(add, size // 10)
        yield Figure(f"CPU for one more {what}, of {size // 10:,}", few, "ms")
        bar = min(2 * median(few), _BAR_MILLISECONDS)
        yield Figure(f"CPU for one more {what}, of {size:,}", _costs(add, size), "ms", bar)
