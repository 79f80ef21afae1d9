"""DHCP servers from cold: many from a model file, and twenty under Neutron beside its own DHCP agent."""

import contextlib
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median

import yaml

from benchmarks.figure import Figure, Peer
from benchmarks.loading import active_ports
from benchmarks.rig import idle_percent, megabytes
from benchmarks.workload import HOST, LOCAL_IP
from dpagent.host.reconciler import SECONDS_BETWEEN_CHECKS
from dpagent.lab.host import Host
from dpagent.lab.lab import Lab
from dpagent.lab.waiting import wait_for
from tests.lab.stock import StockAgents

_MANY, _FEW = 200, 20
_SECONDS = 600


def _servers(host: Host) -> list[Path]:
    """Either agent's dnsmasq processes."""
    found = []
    for process in host.path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if (process / "comm").read_text() == "dnsmasq\n":
                found.append(process)
    return found


def _seconds_until_served(host: Host, start: Callable[[], object], count: int) -> float:
    """Until that many servers run, each with its port's flows in."""

    def are_wired() -> bool:
        return (
            len(host.switch.vsctl("find", "Interface", "external_ids:dpagent-installed=true").split("\n\n"))
            >= count
        )

    started = time.monotonic()
    start()
    wait_for("the servers", lambda: len(_servers(host)) >= count and are_wired(), _SECONDS, 0.1)
    return time.monotonic() - started


def dhcp() -> Iterator[Figure]:
    networks = {
        f"n{number}": {
            "segments": {f"n{number}": {"network_type": "local"}},
            "subnets": {
                f"n{number}": {"cidr": f"198.18.{number}.0/24", "dhcp_servers": {HOST: f"198.18.{number}.2"}}
            },
        }
        for number in range(_MANY)
    }
    label = f"{_MANY} DHCP segments"
    with Lab() as lab:
        host = lab.add_host(HOST)
        lab.write_model(yaml.safe_dump({"version": 1, "networks": networks}))
        yield Figure(f"{label}: from cold", [_seconds_until_served(host, host.agent.start, _MANY)], "s")
        host.agent.converge(_SECONDS)
        yield Figure(f"{label}: memory", [megabytes(host.agent.processes())], "MB")
        yield Figure(f"{label}: memory of their dnsmasq", [megabytes(_servers(host))], "MB")
        # The first check reads each namespace whole. Later ones only look for a change.
        time.sleep(2 * SECONDS_BETWEEN_CHECKS)
        idle = idle_percent(host.agent.processes(), 3 * SECONDS_BETWEEN_CHECKS)
        yield Figure(f"{label}: idle CPU", [idle], "%")
        started = time.monotonic()
        status = host.agent.kill_and_restart()
        yield Figure(f"{label}: a restart, until all is checked", [time.monotonic() - started], "s")
        yield Figure(f"{label}: a restart, flows written", [status["flow_mods_sent"]], "", 0)


def dhcp_under_neutron() -> Iterator[Figure]:
    """As after a reboot with no saved state. dpagent wires the ports for both."""
    with Lab() as lab:
        cloud = lab.add_cloud()
        host = lab.add_host(HOST, tunnel_address=f"{LOCAL_IP}/24")
        host.agent.options["agent"]["tunnel_types"] = "vxlan"
        stock = StockAgents(host, cloud.venv)
        host.agent.start()
        cloud.await_agents(HOST, 2)
        for number in range(_FEW):
            cloud.create(
                "subnet", network_id=cloud.create("network")["id"], cidr=f"198.18.{number}.0/24", ip_version=4
            )

        def from_cold(services: str) -> None:
            wait_for("the ports", lambda: active_ports(cloud) == _FEW, _SECONDS, 1)
            host.agent.stop()
            host.agent.command("cleanup")
            host.agent.options["DEFAULT"]["services"] = services

        ours = []
        for _ in range(3):
            from_cold("l2,dhcp")
            ours.append(_seconds_until_served(host, host.agent.start, _FEW))
        from_cold("l2")
        host.agent.start()
        host.agent.converge(_SECONDS)
        theirs = Peer(
            "Neutron's DHCP agent", [_seconds_until_served(host, lambda: stock.start("dhcp"), _FEW)]
        )
        name = f"Under Neutron: DHCP for {_FEW} networks from cold"
        yield Figure(name, ours, "s", median(theirs.samples) / 10, (theirs,))
