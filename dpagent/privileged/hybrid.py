"""The verbs that take hybrid-plugged ports from Neutron's iptables firewall, and hand them back."""

import re
import shutil
from collections.abc import Iterator, Sequence, Set

from dpagent.common.errors import Failure
from dpagent.common.names import OVS_BINARY
from dpagent.common.programs import SEARCH_PATH
from dpagent.privileged import daemons
from dpagent.privileged.checks import checked
from dpagent.privileged.context import default
from dpagent.privileged.takeover import refuse_beside

# Nova names a port's devices after the first 11 characters of its id, and Neutron its chains after 10.
DEVICE = re.compile(r"qvo[0-9a-f]{8}-[0-9a-f]{2}")

_STOCK = "neutron-openvswi-"
_FORWARD = f"{_STOCK}FORWARD"
_MAKE_FORWARD = f"-N {_FORWARD}", f"-I FORWARD -j {_FORWARD}"
# It stands in Neutron's own chain, which Neutron's agent rewrites if it comes back.
_PASS_BRIDGED = f"-A {_FORWARD} -i qbr+ -o qbr+ -j ACCEPT"


def commands(saved: str, ids: Set[str]) -> Iterator[str]:
    """For `iptables-restore --noflush`, from the output of `iptables-save` and the ports' short ids."""
    chains = {f"{_STOCK}{kind}{short[:10]}" for short in ids for kind in "ios"}
    marks = chains | {prefix + short for short in ids for prefix in ("tap", "qvb", "qbr")}
    for table, body in re.findall(r"(?ms)^\*(\w+)\n(.*?)^COMMIT", saved):
        lines = body.splitlines()
        present = sorted(chains & {line[1:].split()[0] for line in lines if line.startswith(":")})
        rules = (line for line in lines if line.startswith(f"-A {_STOCK}") and line.split()[1] not in chains)
        changes = [f"-D{rule[2:]}" for rule in rules if not marks.isdisjoint(rule.split())]
        changes += [f"-{verb} {chain}" for verb in "FX" for chain in present]
        if table == "filter":
            changes += _past_the_hosts_firewall(lines)
        if changes:
            yield from (f"*{table}", *changes, "COMMIT")


def _past_the_hosts_firewall(lines: list[str]) -> Iterator[str]:
    """Neutron's rules also accepted the guests' frames, which Docker's or the host's own might drop."""
    others = (line for line in lines if line.startswith("-A FORWARD ") and "-j neutron-" not in line)
    if _PASS_BRIDGED in lines or not (any(others) or any(line.startswith(":FORWARD DROP") for line in lines)):
        return
    if not any(line.startswith(f":{_FORWARD} ") for line in lines):
        yield from _MAKE_FORWARD
    yield _PASS_BRIDGED


def _run(program: str, *arguments: str, feed: str = "") -> str:
    result = daemons.run(program, *arguments, feed=feed)
    if result.returncode:
        raise Failure(f"{program} failed: {' '.join(result.stderr.split())[:300]}")
    return result.stdout


def _programs() -> Iterator[tuple[str, list[str]]]:
    """For each family: the kernel has two sets of tables, and Neutron's agent may have used either."""
    for family in ("iptables", "ip6tables"):
        both = [
            name for name in (f"{family}-nft", f"{family}-legacy") if shutil.which(name, path=SEARCH_PATH)
        ]
        if not (both or shutil.which(family, path=SEARCH_PATH)):
            raise Failure(f"{family} is not installed; install the package iptables")
        yield family, both or [family]


def _restore(program: str, *lines: str) -> None:
    _run(f"{program}-restore", "--noflush", "--wait", feed="\n".join([*lines, ""]))


@default.entrypoint
def release_ports(devices: Sequence[str]) -> int:
    """Each table changes in one step. Returns how many rules that led to these ports were removed."""
    ids = {checked(DEVICE, device).removeprefix("qvo") for device in devices}
    refuse_beside(OVS_BINARY)
    removed = 0
    for program in (name for _, programs in _programs() for name in programs):
        if lines := list(commands(_run(f"{program}-save"), ids)):
            _restore(program, *lines)
            removed += sum(line.startswith("-D") for line in lines)
    return removed


@default.entrypoint
def close_ports(devices: Sequence[str]) -> None:
    """Drop the ports' packets until Neutron's agent rewrites its chain, which it does with their new rules.

    That agent opens a port in the switch a moment before it filters it. `release_ports` undoes this too.
    """
    bridges = [checked(DEVICE, device).replace("qvo", "qbr") for device in devices]
    refuse_beside(OVS_BINARY)
    for family, programs in _programs():
        # A drop in tables that Neutron's agent does not use would stay for ever.
        used = [program for program in programs if f":{_FORWARD} " in _run(f"{program}-save")]
        drops = (f"-I {_FORWARD} -i {bridge} -j DROP" for bridge in bridges)
        _restore(
            used[0] if len(used) == 1 else family,
            "*filter",
            *(() if used else _MAKE_FORWARD),
            *drops,
            "COMMIT",
        )
