"""W500 on ovn-controller and on dpagent, in turns. OVN's figures are the bars."""

import contextlib
import functools
import subprocess
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from statistics import median

from benchmarks.figure import Figure, Peer
from benchmarks.loading import allowing, northbound
from benchmarks.observer import Database, Observer
from benchmarks.rig import Rig, flow_count, idle_percent, megabytes, rig
from benchmarks.workload import LOCAL_IP, Workload
from dpagent.lab.sandbox import family
from tests.lab.ovn import Ovn

_ROUNDS = 5
_IDLE_SECONDS = 5
_NEW_PORTS = range(7001, 7004)
# Each measurement's unit, and dpagent's bar as a multiple of OVN's figure.
_MEASURES = {
    "start to all ports wired": ("s", 0.75),
    "one more port": ("ms", 0.5),
    "one more rule": ("ms", 0.25),
    "flows": ("", 0.15),
    "memory": ("MB", 1.1),
    "idle CPU": ("%", 1),
}

_Samples = defaultdict[str, list[float]]


def _seconds_until_flow(bench: Rig, text: str, change: Callable[[], object]) -> float:
    monitor = bench.host.spawn("ovs-ofctl", "monitor", "br-int", "watch:!initial")
    assert monitor.stdout
    # It says nothing when it has begun to watch.
    time.sleep(0.5)
    started = time.monotonic()
    change()
    next(line for line in monitor.stdout if text in line)
    seconds = time.monotonic() - started
    monitor.kill()
    return seconds


def _measure(
    bench: Rig,
    observer: Observer,
    start: Callable[[], subprocess.Popen[str]],
    add_rule: Callable[[], Callable[[], object]],
    samples: _Samples,
) -> None:
    started = time.monotonic()
    process = start()
    samples["start to all ports wired"].append(
        observer.seconds_until_installed(bench.workload.plugged, started)
    )
    time.sleep(2)
    samples["flows"].append(flow_count(bench.host))
    samples["memory"].append(megabytes(family(process)))
    samples["idle CPU"].append(idle_percent(family(process), _IDLE_SECONDS))
    for name in bench.workload.spares[:5]:
        samples["one more port"].append(
            observer.seconds_until_installed([name], observer.plug(name, name)) * 1000
        )
        time.sleep(0.3)
    for number in _NEW_PORTS:
        bench.workload.add_rule(
            "g0", protocol="tcp", port_range_min=number, remote_ip_prefix=f"198.19.200.{number % 100}/32"
        )
        samples["one more rule"].append(_seconds_until_flow(bench, f"tp_dst={number}", add_rule()) * 1000)


def _new_acl(group: str, rule: dict[str, object]) -> list[object]:
    """Straight into the database, so that no client's start counts against OVN."""
    *_, direction, priority, match, action = allowing(group, rule)[0]
    row = {"direction": direction, "priority": int(priority), "match": match, "action": action}
    joining = {"where": [["name", "==", group]], "mutations": [["acls", "insert", ["named-uuid", "a"]]]}
    return [
        "OVN_Northbound",
        {"op": "insert", "table": "ACL", "uuid-name": "a", "row": row},
        {"op": "mutate", "table": "Port_Group", **joining},
    ]


def _ours(samples: _Samples) -> None:
    with rig(Workload()) as bench:
        _measure(
            bench,
            bench.observer,
            bench.agent.start,
            lambda: functools.partial(bench.lab.write_model, bench.workload.text()),
            samples,
        )


def _theirs(samples: _Samples) -> None:
    with rig(Workload()) as bench:
        ovn = Ovn(bench.host, LOCAL_IP)
        ovn.configure(list(northbound(bench.workload)))
        rules = bench.workload.model["security_groups"]["g0"]["rules"]
        with (
            contextlib.closing(Observer(bench.host.switch.folder / "db.sock", "ovn-installed")) as observer,
            contextlib.closing(Database(ovn.folder / "ovnnb_db.sock")) as database,
        ):
            _measure(
                bench,
                observer,
                ovn.start_controller,
                lambda: functools.partial(database.call, "transact", *_new_acl("g0", rules[-1])),
                samples,
            )


def ovn() -> Iterator[Figure]:
    ours, theirs = _Samples(list), _Samples(list)
    for _ in range(_ROUNDS):
        _theirs(theirs)
        _ours(ours)
    for name, (unit, factor) in _MEASURES.items():
        bar = median(theirs[name]) * factor
        yield Figure(f"W500: {name}", ours[name], unit, bar, (Peer("ovn-controller", theirs[name]),))
