"""What a router's namespace may hold, and the verbs that only it needs."""

import contextlib
import re
import socket
from collections.abc import Mapping, Sequence
from ipaddress import IPv4Address, ip_address, ip_interface
from pathlib import Path
from typing import Any

from dpagent.common import linux, names
from dpagent.privileged import addressing, announcements, conntrack, guards, ha, handover, netns, nft
from dpagent.privileged.checks import ADDRESS, ID, MAC, checked, state_path
from dpagent.privileged.context import default
from dpagent.privileged.kinds import Kind, Launch, Program, kind_among
from dpagent.privileged.nft import CORE_TABLE as CORE_TABLE
from dpagent.privileged.udhcpc import UDHCPC

FOLDER = "routers"
ADVERTS, _RADVD_LOCK = "radvd.conf", "radvd.pid"

_TABLE = re.compile(f"{CORE_TABLE}(-{ID.pattern})?")
_PERMANENT = 0x80
_ARP, _IPV4 = 0x0806, 0x0800
_ADDRESS_EVENTS = 0x10
# Classic BPF: take an ARP packet if its operation is a reply.
_ONLY_REPLIES = (0x28, 0, 0, 20), (0x15, 0, 1, 2), (0x06, 0, 0, 64), (0x06, 0, 0, 0)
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
    ha.DEVICE,
    lambda namespace, device: names.ROUTER_PLUG + names.digest(namespace + device, 10),
    # In the order in which they stop: as a standby, radvd can't tell guests that the router has gone.
    (ha.KEEPALIVED, ha.CONNTRACKD, RADVD, UDHCPC),
    guards.FOR_ROUTERS,
)
SNAT_KIND = KIND._replace(prefix=names.SNAT_NAMESPACE, folder="snat")
KINDS = KIND, SNAT_KIND


def kind_of(namespace: str) -> Kind:
    return kind_among(KINDS, namespace)


def _entered(namespace: str) -> contextlib.AbstractContextManager[None]:
    kind_of(namespace)
    return netns.inside_own(namespace)


def _piece(name: str) -> tuple[str, str]:
    table, _, chain = name.partition("/")
    return checked(_TABLE, table), checked(nft.PIECE, chain)


def _listing() -> dict[str, str]:
    return {
        name: digest
        for (family, name), digest in nft.listing().items()
        if family == "inet" and _TABLE.fullmatch(name.partition("/")[0])
    }


@default.entrypoint
def list_tables(namespace: str) -> dict[str, str]:
    """A digest of each of our tables, and of each piece in them."""
    with _entered(namespace):
        return _listing()


@default.entrypoint
def count_transactions(namespace: str) -> int:
    with _entered(namespace):
        return nft.generation()


@default.entrypoint
def commit_tables(
    namespace: str, changes: Mapping[str, Sequence[nft.Json] | None], only_check: bool
) -> tuple[dict[str, str], int]:
    """Takes the chains of each table, and the one chain of each `table/piece`.

    Returns the digests of at least those that it wrote, and then the count of transactions.
    """
    with _entered(namespace):
        tables = {checked(_TABLE, name): chains for name, chains in changes.items() if "/" not in name}
        pieces = {
            _piece(name): chains[0]["rules"] if chains else None
            for name, chains in changes.items()
            if "/" in name
        }
        nft.replace(tables, pieces, only_check=only_check)
        if only_check:
            return {}, nft.generation()
        written = (piece for piece, rules in pieces.items() if rules)
        listing = _listing() if tables else {"/".join(each): nft.digest_of_piece(*each) for each in written}
        return listing, nft.generation()


@default.entrypoint
def end_connections(namespace: str, selections: Sequence[Mapping[str, Any]]) -> None:
    with _entered(namespace), netns.refusals_as_failures():
        conntrack.end(selections)


@default.entrypoint
def announce(namespace: str, device: str, addresses: Sequence[str]) -> None:
    """Only those of the addresses that the device still has."""
    with _entered(namespace):
        index = socket.if_nametoindex(checked(KIND.device, device))
        held = addressing.still_held(index, {ip_interface(checked(ADDRESS, text)) for text in addresses})
        announcements.send(device, (address.ip for address in held))


@default.entrypoint
def forget_neighbours(namespace: str, addresses: Sequence[str]) -> None:
    with _entered(namespace), netns.netlink() as ip:
        for address in map(ip_address, addresses):
            for index, device in socket.if_nameindex():
                if device.startswith(names.INTERFACE):
                    addressing.forget_neighbour(ip, index, address)


@default.entrypoint
def set_ha_peers(namespace: str, device: str, peers: Sequence[tuple[str, str]]) -> None:
    """Takes each one's address and MAC. Routers may share addresses on their HA network, so none uses ARP."""
    macs = {IPv4Address(address): checked(MAC, mac) for address, mac in peers}
    with _entered(namespace), netns.netlink() as ip:
        for address, mac in macs.items():
            index = socket.if_nametoindex(checked(KIND.device, device))
            ip.neigh("replace", ifindex=index, dst=str(address), lladdr=mac, state=_PERMANENT)
        ha.copy_sync_messages(device, list(macs))


@default.entrypoint
def open_ha_sockets(namespace: str, device: str) -> None:
    """In this order: for changes of addresses, ARP replies, the HA device's packets, and peers' questions."""
    kinds = (
        (socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE),
        (socket.AF_PACKET, socket.SOCK_RAW, socket.htons(_ARP)),
        (socket.AF_PACKET, socket.SOCK_DGRAM, 0),
        (socket.AF_INET, socket.SOCK_DGRAM, 0),
    )
    with _entered(namespace), contextlib.ExitStack() as stack:
        events, replies, adverts, questions = opened = [
            stack.enter_context(socket.socket(*each)) for each in kinds
        ]
        events.bind((0, _ADDRESS_EVENTS))
        linux.attach_filter(replies, _ONLY_REPLIES)
        adverts.bind((checked(KIND.device, device), _IPV4))
        questions.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, device.encode())
        questions.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        questions.bind(("", ha.ASKING_PORT))
        handover.send(opened)


@default.entrypoint
def tell_conntrackd(namespace: str, order: str) -> None:
    with _entered(namespace):
        kind = kind_of(namespace)
        ha.tell_conntrackd(namespace, state_path() / kind.folder / kind.id_of(namespace), ha.Order(order))
