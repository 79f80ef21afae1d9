"""Traffic between two guests of one security group, under each pipeline in turns."""

import copy
import itertools
import json
import socket
import struct
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from statistics import median

from benchmarks.figure import Figure, Peer
from benchmarks.loading import active_ports, create_in_neutron, northbound
from benchmarks.workload import HOST, OTHER_HOST, Workload
from dpagent.lab.guest import Guest
from dpagent.lab.host import Host
from dpagent.lab.lab import Lab
from dpagent.lab.waiting import wait_for
from tests.lab.ovn import Ovn
from tests.lab.stock import StockAgents

_ROUNDS, _SECONDS = 48, 1
_CONNECTIONS, _SERVICES = 2000, range(5000, 5020)
_FIRST_SOURCE = 20_000
_ENDS, _ONE_ZONE_ENDS = ("p0", "p1"), ("q0", "q1")
_ONE_ZONE = "dpagent with one zone"
_STOCK_IP, _OVN_IP = "192.0.2.3", "192.0.2.4"
_RESET_ON_CLOSE = struct.pack("ii", 1, 0)


def _guests(
    host: Host, workload: Workload, ids: Mapping[str, str], ends: Iterable[str] = _ENDS
) -> list[Guest]:
    guests = []
    for name in ends:
        port = workload.model["ports"][name]
        guests.append(guest := host.add_guest(name, port["mac_address"]))
        guest.configure(f"{port['fixed_ips'][0]}/24")
        guest.ip("link set eth0 mtu 1450")
        host.plug(guest.tap, ids.get(name, name), guest.mac)
    return guests


def _await_firewall(name: str, client: Guest, server: Guest) -> None:
    def is_tracked() -> bool:
        client.host.switch.drop_cached_flows()
        return client.connects(server, 1, seconds=1) and "ct(" in client.host.switch.appctl(
            "dpctl/dump-flows"
        )

    wait_for(f"traffic through the firewall of {name}", is_tracked, 300, 0.5)


def throughput(client: Guest, server: Guest) -> float:
    listener = server.spawn("iperf3", "--server", "--one-off", "--forceflush")
    assert listener.stdout
    next(line for line in listener.stdout if "listening" in line)
    result = json.loads(client.run("iperf3", "--client", server.address, "--time", _SECONDS, "--json"))
    listener.wait()
    return float(result["end"]["sum_received"]["bits_per_second"] / 1e6)


def _connections_per_second(client: Guest, server: Guest) -> float:
    """One after another, each from a new port, to twenty services."""
    with server.entered():
        listeners = [socket.create_server((server.address, port)) for port in _SERVICES]
    started = time.monotonic()
    with client.entered():
        for number in range(_CONNECTIONS):
            listener, source = listeners[number % len(listeners)], (client.address, _FIRST_SOURCE + number)
            with (
                socket.create_connection(listener.getsockname(), 10, source) as connection,
                listener.accept()[0],
            ):
                connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
                connection.close()
    seconds = time.monotonic() - started
    for listener in listeners:
        listener.close()
    return _CONNECTIONS / seconds


def _datapath_flows(client: Guest, server: Guest) -> float:
    """Those that the connections just made have left in the cache."""
    return client.host.switch.appctl("dpctl/dump-flows").count("eth_type(0x0800)")


_MEASURES: dict[str, tuple[str, Callable[[Guest, Guest], float]]] = {
    "new connections": ("a second", _connections_per_second),
    "datapath flows for them": ("", _datapath_flows),
    "TCP throughput": ("Mbit/s", throughput),
}


def _our_pipelines(lab: Lab, workload: Workload) -> dict[str, list[Guest]]:
    """On the second host only the server is in a group. So a packet passes one zone, as under Neutron."""
    workload = copy.deepcopy(workload)
    for number, name in enumerate(_ONE_ZONE_ENDS):
        workload.add_port(name, "n0", f"198.18.0.{200 + number}", "g0", OTHER_HOST)
    client = workload.model["ports"][_ONE_ZONE_ENDS[0]]
    del client["security_groups"]
    workload.add_rule("g0", remote_ip_prefix=f"{client['fixed_ips'][0]}/32")
    lab.write_model(workload.text())
    pipelines = {}
    for label, name, ends in (("dpagent", HOST, _ENDS), (_ONE_ZONE, OTHER_HOST, _ONE_ZONE_ENDS)):
        host = lab.add_host(name, tunnel_address=f"{workload.model['hosts'][name]['tunnel_ip']}/24")
        host.agent.options["agent"]["tunnel_types"] = "vxlan"
        host.agent.start()
        host.agent.converge()
        pipelines[label] = _guests(host, workload, {}, ends)
    return pipelines


def _pipelines(lab: Lab, workload: Workload) -> dict[str, list[Guest]]:
    ours = _our_pipelines(lab, workload)

    # The userspace switch polls every port for each packet, so all get the same underlay.
    under_ovn = lab.add_host("ovn", tunnel_address=f"{_OVN_IP}/24")
    under_ovn.switch.add_bridge("br-int", "fail_mode=secure")
    ovn = Ovn(under_ovn, _OVN_IP)
    ovn.configure(list(northbound(workload)))
    ovn.start_controller()

    cloud = lab.add_cloud()
    stock = lab.add_host("stock", tunnel_address=f"{_STOCK_IP}/24")
    StockAgents(stock, cloud.venv).start("openvswitch")
    cloud.await_agents(stock.name, 1)
    ids = create_in_neutron(cloud, workload, stock.name)
    stock_guests = _guests(stock, workload, ids)
    wait_for("Neutron's agent", lambda: active_ports(cloud) == len(_ENDS), 300, 1)
    return ours | {
        "ovn-controller": _guests(under_ovn, workload, {}),
        "Neutron's OVS agent": stock_guests,
    }


def packets() -> Iterator[Figure]:
    samples = defaultdict[tuple[str, str], list[float]](list)
    with Lab() as lab:
        pipelines = _pipelines(lab, Workload(100, spares=0))
        for name, (client, server) in pipelines.items():
            _await_firewall(name, client, server)
        for order in itertools.islice(itertools.cycle(itertools.permutations(pipelines)), _ROUNDS):
            for name in order:
                client, server = pipelines[name]
                client.host.switch.drop_cached_flows()
                client.host.switch.appctl("dpctl/flush-conntrack")
                for what, (_, measure) in _MEASURES.items():
                    samples[what, name].append(measure(client, server))
    ours, _, *theirs = pipelines
    for what, (unit, _) in _MEASURES.items():
        peers = tuple(Peer(name, samples[what, name]) for name in theirs)
        medians = [median(peer.samples) for peer in peers]
        figure = Figure(f"Through the firewall: {what}", samples[what, ours], unit, peers=peers)
        yield figure._replace(at_least=max(medians)) if unit else figure._replace(at_most=min(medians))
        yield Figure(f"{_ONE_ZONE}: {what}", samples[what, _ONE_ZONE], unit)
