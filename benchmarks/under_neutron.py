"""W500 under a real Neutron: its own agents and then dpagent, on the same host, ports and server."""

import contextlib
import re
import time
from collections.abc import Iterator
from typing import NamedTuple

from benchmarks.churn import churn
from benchmarks.figure import Figure, Peer
from benchmarks.loading import active_ports, create_in_neutron
from benchmarks.observer import Observer
from benchmarks.rig import flow_count, idle_percent, megabytes, pythons_on
from benchmarks.workload import HOST, LOCAL_IP, Workload
from dpagent.lab.cloud import Cloud
from dpagent.lab.host import Host, plugging
from dpagent.lab.lab import Lab
from dpagent.lab.waiting import wait_for
from tests.lab.stock import StockAgents

_LABEL = "W500 under Neutron"
_SECONDS = 1200
# One heartbeat of each agent falls into it.
_IDLE_SECONDS = 30


class _Stock(NamedTuple):
    seconds: float
    megabytes: float
    idle_percent: float


def _fresh_switch(host: Host, workload: Workload, ids: dict[str, str]) -> None:
    for bridge in host.switch.bridges():
        host.switch.vsctl("del-br", bridge)
    host.switch.add_bridge("br-int", "fail_mode=secure", "datapath_type=netdev")
    ports = workload.model["ports"]
    host.switch.vsctl(
        *(word for name in workload.plugged for word in plugging(name, ids[name], ports[name]["mac_address"]))
    )


def _await_active(cloud: Cloud, ports: int) -> None:
    wait_for("the ports", lambda: active_ports(cloud) >= ports, _SECONDS, 5)


def _stock(cloud: Cloud, host: Host, ports: int) -> _Stock:
    agents = StockAgents(host, cloud.venv, l2_population=True)
    started = time.monotonic()
    agents.start("openvswitch")

    def is_wired() -> bool:
        # Its firewall sends each port's traffic from table 60 to table 71.
        flows = host.attempt("ovs-ofctl", "-O", "OpenFlow14", "dump-flows", "br-int", "table=60").stdout
        return len(re.findall(r"in_port=.*resubmit\(,71\)", flows)) >= ports

    wait_for("Neutron's agent", is_wired, _SECONDS, pause=0.5)
    seconds = time.monotonic() - started
    agents.start("dhcp", "l3")
    cloud.await_agents(HOST, 3)
    _await_active(cloud, ports)
    wait_for("its work to end", lambda: idle_percent(pythons_on(host), 5) < 10, _SECONDS)
    measured = _Stock(seconds, megabytes(pythons_on(host)), idle_percent(pythons_on(host), _IDLE_SECONDS))
    agents.stop()
    wait_for("their helpers to end", lambda: not pythons_on(host))
    return measured


def _starts(host: Host, workload: Workload, ids: dict[str, str], stock: _Stock) -> Iterator[Figure]:
    seconds, sizes, calls = [], [], []
    for _ in range(3):
        if host.agent.is_running:
            host.agent.stop()
        host.agent.command("cleanup")
        _fresh_switch(host, workload, ids)
        with contextlib.closing(Observer(host.switch.folder / "db.sock")) as observer:
            started = time.monotonic()
            host.agent.start()
            seconds.append(observer.seconds_until_installed(workload.plugged, started))
        host.agent.converge()
        sizes.append(megabytes(pythons_on(host)))
        calls.append(float(re.findall(r"in step, after (\d+) calls", host.agent.log())[-1]))
    one, three = "Neutron's OVS agent", "Neutron's three agents"
    name = f"{_LABEL}: start with no cache to all ports wired"
    yield Figure(name, seconds, "s", stock.seconds / 10, (Peer(one, [stock.seconds]),))
    yield Figure(f"{_LABEL}: memory", sizes, "MB", 115, (Peer(three, [stock.megabytes]),))
    yield Figure(f"{_LABEL}: RPC calls before the flows are in", calls, "", 19)
    idle = idle_percent(pythons_on(host), _IDLE_SECONDS)
    yield Figure(f"{_LABEL}: idle CPU", [idle], "%", 0.3, (Peer(three, [stock.idle_percent]),))


def _plugs(host: Host, spares: list[str], ids: dict[str, str]) -> Figure:
    with contextlib.closing(Observer(host.switch.folder / "db.sock")) as observer:
        waits = []
        for name in spares:
            waits.append(observer.seconds_until_installed([name], observer.plug(name, ids[name])) * 1000)
            time.sleep(1)
    return Figure(f"{_LABEL}: one more port, until installed", waits, "ms", 150)


def _switch_restarts(cloud: Cloud, host: Host) -> Figure:
    """From the old switch's death."""
    cloud.kill("broker")
    flows, seconds = flow_count(host), []
    for _ in range(3):
        started = time.monotonic()
        host.switch.restart("ovs-vswitchd")
        wait_for("the flows", lambda: flow_count(host) == flows)
        seconds.append(time.monotonic() - started)
    return Figure(
        f"{_LABEL}: a switch restart with the broker down, until all flows are back", seconds, "s", 2
    )


def neutron() -> Iterator[Figure]:
    workload = Workload(spares=20)
    early, late = workload.spares[:10], workload.spares[10:]
    with Lab() as lab:
        cloud = lab.add_cloud()
        host = lab.add_host(HOST, datapath_type="dummy")
        # Neutron's agent refuses the name "dummy". This switch makes a dummy of any type.
        host.agent.options["ovs"] |= {"local_ip": LOCAL_IP, "datapath_type": "netdev"}
        host.agent.options["agent"]["tunnel_types"] = "vxlan"
        host.ip(f"address add {LOCAL_IP}/32 dev lo")
        # Ports are bound only to a host with a live agent.
        host.agent.start()
        cloud.await_agents(HOST, 2)
        ids = create_in_neutron(cloud, workload, HOST)
        host.agent.stop()

        _fresh_switch(host, workload, ids)
        yield from _starts(host, workload, ids, _stock(cloud, host, len(workload.plugged)))
        yield _plugs(host, early, ids)
        _await_active(cloud, len(ids) - len(late))
        yield from churn(cloud, host, ids["p0"], {name: ids[name] for name in late})
        yield _switch_restarts(cloud, host)
