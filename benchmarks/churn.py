"""What the rest of a cloud of 1,000 hosts costs one agent. The broker and the messages' form are real."""

import copy
import itertools
import json
import time
import uuid
from collections.abc import Iterator
from ipaddress import IPv4Address
from typing import Any

from benchmarks.figure import Figure
from benchmarks.rig import cpu_milliseconds, megabytes
from dpagent.lab.cloud import Cloud
from dpagent.lab.host import Host
from tests.lab import simulated

_HOSTS, _HOSTS_PER_CALL = 1000, 250
# The server sends each change in its own version, and in the one that the agent asks for.
_VERSIONS = "1.10", "1.11"
_CHANGES_PER_SECOND, _ONE_IN, _SECONDS = 50, 50, 20
_DATA = "versioned_object.data"


def _name(number: int) -> str:
    return f"simulated-{number % _HOSTS}"


def _new_port(template: dict[str, Any], number: int, *, concerns_us: bool) -> dict[str, Any]:
    """On another host: in the template's network and group, or in ones that this host does not have."""
    port = copy.deepcopy(template)
    fields = port[_DATA]
    fields["id"] = str(uuid.UUID(int=number))
    fields["mac_address"] = "02:00:00:" + number.to_bytes(3).hex(":")
    fields["fixed_ips"][0][_DATA]["ip_address"] = str(IPv4Address("198.18.128.0") + number)
    for binding in fields["bindings"] + fields["binding_levels"]:
        binding[_DATA]["host"] = _name(number)
    if not concerns_us:
        fields["network_id"], fields["security_group_ids"] = fields["id"], [fields["id"]]
    return port


def churn(cloud: Cloud, host: Host, port_id: str) -> Iterator[Figure]:
    """`port_id` is one of the host's own. A resync would drop the made-up ports."""
    label, agent = f"W500 among {_HOSTS:,} hosts", host.agent
    for start in range(0, _HOSTS, _HOSTS_PER_CALL):
        numbers = range(start, start + _HOSTS_PER_CALL)
        addresses = (str(IPv4Address("198.19.128.1") + number) for number in numbers)
        simulated.report(cloud, map(simulated.tunnel_agent, map(_name, numbers), addresses))
    started = time.monotonic()
    agent.kill_and_restart()
    yield Figure(f"{label}: a restart, until in step with the server", [time.monotonic() - started], "s")

    templates = [simulated.pull_port(cloud, port_id, version) for version in _VERSIONS]
    serial = itertools.count(1)

    def cost(concerning: list[bool], per_second: float) -> float:
        ports = [
            _new_port(template, number, concerns_us=concerns_us)
            for concerns_us, number in zip(concerning, serial, strict=False)
            for template in templates
        ]
        before = agent.converge()["flow_mods_sent"]
        spent = cpu_milliseconds(
            agent.processes(), lambda: simulated.push(cloud, ports, per_second * len(_VERSIONS))
        )
        assert agent.converge()["flow_mods_sent"] - before >= sum(concerning), json.dumps(
            agent.status()["warnings"]
        )
        return spent

    yield Figure(f"{label}: CPU for another network's port", [cost([False] * 200, 20) / 200], "ms")
    yield Figure(f"{label}: CPU for a remote port of its own", [cost([True] * 20, 2) / 20], "ms")
    mixed = [number % _ONE_IN == 0 for number in range(_CHANGES_PER_SECOND * _SECONDS)]
    percent = cost(mixed, _CHANGES_PER_SECOND) / 10 / _SECONDS
    yield Figure(f"{label}: CPU at {_CHANGES_PER_SECOND} changes a second, one its own", [percent], "%")
    yield Figure(f"{label}: memory after that", [megabytes(agent.processes())], "MB")
