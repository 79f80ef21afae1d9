"""Fifty routers: from a model file, and under a real Neutron beside its own L3 agent."""

import functools
import time
from collections.abc import Callable, Iterator
from ipaddress import ip_address
from pathlib import Path
from statistics import median
from typing import Any

import yaml

from benchmarks.figure import Figure, Peer
from benchmarks.observer import Observer
from dpagent.common import linux
from dpagent.lab.cloud import PROJECT, Cloud
from dpagent.lab.host import Host
from dpagent.lab.lab import Lab
from dpagent.lab.waiting import wait_for
from tests.lab.stock import StockAgents

_ROUTERS, _INTERFACES, _FLOATING_IPS = 50, 2, 5
_EXTRAS = 7
_EXTERNAL = "198.19.0.0/20"
_SECONDS = 1200


def has_address(host: Host, router_id: str, address: str) -> bool:
    """Either agent adds a floating IP's address last, or within the same pass."""
    try:
        with linux.entered("net", host.path(f"/run/netns/qrouter-{router_id}")):
            return f" {address}\n" in Path("/proc/thread-self/net/fib_trie").read_text()
    except OSError:
        return False


def _seconds(
    action: Callable[[], object], host: Host, wanted: Callable[[], dict[str, str]], pause: float
) -> float:
    """From the action until each address, which names its router, is there."""
    started = time.monotonic()
    action()
    for address, router_id in wanted().items():
        wait_for(address, lambda: has_address(host, router_id, address), _SECONDS, pause)  # noqa: B023
    return time.monotonic() - started


def _create(cloud: Cloud) -> tuple[dict[str, str], list[dict[str, str]]]:
    """Returns each floating IP's router, and the fields for more floating IPs."""
    provider = {"provider:network_type": "flat", "provider:physical_network": "p1", "router:external": True}
    external = cloud.create("network", **provider)["id"]
    cloud.create("subnet", network_id=external, cidr=_EXTERNAL, ip_version=4, enable_dhcp=False)
    floating, spare = {}, []
    for number in range(_ROUTERS):
        router = cloud.create("router", external_gateway_info={"network_id": external})["id"]
        for side in range(_INTERFACES):
            network = cloud.create("network")["id"]
            cidr = f"198.18.{number * _INTERFACES + side}.0/24"
            subnet = cloud.create("subnet", network_id=network, cidr=cidr, ip_version=4, enable_dhcp=False)
            cloud.api("PUT", f"/routers/{router}/add_router_interface", {"subnet_id": subnet["id"]})
        ports = [{"network_id": network, "project_id": PROJECT}] * (_FLOATING_IPS + (number < 2 * _EXTRAS))
        for place, port in enumerate(cloud.api("POST", "/ports", {"ports": ports})["ports"]):
            fields = {"floating_network_id": external, "port_id": port["id"]}
            if place < _FLOATING_IPS:
                floating[cloud.create("floatingip", **fields)["floating_ip_address"]] = router
            else:
                spare.append(fields)
    return floating, spare


def _one_more(cloud: Cloud, host: Host, spare: list[dict[str, str]]) -> list[float]:
    """From the API's answer."""
    waits = []
    for _ in range(_EXTRAS):
        made = cloud.create("floatingip", **spare.pop())
        waits.append(
            _seconds(lambda: None, host, {made["floating_ip_address"]: made["router_id"]}.copy, 0.002) * 1000
        )
        time.sleep(2)
    return waits


def _await_quiet(cloud: Cloud) -> None:
    def is_quiet() -> bool:
        down = cloud.api("GET", "/floatingips?status=DOWN&fields=id")["floatingips"]
        return (
            not down
            and not cloud.api("GET", "/ports?status=DOWN&device_owner=network:router_interface&fields=id")[
                "ports"
            ]
        )

    wait_for("the statuses", is_quiet, _SECONDS, 2)


