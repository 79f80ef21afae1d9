"""What the server spends when all agents return at once, after an outage of the broker."""

import contextlib
import os
import re
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from benchmarks.figure import Figure, Peer
from benchmarks.loading import active_ports
from benchmarks.trunks import log_each_call
from dpagent.lab.cloud import PROJECT, Cloud
from dpagent.lab.host import Host, plugging
from dpagent.lab.lab import Lab
from dpagent.lab.waiting import wait_for
from tests.lab.stock import StockAgents

_HOSTS, _NETWORKS, _PORTS_PER_HOST = 3, 4, 40
_SECONDS = 1200
# Neutron's agent acts on the answer to a heartbeat, of which it sends one in this time.
_SECONDS_OF_REST = 35
_CPU_SECONDS_AT_REST = 0.6


class _Cost(NamedTuple):
    cpu_seconds: float
    calls: float


def _add_hosts(lab: Lab) -> list[Host]:
    hosts = [lab.add_host(f"returning{number}", datapath_type="dummy") for number in range(_HOSTS)]
    for number, host in enumerate(hosts, 101):
        # Neutron's agent refuses the name "dummy". This switch makes a dummy of any type.
        host.agent.options["ovs"] |= {"local_ip": f"192.0.2.{number}", "datapath_type": "netdev"}
        host.agent.options["agent"]["tunnel_types"] = "vxlan"
        host.agent.options["DEFAULT"]["services"] = "l2"
        host.ip(f"address add 192.0.2.{number}/32 dev lo")
    return hosts


def _add_ports(cloud: Cloud, hosts: list[Host]) -> None:
    """Each network spans all hosts, and one group allows its own members."""
    networks = [cloud.create("network")["id"] for _ in range(_NETWORKS)]
    for network in networks:
        cloud.create("subnet", network_id=network, cidr="198.18.0.0/24", ip_version=4, enable_dhcp=False)
    group = cloud.create("security_group", name="returning")["id"]
    cloud.create("security_group_rule", security_group_id=group, direction="ingress", remote_group_id=group)
    for host in hosts:
        common = {"project_id": PROJECT, "security_groups": [group], "device_owner": "compute:bench"}
        wanted = [
            common | {"network_id": networks[number % _NETWORKS], "binding:host_id": host.name}
            for number in range(_PORTS_PER_HOST)
        ]
        ports = enumerate(cloud.api("POST", "/ports", {"ports": wanted})["ports"])
        host.switch.vsctl(
            *(word for n, port in ports for word in plugging(f"p{n}", port["id"], port["mac_address"]))
        )


def _with_descendants(process: Path) -> Iterator[Path]:
    yield process
    for children in process.glob("task/*/children"):
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            for pid in children.read_text().split():
                yield from _with_descendants(Path("/proc", pid))


def _cpu_seconds(cloud: Cloud) -> float:
    """Of the RPC server and the database, with their threads that have ended."""
    firsts = (Path(f"/proc/{cloud.processes[name].pid}") for name in ("rpc", "database"))
    processes = (process for first in firsts for process in _with_descendants(first))
    stats = ((process / "stat").read_text().rpartition(")")[2].split() for process in processes)
    return sum(int(fields[11]) + int(fields[12]) for fields in stats) / os.sysconf("SC_CLK_TCK")


def _await_rest(cloud: Cloud) -> float:
    """Returns the server's CPU seconds when its rest began."""

    def rest() -> float | None:
        before = _cpu_seconds(cloud)
        time.sleep(_SECONDS_OF_REST)
        return before if _cpu_seconds(cloud) - before < _CPU_SECONDS_AT_REST else None

    return float(wait_for("the server to rest", rest, _SECONDS))


def _outage(cloud: Cloud, hosts: list[Host], is_back: Callable[[], bool]) -> _Cost:
    """It lasts until the server counts the agents as dead. Only then do Neutron's own resync."""

    def alive() -> int:
        return sum(
            each["alive"]
            for host in hosts
            for each in cloud.api("GET", f"/agents?host={host.name}")["agents"]
        )

    def calls() -> int:
        return len(re.findall("sending reply", cloud.log("rpc")))

    _await_rest(cloud)
    cloud.kill("broker")
    wait_for("the agents to count as dead", lambda: not alive(), _SECONDS, 5)
    cpu, earlier = _cpu_seconds(cloud), calls()
    cloud.start_broker()
    wait_for("the agents", lambda: alive() == len(hosts) and is_back(), _SECONDS, 5)
    cpu = _await_rest(cloud) - cpu
    return _Cost(cpu / len(hosts), (calls() - earlier) / len(hosts))


def returning(lab: Lab, cloud: Cloud) -> Iterator[Figure]:
    log_each_call(cloud)
    hosts, active = _add_hosts(lab), active_ports(cloud) + _HOSTS * _PORTS_PER_HOST
    stock = [StockAgents(host, cloud.venv) for host in hosts]
    for agents, host in zip(stock, hosts, strict=True):
        agents.start("openvswitch")
        cloud.await_agents(host.name, 1)
    _add_ports(cloud, hosts)
    wait_for("the ports", lambda: active_ports(cloud) >= active, _SECONDS, 5)
    theirs = _outage(cloud, hosts, lambda: True)

    for agents, host in zip(stock, hosts, strict=True):
        agents.stop()
        host.agent.start("--takeover")

    def is_back() -> bool:
        return all(host.agent.converge(_SECONDS)["source"]["connected"] for host in hosts)

    wait_for("the agents", is_back, _SECONDS)
    # Of a cloud's ports, few have changed in the last minutes. These were all made in them.
    cloud.sql("update standardattributes set updated_at = updated_at - interval 1 day")
    ours = _outage(cloud, hosts, is_back)
    label, peer = (
        f"{_HOSTS} hosts of {_PORTS_PER_HOST} ports return from a broker's outage",
        "Neutron's OVS agent",
    )
    name, bar = f"{label}: the server's CPU for each", theirs.cpu_seconds / 5
    yield Figure(name, [ours.cpu_seconds], "s", bar, (Peer(peer, [theirs.cpu_seconds]),))
    yield Figure(f"{label}: calls of each", [ours.calls], "", None, (Peer(peer, [theirs.calls]),))


def outage_under_neutron() -> Iterator[Figure]:
    with Lab() as lab:
        yield from returning(lab, lab.add_cloud())
