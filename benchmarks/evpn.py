"""Importing routes from an EVPN fabric, while ports are being plugged."""

import time
from collections.abc import Iterator
from ipaddress import IPv4Address
from statistics import median

from benchmarks.figure import Figure
from benchmarks.rig import Rig, flow_count, rig
from benchmarks.workload import LOCAL_IP, Workload
from dpagent.common.errors import Failure
from dpagent.lab.waiting import wait_for
from tests.lab.fabric import Leaf

_RUNS = 3
# Each has a route for its MAC and one for its address, and each route is one flow.
_MACHINES = 5000
_ROUTES = 2 * _MACHINES
_VNI, _TARGET = 5000, "64496:5000"
_SITE_AS, _FABRIC_AS = 64497, 64496
_USUAL_PLUGS, _SPARES = 10, 100
_SECONDS_BETWEEN_PLUGS = 0.3


def _fill_leaf(bench: Rig) -> Leaf:
    leaf = Leaf(bench.lab, "leaf", "192.0.2.254", _FABRIC_AS, host=bench.host)
    bench.host.ip(f"address add {LOCAL_IP}/24 dev fabric", "link set fabric up")
    leaf.add_vni(_VNI)
    leaf.add_machine("rack", _VNI, "02:00:00:ff:ff:ff", "198.19.255.254/16")
    macs = ["02:00:00:" + number.to_bytes(3).hex(":") for number in range(_MACHINES)]
    leaf.add_macs("rack", macs)
    first = IPv4Address("198.19.0.1")
    leaf.ip(*(f"neighbour add {first + at} lladdr {mac} dev br{_VNI}" for at, mac in enumerate(macs)))
    leaf.start({LOCAL_IP: _SITE_AS}, {_VNI: _TARGET})
    return leaf


def _run(bench: Rig) -> tuple[float, list[float], list[float]]:
    """The import's seconds, and the plugs' milliseconds before it and during it."""
    leaf, workload = _fill_leaf(bench), bench.workload
    names = [f"late{number}" for number in range(_SPARES)]
    for number, name in enumerate(names):
        workload.add_port(name, "n0", f"198.18.0.{100 + number}", "g0")
    vpn = {"network": "n0", "vni": _VNI, "export_targets": _TARGET, "import_targets": "64496:1"}
    peer = {"address": leaf.address, "remote_as": _FABRIC_AS}
    workload.model["extensions"] = {
        "bgpvpn": {"local_as": _SITE_AS, "peers": {"leaf": peer}, "vpns": {"v": vpn}}
    }
    bench.lab.write_model(workload.text())
    bench.agent.options["agent"]["extensions"] = "bgpvpn"
    bench.start()

    def has_offered_all() -> bool:
        return bool(leaf.show("bgp l2vpn evpn summary")["peers"][LOCAL_IP].get("pfxSnt", 0) > _ROUTES)

    wait_for("the leaf to have all routes", has_offered_all, 60, pause=0.5)
    # The speaker has yet to read them, and to find that it wants none.
    time.sleep(2)

    def plug() -> float:
        time.sleep(_SECONDS_BETWEEN_PLUGS)
        return bench.plug(names.pop()) * 1000

    before = flow_count(bench.host)
    usual = [plug() for _ in range(_USUAL_PLUGS)]
    flows_per_plug = (flow_count(bench.host) - before) // _USUAL_PLUGS
    vpn["import_targets"] = _TARGET
    text, before = workload.text(), flow_count(bench.host)
    meanwhile: list[float] = []
    started = time.monotonic()
    bench.lab.write_model(text)
    while flow_count(bench.host) - before - flows_per_plug * len(meanwhile) < _ROUTES:
        if not names:
            raise Failure(f"the routes were not installed: {bench.agent.status()['extensions']}")
        meanwhile.append(plug())
    return time.monotonic() - started, usual, meanwhile


def evpn() -> Iterator[Figure]:
    imports, usual, meanwhile = [], [], []
    for _ in range(_RUNS):
        with rig(Workload(spares=0)) as bench:
            seconds, before, during = _run(bench)
        imports.append(seconds)
        usual += before
        meanwhile += during
    yield Figure(f"W500: {_ROUTES:,} EVPN routes, until all are installed", imports, "s", 10)
    yield Figure("W500: one more port, before that import", usual, "ms")
    yield Figure("W500: one more port, during that import", meanwhile, "ms", round(2 * median(usual)))
