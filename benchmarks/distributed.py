"""Distributed routers on a compute host: beside Neutron's agents, and among many neighbours."""

import time
from collections.abc import Callable, Iterator
from ipaddress import IPv4Address
from statistics import median
from typing import Any

from benchmarks.cold_start import cold_start
from benchmarks.figure import Figure, Peer
from benchmarks.packets import throughput
from benchmarks.rig import rig
from benchmarks.routers import has_address
from benchmarks.workload import OTHER_HOST, Workload
from dpagent.lab.cloud import Cloud
from dpagent.lab.guest import Guest
from dpagent.lab.host import Host
from dpagent.lab.lab import Lab
from dpagent.lab.waiting import wait_for
from tests.lab.stock import StockAgents

_ROUTERS, _PLUGS, _ROUNDS = 50, 5, 15
_SECONDS = 1800
_Port = dict[str, Any]


def _add_host(lab: Lab, number: int, mode: str) -> Host:
    host = lab.add_host(f"host-{number}", tunnel_address=f"192.0.2.{number}/24", physnets=["p1"])
    host.agent.options["agent"] |= {"tunnel_types": "vxlan", "enable_distributed_routing": True}
    host.agent.options["DEFAULT"] |= {"services": "l2,l3", "agent_mode": mode}
    return host


def _add_network(cloud: Cloud, router_id: str, number: int) -> str:
    network_id: str = cloud.create("network")["id"]
    cidr = f"198.18.{number}.0/24"
    subnet = cloud.create("subnet", network_id=network_id, cidr=cidr, ip_version=4, enable_dhcp=False)
    cloud.api("PUT", f"/routers/{router_id}/add_router_interface", {"subnet_id": subnet["id"]})
    return network_id


def _create(cloud: Cloud) -> tuple[list[str], list[str]]:
    """Each router has a gateway and a network. The first also has the last network."""
    provider = {"provider:network_type": "flat", "provider:physical_network": "p1", "router:external": True}
    external = cloud.create("network", **provider)["id"]
    cloud.create("subnet", network_id=external, cidr="198.19.0.0/20", ip_version=4, enable_dhcp=False)
    fields = {"distributed": True, "external_gateway_info": {"network_id": external}}
    routers = [cloud.create("router", **fields)["id"] for _ in range(_ROUTERS)]
    return routers, [_add_network(cloud, name, n) for n, name in enumerate([*routers, routers[0]])]


def _add_port(cloud: Cloud, network_id: str, host: Host) -> _Port:
    """In the default group, which admits its own members."""
    return cloud.create(
        "port", network_id=network_id, device_owner="compute:nova", **{"binding:host_id": host.name}
    )


def _add_guest(host: Host, port: _Port) -> Guest:
    guest, address = (
        host.add_guest(f"g{port['id'][:8]}", port["mac_address"]),
        port["fixed_ips"][0]["ip_address"],
    )
    guest.configure(f"{address}/24")
    guest.ip("link set eth0 mtu 1450", f"route add default via {address.rpartition('.')[0]}.1")
    guest.run("sysctl", "net.ipv4.neigh.eth0.retrans_time_ms=10", "net.ipv4.neigh.eth0.mcast_solicit=1000")
    return guest


def _first_routed_packet(host: Host, port: _Port, far: Guest) -> tuple[Guest, float]:
    guest = _add_guest(host, port)
    ping = guest.spawn("ping", "-n", "-c", 1, "-i", 0.01, "-w", 120, far.address)
    started = time.monotonic()
    host.plug(guest.tap, port["id"], guest.mac)
    if ping.wait():
        wait_for("a routed packet", lambda: guest.reaches(far), 120)
    return guest, (time.monotonic() - started) * 1000


def _await_quiet(cloud: Cloud) -> None:
    def is_quiet() -> bool:
        ports = cloud.api("GET", "/ports?status=DOWN&status=BUILD&fields=device_owner")["ports"]
        return not any("router" in each["device_owner"] for each in ports)

    wait_for("the statuses", is_quiet, _SECONDS, 3)
    time.sleep(20)