def routers_under_neutron() -> Iterator[Figure]:
    with Lab() as lab:
        cloud = lab.add_cloud()
        host = lab.add_host("network-1", tunnel_address="192.0.2.1/24", physnets=["p1"])
        host.agent.options["agent"]["tunnel_types"] = "vxlan"
        floating, spare = _create(cloud)
        # dpagent wires the ports for both. An untimed start has the server schedule and bind them.
        stock = StockAgents(host, cloud.venv)
        host.agent.options["DEFAULT"]["services"] = "l2,l3"
        _seconds(host.agent.start, host, floating.copy, 0.5)
        _await_quiet(cloud)

        def from_cold(services: str) -> None:
            host.agent.stop()
            host.agent.command("cleanup")
            host.agent.options["DEFAULT"]["services"] = services

        from_cold("l2,l3")
        ours = _seconds(host.agent.start, host, floating.copy, 0.05)
        _await_quiet(cloud)
        host.agent.converge(_SECONDS)
        our_waits = _one_more(cloud, host, spare)

        from_cold("l2")
        host.agent.start()
        host.agent.converge(_SECONDS)
        theirs = _seconds(lambda: stock.start("l3"), host, floating.copy, 0.05)
        _await_quiet(cloud)
        peer = Peer("Neutron's L3 agent", [theirs])
        yield Figure("Under Neutron: 50 routers from cold", [ours], "s", theirs / 5, (peer,))
        peer = peer._replace(samples=_one_more(cloud, host, spare))
        yield Figure("Under Neutron: one more floating IP", our_waits, "ms", 100, (peer,))


def _model() -> dict[str, Any]:
    wan = {
        "segments": {"wan": {"network_type": "flat", "physical_network": "p1"}},
        "subnets": {"wan": {"cidr": _EXTERNAL}},
    }
    model: dict[str, Any] = {"version": 1, "networks": {"wan": wan}, "ports": {}, "routers": {}}
    outside = (str(ip_address(_EXTERNAL.partition("/")[0]) + number) for number in range(10, 4000))
    for number in range(_ROUTERS):
        names = {f"n{index}": index for index in range(number * _INTERFACES, (number + 1) * _INTERFACES)}
        for name, index in names.items():
            subnet = {"cidr": f"198.18.{index}.0/24", "gateway_ip": f"198.18.{index}.1"}
            model["networks"][name] = {
                "segments": {name: {"network_type": "local"}},
                "subnets": {name: subnet},
            }
        ports = [f"p{number}-{place}" for place in range(_FLOATING_IPS + 1)]
        for place, port in enumerate(ports):
            address, mac = f"198.18.{index}.{10 + place}", f"fa:16:3e:00:{number:02x}:{place:02x}"
            model["ports"][port] = {
                "network": name,
                "host": "network-1",
                "mac_address": mac,
                "fixed_ips": [address],
            }
        model["routers"][f"r{number}"] = {
            "host": "network-1",
            "interfaces": list(names),
            "external_gateway": {"network": "wan", "fixed_ips": [next(outside)]},
            "floating_ips": {next(outside): port for port in ports[:_FLOATING_IPS]},
        }
    return model


def routers() -> Iterator[Figure]:
    model = _model()
    floating = {
        address: name for name, router in model["routers"].items() for address in router["floating_ips"]
    }
    with Lab() as lab:
        host = lab.add_host("network-1", physnets=["p1"])
        taps = [host.add_guest(f"guest{number}", "02:00:00:00:00:01").tap for number in range(2 * _EXTRAS)]
        observer = Observer(host.switch.folder / "db.sock")
        ports = (f"p{number}-0" for number in range(_ROUTERS))

        def plugs() -> list[float]:
            names = [taps.pop() for _ in range(_EXTRAS)]
            return [
                observer.seconds_until_installed([name], observer.plug(name, next(ports))) * 1000
                for name in names
            ]

        def start() -> None:
            host.agent.start()
            wait_for("the first router", host.namespaces)
            busy.extend(plugs())

        busy: list[float] = []
        lab.write_model(yaml.safe_dump(model))
        yield Figure("Standalone: 50 routers from cold", [_seconds(start, host, floating.copy, 0.05)], "s")
        host.agent.converge(_SECONDS)
        # The announcements go on for a few seconds.
        time.sleep(10)
        calm = plugs()
        yield Figure("Standalone: one more port beside 50 routers", calm, "ms")
        yield Figure("Standalone: one more port while they are built", busy, "ms", round(2 * median(calm)))
        waits = []
        for number in range(_EXTRAS):
            address = f"198.19.15.{number + 1}"
            model["routers"][f"r{number}"]["floating_ips"][address] = f"p{number}-{_FLOATING_IPS}"
            text = yaml.dump(model, Dumper=yaml.CSafeDumper)
            waits.append(
                _seconds(functools.partial(lab.write_model, text), host, {address: f"r{number}"}.copy, 0.002)
                * 1000
            )
            time.sleep(1)
        observer.close()
        yield Figure("Standalone: one more floating IP, from the file's change", waits, "ms", 100)
