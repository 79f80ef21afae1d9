"""Asking whether daemons still read their sockets. For use inside verbs.

Each is sent a packet that it drops unlogged, and must then empty its queue. A real request would
fill the operator's logs, and the operator's settings may forbid its answer.
"""

import contextlib
import re
import socket
import time
from collections.abc import Iterable

from dpagent.common import linux
from dpagent.privileged import daemons, ha, netns

DHCP, DHCPV6, DNS, ADVERTS = "dhcp", "dhcpv6", "dns", "adverts"
# These two are sent nothing: the router's other hosts keep them busy.
VRRP, SYNC = "vrrp", "sync"
# A DHCP client has no socket between renewals, so all that can be asked is whether it has been stopped.
RUNNING = "running"

_SECONDS_TO_READ = 2
# dnsmasq reads no packet while it reads its files, which takes seconds with 10,000 clients.
_SECONDS_TO_READ_IF_BUSY = 30
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.005, 0.1
_ROUTER_SOLICITATION = bytes([133]) + bytes(7)
# The daemon's socket: its table in /proc/net, and its port or protocol.
_SOCKETS = {DHCP: ("udp", 67), DHCPV6: ("udp6", 547), DNS: ("udp6", 53), ADVERTS: ("raw6", 58)}
_SOCKETS |= {VRRP: ("raw", 112), SYNC: ("udp", ha.SYNC_PORT)}


def _send(probe: str) -> None:
    if probe == RUNNING:
        return
    table, number = _SOCKETS[probe]
    family, loopback = (socket.AF_INET6, "::1") if table.endswith("6") else (socket.AF_INET, "127.0.0.1")
    if table == "raw6":
        with socket.socket(family, socket.SOCK_RAW, number) as sender:
            sender.sendto(_ROUTER_SOLICITATION, (loopback, 0))
    elif probe not in (VRRP, SYNC):
        with socket.socket(family, socket.SOCK_DGRAM) as sender:
            sender.sendto(b"\0", (loopback, number))


def _has_unread(pid: int, probe: str) -> bool:
    if probe == RUNNING:
        return b"\nState:\tT" in daemons.read_proc(f"{pid}/status")
    table, number = _SOCKETS[probe]
    listing = daemons.read_proc(f"{pid}/net/{table}").decode()
    return any(int(size, 16) for size in re.findall(rf"\d: \w+:{number:04X} \S+ \w+ \w+:(\w+)", listing))


def silent(asked: Iterable[tuple[str, int, str]]) -> list[int]:
    """Takes (namespace, pid, probe). Returns the pids of those that leave their packets unread."""
    waiting = {}
    for namespace, pid, probe in asked:
        waiting[pid] = probe
        # If it can't be sent, the guests' own packets still show whether the daemon reads.
        with contextlib.suppress(OSError), netns.inside(namespace):
            _send(probe)
    started, found = time.monotonic(), []
    while waiting:
        waited = time.monotonic() - started
        time.sleep(min(max(waited / 4, _SHORTEST_PAUSE), _LONGEST_PAUSE))
        for pid, probe in list(waiting.items()):
            # In this order, or one that finished its work in between would seem idle and deaf.
            patience = _SECONDS_TO_READ_IF_BUSY if linux.is_busy(pid) else _SECONDS_TO_READ
            if not _has_unread(pid, probe):
                del waiting[pid]
            elif time.monotonic() - started >= patience:
                found.append(pid)
                del waiting[pid]
    return found