def distributed_under_neutron() -> Iterator[Figure]:
    """Each kind of agent has a compute host with a port behind every router. The SNAT host is dpagent's."""
    with Lab() as lab:
        cloud = lab.add_cloud()
        snat, ours, theirs = (_add_host(lab, n, mode) for n, mode in enumerate(("dvr_snat", "dvr", "dvr"), 1))
        stock = StockAgents(theirs, cloud.venv, more={"agent_mode": "dvr"})
        starts: dict[Host, Callable[[], object]] = {
            ours: ours.agent.start,
            theirs: lambda: stock.start("openvswitch", "l3"),
        }
        # Ports can be bound only to a host whose agent has reported.
        for host in (snat, ours, theirs):
            host.agent.start()
            cloud.await_agents(host.name, 2)
        routers, networks = _create(cloud)
        far_port = _add_port(cloud, networks[-1], snat)
        far = _add_guest(snat, far_port)
        snat.plug(far.tap, far_port["id"], far.mac)
        results, clients = [], []
        for host in starts:
            for network_id in networks[:-1]:
                _add_port(cloud, network_id, host)
            host.agent.converge(_SECONDS)
            _await_quiet(cloud)
            host.agent.stop()
            host.agent.command("cleanup")
        for agent in cloud.api("GET", f"/agents?host={theirs.name}")["agents"]:
            cloud.api("DELETE", f"/agents/{agent['id']}")
        for host, start in starts.items():

            def is_built(host: Host = host) -> bool:
                return all(has_address(host, name, f"198.18.{n}.1") for n, name in enumerate(routers))

            costs = cold_start(start, host, is_built)
            _await_quiet(cloud)
            # The first finds the tunnel's neighbour and fetches the group.
            plugs = [
                _first_routed_packet(host, _add_port(cloud, networks[0], host), far)
                for _ in range(1 + _PLUGS)
            ]
            clients.append(plugs[0][0])
            results.append([[costs.seconds], [costs.megabytes], [each for _, each in plugs[1:]], []])
        _await_quiet(cloud)
        for _ in range(_ROUNDS):
            for client, result in zip(clients, results, strict=True):
                result[-1].append(throughput(client, far))
        rows = (
            (f"{_ROUTERS} distributed routers from cold", "s"),
            ("the host's memory for that", "MB"),
            ("from a plug to its first routed packet", "ms"),
            ("routed throughput", "Mbit/s"),
        )
        for (name, unit), own, peers in zip(rows, *results, strict=True):
            figure = Figure(f"Under Neutron: {name}", own, unit, peers=(Peer("Neutron's agents", peers),))
            is_rate = unit == "Mbit/s"
            yield (
                figure._replace(at_least=median(peers))
                if is_rate
                else figure._replace(at_most=median(peers) / 5)
            )


def _cost_of_a_remote_guest(neighbours: int) -> list[float]:
    workload = Workload(100, spares=0)
    networks = workload.model["networks"]
    networks["n0"]["subnets"]["n0"]["gateway_ip"] = "198.18.0.1"
    networks["n1"]["subnets"]["far"] = {"cidr": "198.19.0.0/16", "gateway_ip": "198.19.0.1"}
    workload.model["routers"] = {"r": {"distributed": True, "interfaces": ["n0", "far"]}}

    def add(number: int) -> None:
        workload.add_port(f"far{number}", "n1", str(IPv4Address("198.19.1.0") + number), "g0", OTHER_HOST)
        del workload.model["ports"][f"far{number}"]["security_groups"]

    for number in range(neighbours):
        add(number)
    with rig(workload) as bench:
        bench.start()
        costs = []
        for number in range(neighbours, neighbours + _ROUNDS):
            add(number)
            costs.append(bench.cpu_of_new_flows())
        return costs


def distributed() -> Iterator[Figure]:
    few, many = map(_cost_of_a_remote_guest, (500, 5000))
    yield Figure("CPU for one more remote guest of a distributed router, among 500", few, "ms")
    yield Figure("CPU for one more remote guest, among 5,000", many, "ms", 1.5 * median(few))
