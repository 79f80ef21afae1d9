"""One host with a workload on dummy ports, and the agent's use of CPU and memory there."""

import contextlib
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from benchmarks.observer import Observer
from benchmarks.workload import HOST, LOCAL_IP, Workload
from dpagent.lab.lab import Lab


def megabytes(processes: Iterable[Path]) -> float:
    """The proportional set size of these /proc entries."""
    lines = (line for process in processes for line in (process / "smaps_rollup").read_text().splitlines())
    return sum(int(line.split()[1]) for line in lines if line.startswith("Pss:")) * 1024 / 1e6


def cpu_seconds(processes: Iterable[Path]) -> float:
    threads = (thread for process in processes for thread in process.glob("task/*/schedstat"))
    return sum(int(thread.read_text().split()[0]) for thread in threads) / 1e9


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

    def _processes(self) -> list[Path]:
        assert self.agent.process
        pid = self.agent.process.pid
        children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
        return [Path(f"/proc/{each}") for each in (pid, *children)]

    def cpu_seconds(self) -> float:
        return cpu_seconds(self._processes())

    def megabytes(self) -> float:
        """Of the agent and its helper."""
        return megabytes(self._processes())

    def flow_count(self) -> int:
        return sum(map(len, self.host.switch.all_flows().values()))


@contextlib.contextmanager
def rig(ports: int, *, groups: bool, spares: int = 10) -> Iterator[Rig]:
    with Lab() as lab:
        built = Rig(lab, Workload(ports, groups=groups, spares=spares))
        with contextlib.closing(built.observer):
            yield built
