"""The measurements of an agent that follows a model file."""

import time
from collections.abc import Callable, Iterator
from statistics import median

from benchmarks.figure import Figure
from benchmarks.rig import rig
from benchmarks.workload import OTHER_HOST, Workload
from dpagent.lab.waiting import wait_for

_STARTS = 5
_LARGE_GROUP = 2000


def changes() -> Iterator[Figure]:
    with rig(Workload()) as bench:
        bench.start()
        bench.workload.add_tcp_rule("g0")
        yield Figure("W500: one more rule, flows written", [bench.apply()], "", 10)
        bench.workload.add_port("remote", "n0", "198.18.0.200", "g0", OTHER_HOST)
        yield Figure("W500: one more remote member, flows written", [bench.apply()], "", 4)


def extensions() -> Iterator[Figure]:
    """The two set-ups take turns, so that the machine's moods fall on both alike."""
    starts: dict[str, list[float]] = {"": [], "qos,mirror": []}
    plugs: dict[str, list[float]] = {names: [] for names in starts}
    for names in list(starts) * _STARTS * 2:
        with rig(Workload()) as bench:
            bench.agent.options["agent"]["extensions"] = names
            starts[names].append(bench.start())
            plugs[names] += [bench.plug(name) * 1000 for name in bench.workload.spares]
    for what, unit, samples in (("start to all ports wired", "s", starts), ("one more port", "ms", plugs)):
        bare, loaded = samples.values()
        yield Figure(f"W500 with no extension: {what}", bare, unit)
        yield Figure(f"W500 with qos and mirror unused: {what}", loaded, unit, round(median(bare) * 1.1, 2))


def large_group() -> Iterator[Figure]:
    """Plug a port at several moments of the removal of a large remote group, and keep the worst."""
    with rig(Workload(spares=20)) as bench:
        bench.start()
        workload, spares = bench.workload, iter(bench.workload.spares)
        usual = median(bench.plug(next(spares)) for _ in range(5))
        small = workload.text()
        workload.model["security_groups"]["large"] = {"rules": []}
        workload.add_rule("g1", ethertype="IPv4", remote_group="large")
        # They share the host's networks, so each also has its location and ARP flows to remove.
        for number in range(_LARGE_GROUP):
            network, place = divmod(number, _LARGE_GROUP // 20)
            address = f"198.18.{network}.{110 + place}"
            workload.add_port(f"member{number}", f"n{network}", address, "large", OTHER_HOST)
        delays = []
        for head_start in range(0, 300, 20):
            assert bench.apply() >= _LARGE_GROUP
            bench.lab.write_model(small)
            time.sleep(head_start / 1000)
            delays.append((bench.plug(next(spares)) - usual) * 1000)
        yield Figure("W500: a plug's worst delay while a 2,000-member group goes", [max(delays)], "ms", 100)


def recovery() -> Iterator[Figure]:
    with rig(Workload()) as bench:
        bench.start()
        switch = bench.host.switch

        def fingerprint() -> tuple[str, str]:
            table = switch.ofctl("--no-stats", "--no-names", "dump-flows", "br-int", "table=0,in_port=1")
            return table, switch.ofctl("dump-aggregate", "br-int").rpartition("flow_count")[2]

        faults: dict[str, Callable[[], object]] = {
            "del-flows": lambda: switch.ofctl("del-flows", "br-int"),
            "mod-flows": lambda: switch.ofctl("mod-flows", "br-int", "table=0,actions=drop"),
            "an ovs-vswitchd restart": lambda: switch.restart("ovs-vswitchd"),
            "an ovsdb-server restart": lambda: switch.restart("ovsdb-server"),
        }
        sound = fingerprint()
        for name, fault in faults.items():
            seconds = []
            for _ in range(3):
                fault()
                started = time.monotonic()
                wait_for("the repair", lambda: fingerprint() == sound and bench.agent.status()["converged"])
                seconds.append(time.monotonic() - started)
            yield Figure(f"W500: all as before after {name}", seconds, "s", 2)


def commands() -> Iterator[Figure]:
    """Each from the start of its process."""
    with rig(Workload()) as bench:
        bench.start()
        for arguments, bar in (
            (["status"], 0.3),
            (["trace", "--from", "p0", "--to", "p1", "--tcp", "22"], 1),
        ):
            seconds = []
            for _ in range(9):
                started = time.monotonic()
                assert bench.agent.command(*arguments).returncode == 0
                seconds.append(time.monotonic() - started)
            yield Figure(f"W500: dpagent {arguments[0]}", seconds, "s", bar)
