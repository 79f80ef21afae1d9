"""A hundred HA routers: from a model file, and under a real Neutron beside its own L3 agent."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator, Sequence

import yaml

from benchmarks.cold_start import Costs, cold_start, count_running
from benchmarks.figure import Figure, Peer
from benchmarks.routers import has_address
from dpagent.lab.cloud import Cloud
from dpagent.lab.guest import Guest
from dpagent.lab.host import Host
from dpagent.lab.lab import Lab
from dpagent.lab.waiting import wait_for
from tests.lab.stock import StockAgents

_ROUTERS = 100
# Each has an HA network, on which every router hears every other's advertisements.
_PROJECTS = 20
# The routers that have a guest behind them.
_WATCHED = 0, _ROUTERS // 2, _ROUTERS - 1
_SECONDS = 1800
_NICS = "nic1", "nic2"


def _gateway(number: int) -> str:
    return f"198.18.{number}.1"


def _cold_start(start: Callable[[], object], host: Host) -> Costs:
    """Until every router's keepalived runs."""
    return cold_start(start, host, lambda: count_running(host, "keepalived") >= 2 * _ROUTERS)


def _masters(host: Host, routers: Sequence[str]) -> int:
    return sum(has_address(host, name, _gateway(number)) for number, name in enumerate(routers))


def _settle(master: Host, standby: Host, routers: Sequence[str]) -> None:
    def is_settled() -> bool:
        if (strays := _masters(standby, routers)) and standby.agent.is_running:
            print(f"{strays} routers are handed back from {standby.name}", file=sys.stderr)
            standby.agent.command("failover", "--all")
            time.sleep(15)
        return (_masters(master, routers), strays) == (_ROUTERS, 0)

    wait_for("one master for all", is_settled, _SECONDS, 2)
    # Announcements and reports go on for a few seconds.
    time.sleep(15)


def _lost(guests: dict[int, Guest], cut: Callable[[], object], is_over: Callable[[], bool]) -> list[float]:
    with contextlib.ExitStack() as stack:
        streams = [stack.enter_context(guest.pinging(_gateway(number))) for number, guest in guests.items()]
        cut()
        wait_for("the failover", is_over, _SECONDS, 0.5)
    return [stream.lost for stream in streams]


def _failovers(
    master: Host, standby: Host, routers: Sequence[str], guests: dict[int, Guest]
) -> Iterator[list[float]]:
    """The pings lost when one router is cut off, and then when its whole host is."""
    namespace = f"qrouter-{routers[0]}"
    # Its processes stay, and hear nothing.
    deafness = "table netdev cut { chain %s { type filter hook %s device %s priority 0; policy drop; }; }"
    devices = [
        line.split("@")[0]
        for line in master.run("ip", "-netns", namespace, "-brief", "link").splitlines()[1:]
    ]
    rules = "\n".join(
        deafness % (f"{way}{number}", way, name)
        for number, name in enumerate(devices)
        for way in ("ingress", "egress")
    )
    yield _lost(
        {0: guests[0]},
        lambda: master.run("ip", "netns", "exec", namespace, "nft", "-f", "-", feed=rules),
        lambda: has_address(standby, routers[0], _gateway(0)),
    )
    yield _lost(
        {number: guest for number, guest in guests.items() if number},
        lambda: master.ip(*(f"link set {nic} down" for nic in _NICS)),
        lambda: _masters(standby, routers) == _ROUTERS,
    )
    master.run("ip", "netns", "exec", namespace, "nft", "delete", "table", "netdev", "cut")


def _add_hosts(lab: Lab) -> list[Host]:
    hosts = [lab.add_host(f"network-{n}", tunnel_address=f"192.0.2.{n}/24", physnets=["p1"]) for n in (1, 2)]
    for host in hosts:
        host.agent.options["agent"]["tunnel_types"] = "vxlan"
        host.agent.options["DEFAULT"]["services"] = "l2,l3"
    return hosts


def _add_guest(host: Host, number: int, port_id: str, mac: str) -> Guest:
    guest = host.add_guest(f"guest{number}", mac)
    guest.configure(f"198.18.{number}.10/24")
    host.plug(guest.tap, port_id, mac)
    return guest


def _model(hosts: Sequence[Host]) -> str:
    def overlay(number: int) -> dict[str, object]:
        return {"segments": {f"s{number}": {"network_type": "vxlan", "segmentation_id": 1 + number}}}

    wan = {
        "segments": {"wan": {"network_type": "flat", "physical_network": "p1"}},
        "subnets": {"wan": {"cidr": "198.19.0.0/20"}},
    }
    networks, routers = {"wan": wan, "sync": overlay(_ROUTERS)}, {}
    for number in range(_ROUTERS):
        subnet = {"cidr": f"198.18.{number}.0/24", "gateway_ip": _gateway(number)}
        networks[f"n{number}"] = overlay(number) | {"subnets": {f"n{number}": subnet}}
        routers[f"r{number}"] = {
            "hosts": [host.name for host in hosts],
            "ha_network": "sync",
            "interfaces": [f"n{number}"],
            "external_gateway": {"network": "wan", "fixed_ips": [f"198.19.1.{1 + number}"]},
        }
    ports = {
        f"p{number}": {
            "network": f"n{number}",
            "host": hosts[1].name,
            "mac_address": "fa:16:3e:00:00:01",
            "fixed_ips": [f"198.18.{number}.10"],
        }
        for number in _WATCHED
    }
    ends = {host.name: {"tunnel_ip": str(host.agent.options["ovs"]["local_ip"])} for host in hosts}
    return yaml.safe_dump(
        {"version": 1, "hosts": ends, "networks": networks, "ports": ports, "routers": routers}
    )


