"""W500 under a real Neutron: its own agents and then dpagent, on the same host, ports and server."""

import contextlib
import re
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.figure import Figure, Peer
from benchmarks.observer import Observer
from benchmarks.rig import megabytes
from benchmarks.workload import HOST, LOCAL_IP, Workload
from dpagent.lab.cloud import PROJECT, Cloud
from dpagent.lab.host import Host, plugging
from dpagent.lab.lab import Lab
from dpagent.lab.stock import StockAgents
from dpagent.lab.waiting import wait_for

_PORTS_PER_REQUEST = 50
_SECONDS = 1200


def _create(cloud: Cloud, workload: Workload) -> dict[str, str]:
    """Returns each port's id by its name."""
    model, ids = workload.model, dict[str, str]()
    for name, network in model["networks"].items():
        ids[name] = cloud.create("network")["id"]
        cloud.create(
            "subnet",
            network_id=ids[name],
            cidr=network["subnets"][name]["cidr"],
            ip_version=4,
            enable_dhcp=False,
        )
    for name, group in model["security_groups"].items():
        ids[name] = cloud.create("security_group", name=name)["id"]
        # Neutron has made the egress rules.
        for rule in (dict(rule) for rule in group["rules"] if rule["direction"] == "ingress"):
            rule |= {
                "remote_group_id": ids.get(rule.pop("remote_group", "")),
                "port_range_max": rule.get("port_range_min"),
            }
            cloud.create("security_group_rule", security_group_id=ids[name], **rule)
    ports = [
        {
            "name": name,
            "project_id": PROJECT,
            "network_id": ids[port["network"]],
            "mac_address": port["mac_address"],
            "fixed_ips": [{"ip_address": address} for address in port["fixed_ips"]],
            "security_groups": [ids[group] for group in port["security_groups"]],
            "device_owner": "compute:bench",
            "binding:host_id": HOST,
        }
        for name, port in model["ports"].items()
    ]
    batches = (
        ports[start : start + _PORTS_PER_REQUEST] for start in range(0, len(ports), _PORTS_PER_REQUEST)
    )
    return {
        port["name"]: port["id"]
        for batch in batches
        for port in cloud.api("POST", "/ports", {"ports": batch})["ports"]
    }


def _fresh_switch(host: Host, workload: Workload, ids: dict[str, str]) -> None:
    for bridge in host.switch.bridges():
        host.switch.vsctl("del-br", bridge)
    host.switch.add_bridge("br-int", "fail_mode=secure", "datapath_type=netdev")
    ports = workload.model["ports"]
    host.switch.vsctl(
        *(word for name in workload.plugged for word in plugging(name, ids[name], ports[name]["mac_address"]))
    )


def _python_processes(host: Host) -> list[Path]:
    """The agents and their helpers: the only Python that runs in the host's namespace."""
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if (process / "ns/net").samefile(host.netns) and "python" in (process / "exe").readlink().name:
                found.append(process)
    return found


def _stock(cloud: Cloud, host: Host, ports: int) -> tuple[float, float]:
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
    wait_for(
        "the ports",
        lambda: len(cloud.api("GET", "/ports?status=ACTIVE&fields=id")["ports"]) >= ports,
        _SECONDS,
        5,
    )
    size = megabytes(_python_processes(host))
    agents.stop()
    wait_for("their helpers to end", lambda: not _python_processes(host))
    return seconds, size


def neutron() -> Iterator[Figure]:
    workload = Workload(500, groups=True, spares=10)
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
        ids = _create(cloud, workload)
        host.agent.stop()

        _fresh_switch(host, workload, ids)
        stock_seconds, stock_size = _stock(cloud, host, len(workload.plugged))

        seconds, sizes, calls = [], [], []
        for _ in range(3):
            if host.agent.is_running:
                host.agent.stop()
            host.agent.command("cleanup")
            _fresh_switch(host, workload, ids)
            observer = Observer(host.switch.folder / "db.sock")
            started = time.monotonic()
            host.agent.start()
            seconds.append(observer.seconds_until_installed(workload.plugged, started))
            host.agent.converge()
            sizes.append(megabytes(_python_processes(host)))
            calls.append(float(re.findall(r"in step, after (\d+) calls", host.agent.log())[-1]))
            observer.close()
        label = "W500 under Neutron"
        yield Figure(
            f"{label}: start with no cache to all ports wired",
            seconds,
            "s",
            round(stock_seconds / 10, 1),
            Peer("Neutron's OVS agent", [stock_seconds]),
        )
        yield Figure(
            f"{label}: memory with the helper", sizes, "MB", 115, Peer("Neutron's three agents", [stock_size])
        )
        yield Figure(f"{label}: RPC calls before the flows are in", calls, "", 19)
        with contextlib.closing(Observer(host.switch.folder / "db.sock")) as observer:
            waits = []
            for name in workload.spares:
                waits.append(observer.seconds_until_installed([name], observer.plug(name, ids[name])) * 1000)
                time.sleep(1)
        yield Figure(f"{label}: one more port, until installed", waits, "ms", 150)
