"""One host with a workload on dummy ports, and the agent's use of CPU and memory there."""

import contextlib
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from benchmarks.observer import Observer
from benchmarks.workload import HOST, LOCAL_IP, Workload
from dpagent.lab.host import Host
from dpagent.lab.lab import Lab
from dpagent.lab.waiting import wait_for

_SECONDS_AT_REST, _CPU_SECONDS_AT_REST = 0.3, 0.002


def megabytes(processes: Iterable[Path]) -> float:
    """The proportional set size of these /proc entries."""
    lines = (line for process in processes for line in (process / "smaps_rollup").read_text().splitlines())
    return sum(int(line.split()[1]) for line in lines if line.startswith("Pss:")) * 1024 / 1e6


def cpu_seconds(processes: Iterable[Path]) -> float:
    threads = (thread for process in processes for thread in process.glob("task/*/schedstat"))
    return sum(int(thread.read_text().split()[0]) for thread in threads) / 1e9


def idle_percent(processes: list[Path], seconds: float) -> float:
    before = cpu_seconds(processes)
    time.sleep(seconds)
    return (cpu_seconds(processes) - before) / seconds * 100


def cpu_milliseconds(processes: list[Path], action: Callable[[], object]) -> float:
    """What the action costs these processes, until they rest again."""
    before = last = cpu_seconds(processes)
    action()
    while True:
        time.sleep(_SECONDS_AT_REST)
        if (now := cpu_seconds(processes)) - last < _CPU_SECONDS_AT_REST:
            return (now - before) * 1000
        last = now


def pythons_on(host: Host) -> list[Path]:
    """Any agents and their helpers: the only Python that runs in a host's namespace."""
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if (process / "ns/net").samefile(host.netns) and "python" in (process / "exe").readlink().name:
                found.append(process)
    return found


def flow_count(host: Host) -> int:
    counts = (host.switch.ofctl("dump-aggregate", bridge) for bridge in host.switch.bridges())
    return sum(int(text.rpartition("flow_count=")[2]) for text in counts)


class Rig:
    def __init__(self, lab: Lab, workload: Workload) -> None:
        self.lab = lab
        self.workload = workload
        self.host = lab.add_host(HOST, datapath_type="dummy")
        self.agent = self.host.agent
        self.agent.options["ovs"]["local_ip"] = LOCAL_IP
        self.agent.options["agent"]["tunnel_types"] = "vxlan"
        self.host.switch.add_bridge("br-int", "fail_mode=secure")
        self.host.plug_many(workload.plugged)
        lab.write_model(workload.text())
        self.observer = Observer(self.host.switch.folder / "db.sock")

    def start(self) -> float:
        """Seconds from the process's start until every port is marked as installed."""
        started = time.monotonic()
        self.agent.start()
        seconds = self.observer.seconds_until_installed(self.workload.plugged, started)
        self.agent.converge(600)
        return seconds

    def plug(self, name: str) -> float:
        return self.observer.seconds_until_installed([name], self.observer.plug(name, name))

    def apply(self) -> int:
        """Write the workload's model again. Returns how many flows that wrote."""
        before = self.agent.converge(600)["flow_mods_sent"]
        self.lab.write_model(self.workload.text())
        return int(self.agent.converge(600)["flow_mods_sent"] - before)

    def cpu_seconds(self) -> float:
        return cpu_seconds(self.agent.processes())

    def megabytes(self) -> float:
        """Of the agent and its helper."""
        return megabytes(self.agent.processes())

    def cpu_of_plug(self, name: str) -> float:
        return cpu_milliseconds(self.agent.processes(), lambda: self.plug(name))

    def cpu_of_new_flows(self) -> float:
        """For the model as it is now. Asking the agent whether it is done would cost it CPU too."""
        before = flow_count(self.host)

        def write() -> None:
            self.lab.write_model(self.workload.text())
            time.sleep(_SECONDS_AT_REST)
            wait_for("the new flows", lambda: flow_count(self.host) > before, 120)

        return cpu_milliseconds(self.agent.processes(), write)


@contextlib.contextmanager
def rig(workload: Workload) -> Iterator[Rig]:
    with Lab() as lab:
        built = Rig(lab, workload)
        with contextlib.closing(built.observer):
            yield built