def failover() -> Iterator[Figure]:
    with Lab() as lab:
        master, standby = hosts = _add_hosts(lab)
        routers = [f"r{number}" for number in range(_ROUTERS)]
        lab.write_model(_model(hosts))
        master.agent.start()
        _settle(master, standby, routers)
        costs = _cold_start(standby.agent.start, standby)
        yield Figure("Standalone: 100 HA routers from cold", [costs.seconds], "s")
        guests = {
            number: _add_guest(standby, number, f"p{number}", "fa:16:3e:00:00:01") for number in _WATCHED
        }
        standby.agent.converge(_SECONDS)
        _settle(master, standby, routers)
        one, every = _failovers(master, standby, routers, guests)
        yield Figure("Standalone: pings lost, 10 ms apart, when one router fails over", one, "", 100)
        yield Figure("Standalone: pings lost when 100 fail over at once", every, "")


def _create(cloud: Cloud, host: Host) -> tuple[list[str], dict[int, dict[str, str]]]:
    provider = {"provider:network_type": "flat", "provider:physical_network": "p1", "router:external": True}
    external = cloud.create("network", **provider)["id"]
    cloud.create("subnet", network_id=external, cidr="198.19.0.0/20", ip_version=4, enable_dhcp=False)
    routers, ports = [], {}
    for number in range(_ROUTERS):
        project = f"{number % _PROJECTS:032x}"
        routers.append(
            cloud.create(
                "router", ha=True, external_gateway_info={"network_id": external}, project_id=project
            )["id"]
        )
        network = cloud.create("network", port_security_enabled=False)["id"]
        subnet = cloud.create(
            "subnet", network_id=network, cidr=f"198.18.{number}.0/24", ip_version=4, enable_dhcp=False
        )
        cloud.api("PUT", f"/routers/{routers[-1]}/add_router_interface", {"subnet_id": subnet["id"]})
        if number in _WATCHED:
            fields = {"binding:host_id": host.name, "fixed_ips": [{"ip_address": f"198.18.{number}.10"}]}
            ports[number] = {"network_id": network, "device_owner": "compute:nova", **fields}
    return routers, ports


def failover_under_neutron() -> Iterator[Figure]:
    """The master's host is always dpagent. The standby's, which decides how a failover goes, is measured."""
    with Lab() as lab:
        cloud = lab.add_cloud()
        master, standby = _add_hosts(lab)
        world = standby.add_guest("world", "02:00:00:00:00:01")
        world.configure("198.19.0.1/20")
        standby.switch.vsctl("add-port", "br-p1", world.tap)
        routers, wanted = _create(cloud, standby)
        stock = StockAgents(standby, cloud.venv)

        def await_quiet() -> None:
            path = "/ports?status=DOWN&fields=device_owner"
            wait_for(
                "the statuses",
                lambda: not any("router" in each["device_owner"] for each in cloud.api("GET", path)["ports"]),
                _SECONDS,
                3,
            )
            _settle(master, standby, routers)

        # Untimed starts have the server schedule the routers and bind their ports.
        master.agent.start()
        _settle(master, standby, routers)
        _cold_start(standby.agent.start, standby)
        await_quiet()
        ports = {number: cloud.create("port", **fields) for number, fields in wanted.items()}
        guests: dict[int, Guest] = {}
        results = []
        for services, start in (("l2,l3", standby.agent.start), ("l2", lambda: stock.start("l3"))):
            standby.agent.stop()
            for guest in guests.values():
                standby.unplug(guest.tap)
            standby.agent.command("cleanup")
            master.ip(*(f"link set {nic} up" for nic in _NICS))
            standby.agent.options["DEFAULT"]["services"] = services
            if guests:
                # So that it tells Neutron again that it is the master.
                master.agent.stop()
                master.agent.start()
            await_quiet()
            if services == "l2":
                standby.agent.start()
                standby.agent.converge(_SECONDS)
            costs = _cold_start(start, standby)
            print(costs, file=sys.stderr)
            guests = {
                number: _add_guest(standby, number, port["id"], port["mac_address"])
                for number, port in ports.items()
            }
            await_quiet()
            results.append((*([each] for each in costs), *_failovers(master, standby, routers, guests)))
        rows = (
            ("100 HA routers from cold", "s", 5),
            ("their CPU", "s", None),
            ("their memory", "MB", 5),
            ("pings lost, 10 ms apart, when one router fails over", "", None),
            ("pings lost when 100 fail over at once", "", None),
        )
        for (name, unit, factor), ours, theirs in zip(rows, *results, strict=True):
            bar = factor and round(theirs[0] / factor)
            yield Figure(f"Under Neutron: {name}", ours, unit, bar, (Peer("Neutron's L3 agent", theirs),))
