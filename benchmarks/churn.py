"""What the rest of a cloud of 5,000 hosts costs one agent. The broker and the messages' form are real."""

import contextlib
import itertools
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

from benchmarks.figure import Figure
from benchmarks.observer import Observer
from benchmarks.rig import cpu_milliseconds, idle_percent, megabytes
from dpagent.lab.cloud import PROJECT, Cloud
from dpagent.lab.host import Host
from tests.lab import simulated

HOSTS = 5000
_LABEL = f"W500 among {HOSTS:,} hosts"
# The server sends each change in its own version, and in the one that the agent asks for.
_VERSIONS = "1.10", "1.11"
_CHANGES_PER_SECOND, _ONE_IN, _SECONDS = 500, 50, 20
_MANY_MEMBERS, _FEW_MEMBERS = 10_000, 1000
_MANY_RULES, _FEW_RULES = 3000, 300
# The server pushes after it has answered.
_SECONDS_FOR_A_PUSH = 1
# One heartbeat falls into it.
_IDLE_SECONDS = 30


class Churn:
    """Makes up ports on other hosts, like `port_id`, which is one of the host's own. A resync drops them."""

    def __init__(self, cloud: Cloud, host: Host, port_id: str) -> None:
        self._cloud, self._host = cloud, host
        self._templates = [simulated.pull_port(cloud, port_id, version) for version in _VERSIONS]
        self._serial = itertools.count(1)
        self._members = 0

    def _sender(self, related: Sequence[bool], per_second: float) -> Callable[[], object]:
        self._members += sum(related)
        # A network's ports are on some of the hosts.
        ports = (
            simulated.new_port(template, number, f"simulated-{number % 97}", is_related=is_related)
            for is_related, number in zip(related, self._serial, strict=False)
            for template in self._templates
        )
        return simulated.pushing(self._cloud, ports, per_second * len(_VERSIONS))

    def _cost(self, related: Sequence[bool], per_second: float) -> float:
        """Milliseconds of CPU for each change."""
        agent, send = self._host.agent, self._sender(related, per_second)
        before = agent.converge(600)["flow_mods_sent"]
        spent = cpu_milliseconds(agent.processes(), send)
        status = agent.converge(600)
        assert status["flow_mods_sent"] - before >= sum(related), status["warnings"]
        return spent / len(related)

    def single_changes(self) -> Iterator[Figure]:
        unrelated = [self._cost([False] * 100, 20) for _ in range(3)]
        yield Figure(f"{_LABEL}: CPU for another network's port", unrelated, "ms", 1)
        related = [self._cost([True] * 20, 4) for _ in range(3)]
        yield Figure(f"{_LABEL}: CPU for a remote port of its own", related, "ms", 10)

    def _mixed(self) -> list[bool]:
        return [number % _ONE_IN == 0 for number in range(_CHANGES_PER_SECOND * _SECONDS)]

    def at_full_rate(self, spares: Mapping[str, str]) -> Iterator[Figure]:
        """`spares` has the ids of ports that are yet to be plugged, by their names."""
        label, agent = f"{_LABEL}, at {_CHANGES_PER_SECOND} changes a second", self._host.agent
        percent = self._cost(self._mixed(), _CHANGES_PER_SECOND) * _CHANGES_PER_SECOND / 10
        yield Figure(f"{label}, one in {_ONE_IN} its own: CPU", [percent], "%", 50)
        waits, lags = [], []
        observer = Observer(self._host.switch.folder / "db.sock")
        with contextlib.closing(observer), ThreadPoolExecutor() as pool:
            sending = pool.submit(self._sender(self._mixed(), _CHANGES_PER_SECOND))
            for name, port_id in spares.items():
                time.sleep(_SECONDS / 2 / len(spares))
                waits.append(observer.seconds_until_installed([name], observer.plug(name, port_id)) * 1000)
            sending.result()
            lags.append(agent.status()["source"]["lag_seconds"])
        yield Figure(f"{label}: one more port, until installed", waits, "ms", 200)
        yield Figure(f"{label}: the lag after {_SECONDS} s", lags, "s", 1)
        yield Figure(f"{label}: memory", [megabytes(agent.processes())], "MB")

    def large_group(self) -> Iterator[Figure]:
        def among(members: int) -> list[float]:
            self._cost([True] * (members - self._members), 200)
            return [self._cost([True] * 20, 4) for _ in range(3)]

        label = f"{_LABEL}: CPU for one more remote member"
        yield (few := Figure(f"{label}, of {_FEW_MEMBERS:,}", among(_FEW_MEMBERS), "ms"))
        yield Figure(f"{label}, of {_MANY_MEMBERS:,}", among(_MANY_MEMBERS), "ms", min(2 * few.value, 50))


def one_more_rule(cloud: Cloud, host: Host, port_id: str) -> Iterator[Figure]:
    """In the group of one of the host's ports. All but the measured rules are written as rows."""
    group, agent = cloud.api("GET", f"/ports/{port_id}")["port"]["security_groups"][0], host.agent
    numbers = itertools.count(60_000)

    def add_rule() -> None:
        number = next(numbers)
        service = {"protocol": "udp", "port_range_min": number, "port_range_max": number}
        cloud.create("security_group_rule", security_group_id=group, direction="ingress", **service)
        time.sleep(_SECONDS_FOR_A_PUSH)

    def cost(idle: float) -> float:
        """Less what idling costs, since the server takes many seconds to add to a large group."""
        started = time.monotonic()
        spent = cpu_milliseconds(agent.processes(), add_rule)
        return spent - (time.monotonic() - started) * idle * 10

    def grown(first: int, last: int) -> list[float]:
        first_id = int(cloud.sql("select max(id) from standardattributes"))
        cloud.sql(f"""
            insert into standardattributes (id, resource_type, revision_number)
            select {first_id} + seq, 'securitygrouprules', 0 from seq_{first}_to_{last};
            insert into securitygrouprules (id, security_group_id, direction, ethertype, protocol,
                                            port_range_min, port_range_max, standard_attr_id, project_id)
            select uuid(), '{group}', 'ingress', 'IPv4', 'udp', seq, seq, {first_id} + seq, '{PROJECT}'
            from seq_{first}_to_{last}""")
        before = agent.kill_and_restart()["flow_mods_sent"]
        idle = idle_percent(agent.processes(), _IDLE_SECONDS)
        samples = [cost(idle) for _ in range(5)]
        assert agent.converge()["flow_mods_sent"] - before >= len(samples)
        return samples

    label = f"{_LABEL}: CPU for one more rule"
    yield (few := Figure(f"{label}, of {_FEW_RULES:,}", grown(1, _FEW_RULES), "ms"))
    yield Figure(
        f"{label}, of {_MANY_RULES:,}", grown(_FEW_RULES + 1, _MANY_RULES), "ms", min(2 * few.value, 50)
    )


def churn(cloud: Cloud, host: Host, port_id: str, spares: Mapping[str, str]) -> Iterator[Figure]:
    simulated.tunnel_hosts(cloud, HOSTS)
    started = time.monotonic()
    host.agent.kill_and_restart()
    yield Figure(f"{_LABEL}: a restart, until in step with the server", [time.monotonic() - started], "s")
    changes = Churn(cloud, host, port_id)
    yield from changes.single_changes()
    yield from changes.at_full_rate(spares)
    yield from changes.large_group()
    yield from one_more_rule(cloud, host, port_id)
