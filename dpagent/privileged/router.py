"""The verbs that run a router."""

import re
import signal
import socket
from collections.abc import Mapping, Sequence
from ipaddress import ip_address, ip_interface, ip_network
from pathlib import Path
from typing import Any

from dpagent.common import names
from dpagent.common.errors import Failure
from dpagent.privileged import addressing, announcements, conntrack, daemons, links, netns, nft, takeover
from dpagent.privileged.checks import ADDRESS, ID, MAC, checked, state_path
from dpagent.privileged.context import default

FOLDER = "routers"
ADVERTS, ADVERTISER_LOCK = "radvd.conf", "radvd.pid"
CORE_TABLE = nft.CORE_TABLE
LOOPBACK = "lo"

_RADVD = "radvd"
_DEVICE = re.compile(r"q[rg]-[a-z0-9-]{11}")
_TABLE = re.compile(f"{CORE_TABLE}(-{ID.pattern})?")
_SETTINGS = {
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
}


def namespace_name(router_id: str) -> str:
    return names.ROUTER_NAMESPACE + checked(ID, router_id)


def _folder(router_id: str) -> Path:
    return state_path() / FOLDER / checked(ID, router_id)


def _mark(router_id: str) -> str:
    return f"--config={_folder(router_id) / ADVERTS}"


def _index(device: str) -> int:
    return socket.if_nametoindex(device if device == LOOPBACK else checked(_DEVICE, device))


def _remove_devices(ip: Any, spare: Sequence[str] = ()) -> None:
    for prefix in (names.INTERFACE, names.GATEWAY):
        links.remove(ip, prefix, spare)


@default.entrypoint
def routers_with_namespace() -> list[str]:
    return [name.removeprefix(names.ROUTER_NAMESPACE) for name in netns.names(names.ROUTER_NAMESPACE)]


@default.entrypoint
def ensure_router(router_id: str) -> None:
    name = namespace_name(router_id)
    if not netns.is_ours(name):
        if _folder(router_id).exists():
            # It would be left running in the namespace that lost its name.
            daemons.stop(_RADVD, _mark(router_id))
        takeover.adopt_router(name)
        netns.ensure(name)
    with netns.inside(name):
        for setting in _SETTINGS.items():
            links.sysctl(*setting)


@default.entrypoint
def set_links(router_id: str, wanted: Sequence[tuple[str, str, int, bool]]) -> dict[str, str]:
    """Takes (device, MAC, MTU, whether it heeds router advertisements). Returns each one's device to plug."""
    name = namespace_name(router_id)
    pairs = [
        links.Pair(
            checked(_DEVICE, device),
            names.ROUTER_PLUG + names.digest(name + device, 10),
            checked(MAC, mac),
            int(mtu),
        )
        for device, mac, mtu, _ in wanted
    ]
    with netns.own(name) as ip:
        _remove_devices(ip, [pair.inner for pair in pairs])
    plugs = links.ensure(name, pairs)
    with netns.inside(name):
        for device, _, _, accepts_adverts in wanted:
            links.sysctl(f"ipv6/conf/{device}/accept_ra", 2 if accepts_adverts else 0)
    return plugs


@default.entrypoint
def set_addresses_and_routes(
    router_id: str,
    addresses: Mapping[str, Sequence[str]],
    routes: Mapping[str, Sequence[tuple[str | None, str]]],
) -> dict[str, list[str]]:
    """Returns the addresses that are new, by device."""
    with netns.own(namespace_name(router_id)) as ip:
        added = addressing.set_addresses(
            ip,
            {
                _index(device): {ip_interface(checked(ADDRESS, text)) for text in each}
                for device, each in addresses.items()
            },
        )
        addressing.set_routes(
            ip,
            {
                ip_network(checked(ADDRESS, destination)): {
                    (via and str(ip_address(checked(ADDRESS, via))), _index(device)) for via, device in hops
                }
                for destination, hops in routes.items()
            },
        )
        return {socket.if_indextoname(index): sorted(map(str, each)) for index, each in added.items() if each}


@default.entrypoint
def list_tables(router_id: str) -> dict[str, str]:
    """A digest of each of our tables."""
    with netns.own(namespace_name(router_id)):
        return {
            name: digest
            for (family, name), digest in nft.listing().items()
            if family == "inet" and _TABLE.fullmatch(name)
        }


@default.entrypoint
def commit_tables(router_id: str, tables: Mapping[str, Sequence[nft.Json] | None], only_check: bool) -> None:
    with netns.own(namespace_name(router_id)):
        nft.replace({checked(_TABLE, name): chains for name, chains in tables.items()}, only_check=only_check)


@default.entrypoint
def end_connections(router_id: str, selections: Sequence[Mapping[str, Any]]) -> None:
    with netns.own(namespace_name(router_id)):
        conntrack.end(selections)


@default.entrypoint
def announce(router_id: str, device: str, addresses: Sequence[str]) -> None:
    """Only those of the addresses that the device still has."""
    with netns.own(namespace_name(router_id)) as ip:
        present = addressing.addresses(ip)[_index(device)]
        for address in present & {ip_interface(checked(ADDRESS, text)) for text in addresses}:
            announcements.send(device, address.ip)


@default.entrypoint
def run_advertiser(router_id: str, must_reload: bool) -> int:
    """Returns radvd's pid."""
    name, folder, mark = namespace_name(router_id), _folder(router_id), _mark(router_id)
    if processes := daemons.find(_RADVD, mark):
        if must_reload:
            daemons.send(processes[0].pid, _RADVD, mark, signal.SIGHUP)
        return processes[0].pid
    if not netns.is_ours(name):
        raise Failure(f"namespace {name} is not the agent's")
    daemons.hand_over(state_path(), Path(FOLDER, router_id, ADVERTISER_LOCK))
    options = [mark, f"--pidfile={folder / ADVERTISER_LOCK}", "--logmethod=syslog"]
    daemons.start(name, folder, [daemons.program(_RADVD, "radvd"), *options])
    if processes := daemons.find(_RADVD, mark):
        return processes[0].pid
    raise Failure("radvd ended as soon as it had started")


@default.entrypoint
def stop_advertiser(router_id: str) -> None:
    daemons.stop(_RADVD, _mark(router_id))


@default.entrypoint
def remove_router(router_id: str) -> None:
    name = namespace_name(router_id)
    daemons.stop(_RADVD, _mark(router_id))
    if netns.is_ours(name):
        # A socket that is still open would keep the namespace, and so its devices, alive.
        with netns.own(name) as ip:
            _remove_devices(ip)
    netns.remove(name)
