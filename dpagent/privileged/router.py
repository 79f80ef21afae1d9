"""What a router's namespace may hold, and the verbs that only it needs."""

import re
import socket
from collections.abc import Mapping, Sequence
from ipaddress import ip_interface
from pathlib import Path
from typing import Any

from dpagent.common import names
from dpagent.privileged import addressing, announcements, conntrack, guards, netns, nft
from dpagent.privileged.checks import ADDRESS, ID, checked
from dpagent.privileged.context import default
from dpagent.privileged.kinds import Kind, Launch, Program
from dpagent.privileged.nft import CORE_TABLE as CORE_TABLE

FOLDER = "routers"
ADVERTS, _RADVD_LOCK = "radvd.conf", "radvd.pid"

_TABLE = re.compile(f"{CORE_TABLE}(-{ID.pattern})?")
_SYSCTLS = {
    "ipv4/ip_forward": 1,
    "ipv6/conf/all/forwarding": 1,
    "ipv6/conf/default/accept_dad": 0,
    "ipv6/conf/all/accept_dad": 0,
    # Answer and ask only with a device's own addresses.
    "ipv4/conf/all/arp_ignore": 1,
    "ipv4/conf/all/arp_announce": 2,
    "ipv4/conf/all/promote_secondaries": 1,
    # Replies may take another way than requests, whatever the host's own setting was.
    "ipv4/conf/all/rp_filter": 0,
    "ipv4/conf/default/rp_filter": 0,
    # A late or reordered segment would count as invalid, miss NAT, and draw a reset.
    "netfilter/nf_conntrack_tcp_be_liberal": 1,
}


def _mark(folder: Path) -> str:
    return f"--config={folder / ADVERTS}"


def _launch(folder: Path) -> Launch:
    return Launch([_mark(folder), f"--pidfile={folder / _RADVD_LOCK}", "--logmethod=syslog"])


RADVD = Program("radvd", "radvd", _RADVD_LOCK, _mark, _launch)
KIND = Kind(
    names.ROUTER_NAMESPACE,
    FOLDER,
    _SYSCTLS,
    re.compile(r"q[rg]-[a-z0-9-]{11}"),
    lambda namespace, device: names.ROUTER_PLUG + names.digest(namespace + device, 10),
    (RADVD,),
    guards.FOR_ROUTERS,
)


@default.entrypoint
def list_tables(router_id: str) -> dict[str, str]:
    """A digest of each of our tables."""
    with netns.own(KIND.name_of(router_id)):
        return {
            name: digest
            for (family, name), digest in nft.listing().items()
            if family == "inet" and _TABLE.fullmatch(name)
        }


@default.entrypoint
def commit_tables(router_id: str, tables: Mapping[str, Sequence[nft.Json] | None], only_check: bool) -> None:
    with netns.own(KIND.name_of(router_id)):
        nft.replace({checked(_TABLE, name): chains for name, chains in tables.items()}, only_check=only_check)


@default.entrypoint
def end_connections(router_id: str, selections: Sequence[Mapping[str, Any]]) -> None:
    with netns.own(KIND.name_of(router_id)):
        conntrack.end(selections)


@default.entrypoint
def announce(router_id: str, device: str, addresses: Sequence[str]) -> None:
    """Only those of the addresses that the device still has."""
    with netns.own(KIND.name_of(router_id)) as ip:
        present = addressing.addresses(ip)[socket.if_nametoindex(checked(KIND.device, device))]
        for address in present & {ip_interface(checked(ADDRESS, text)) for text in addresses}:
            announcements.send(device, address.ip)
