"""The verbs that read namespaces and their daemons back."""

import contextlib
import fcntl
import socket
import struct
from collections.abc import Sequence
from typing import Any

from dpagent.privileged import addressing, daemons, guards, netns, nft, probes
from dpagent.privileged.context import default
from dpagent.privileged.namespaces import kind_of, program_in

_UP_WITH_CARRIER = 0x1_0001
_GET_FLAGS, _GET_MTU, _GET_MAC = 0x8913, 0x8921, 0x8927
_ROUTE_WIDTH = 113
CONNECTIONS = "connections"


def _forwarding() -> list[bool]:
    values = (
        daemons.read_proc(f"sys/net/{name}") for name in ("ipv4/ip_forward", "ipv6/conf/all/forwarding")
    )
    return [bool(int(value)) for value in values if value]


@default.entrypoint
def describe_namespace(name: str) -> dict[str, Any] | None:
    """None unless it is ours."""
    kind = kind_of(name)
    if not netns.is_ours(name):
        return None
    with netns.own(name) as ip:
        devices, links = dict(socket.if_nameindex()), list(ip.link("dump"))
        return {
            "forwarding": _forwarding(),
            "is_guarded": guards.is_in_place(kind.guard, guards.most_neighbours(ip)),
            "devices": {link.get("ifname"): (link.get("address"), link.get("mtu")) for link in links},
            "down": [devices[link["index"]] for link in links if ~link["flags"] & _UP_WITH_CARRIER],
            "addresses": {
                devices[index]: list(map(str, each)) for index, each in addressing.addresses().items()
            },
            "routes": {
                str(to): [(via, devices.get(index)) for via, index in hops]
                for to, hops in addressing.routes().items()
            },
        }


def _fingerprint(name: str) -> int | None:
    kind_of(name)
    with contextlib.suppress(OSError), netns.inside(name), socket.socket(type=socket.SOCK_DGRAM) as control:
        facts: list[object] = [_forwarding(), nft.generation()]
        for _, device in socket.if_nameindex():
            request = struct.pack("40s", device.encode())
            facts += [fcntl.ioctl(control, what, request) for what in (_GET_FLAGS, _GET_MTU, _GET_MAC)]
        # These list the addresses too. The later columns of an IPv6 route count its uses.
        facts += [daemons.read_proc(f"thread-self/net/{table}") for table in ("fib_trie", "route")]
        facts += [
            line[:_ROUTE_WIDTH] for line in daemons.read_proc("thread-self/net/ipv6_route").splitlines()
        ]
        return hash(repr(facts))
    return None


@default.entrypoint
def fingerprints(names: Sequence[str]) -> list[int | None]:
    """For each, a number that changes when its description or rules do, at a small part of their cost."""
    return [_fingerprint(name) for name in names]


@default.entrypoint
def silent_daemons(wanted: Sequence[tuple[str, str, int, str]]) -> list[int]:
    """Takes (namespace, program, pid, probe). Returns the pids of those that do not answer."""
    return probes.silent(
        (namespace, pid, probe)
        for namespace, name, pid, probe in wanted
        if daemons.is_marked(daemons.inspect(int(pid)), name, program_in(namespace, name)[1])
    )


def _offenders(name: str) -> list[tuple[str, str]]:
    kind_of(name)
    with contextlib.suppress(OSError), netns.inside(name):
        count, most = (
            daemons.read_proc(f"sys/net/netfilter/nf_conntrack_{each}") for each in ("count", "max")
        )
        # The kernel drops unanswered connections to make room, so the count hovers below the limit.
        is_full = int(count or 0) > 0.99 * int(most or 0) > 0
        return [*guards.offenders(), *([(CONNECTIONS, most.decode().strip())] if is_full else [])]
    return []


@default.entrypoint
def offenders(names: Sequence[str]) -> list[list[tuple[str, str]]]:
    """For each namespace: the bounds that were passed in the last minute, each with a detail."""
    return [_offenders(name) for name in names]
