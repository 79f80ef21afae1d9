"""keepalived and conntrackd for an HA router. For use inside verbs.

Their files can name programs to run. So the agent only saves a `Vrrp`, and the helper writes the files
from that, in a folder that the agent can't change.
"""

import functools
import hashlib
import os
import re
from collections.abc import Iterator
from enum import StrEnum
from ipaddress import IPv4Address, IPv4Interface, ip_address, ip_interface, ip_network
from pathlib import Path

import msgspec
from oslo_config import cfg

from dpagent.common.errors import Failure
from dpagent.privileged import daemons, nft, run_folder
from dpagent.privileged.checks import ADDRESS, checked
from dpagent.privileged.kinds import Launch, Program

ASKING_PORT, SYNC_PORT = 3778, 3779
# In the router's folder: its `Vrrp`, and a number that keepalived adds to its priority.
SPEC, STANDING = "vrrp", "standing"
# With this standing, keepalived keeps out of the election.
ABSTAINING = -254
DEVICE = re.compile(r"(q[rg]|ha)-[a-z0-9-]{11}")

_COPIES_TABLE = "dpagent-ha"
# Three missed advertisements and the skew are 0.75 s.
_OWN_SECONDS_BETWEEN_ADVERTS = 0.22


class Order(StrEnum):
    """For conntrackd. keepalived can't give these itself: it runs no script without CAP_SETGID."""

    # Speak for all the connections in the kernel.
    LEAD = "lead"
    # Send them all again. A UDP stream's packets don't keep a standby's copy alive.
    REPEAT = "repeat"
    # Speak for none, or each idle copy would end its connection on the master when it times out.
    FOLLOW = "follow"


_FLAGS = {Order.LEAD: [["-R"]], Order.REPEAT: [["-B"]], Order.FOLLOW: [["-f", "internal"], ["-n"]]}

# Checking and writing a line costs far more than looking it up, and a router may have thousands.
_remembered = functools.lru_cache(maxsize=8192)


class Vrrp(msgspec.Struct, frozen=True):
    device: str
    address: str
    # The other hosts, each as its address and its MAC.
    peers: tuple[tuple[str, str], ...]
    # Neutron's number for the group. With none, only dpagent hosts are in it.
    vr_id: int | None
    priority: int
    # What only the master has, by device and by destination.
    addresses: dict[str, tuple[str, ...]]
    routes: dict[str, tuple[tuple[str | None, str], ...]]

    @property
    def group(self) -> int:
        return self.vr_id or 1

    @property
    def virtual_address(self) -> IPv4Interface:
        return IPv4Interface(f"169.254.0.{self.group}/24")

    @property
    def peer_addresses(self) -> list[IPv4Address]:
        return [IPv4Address(address) for address, _ in self.peers]


def _read_spec(folder: Path) -> Vrrp:
    try:
        with open(os.open(folder / SPEC, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
            return msgspec.json.decode(file.read(), type=Vrrp)
    except (OSError, ValueError, msgspec.DecodeError):
        raise Failure(f"{folder / SPEC} is missing or damaged") from None


def _block(name: str, *lines: object) -> str:
    inner = [line for each in lines for line in str(each).splitlines()]
    return "\n    ".join([f"{name} {{", *inner]) + "\n}\n"


def _protocol(spec: Vrrp) -> Iterator[str]:
    conf, own = cfg.CONF, IPv4Interface(spec.address).ip
    if spec.vr_id is None:
        # Routers share their HA network, and 255 group numbers would not tell them apart.
        yield from ("version 3", f"advert_int {_OWN_SECONDS_BETWEEN_ADVERTS}", f"unicast_src_ip {own}")
        yield _block("unicast_peer", *spec.peer_addresses)
        return
    yield from ("version 2", f"advert_int {conf.ha_vrrp_advert_int}", f"mcast_src_ip {own}")
    if password := conf.ha_vrrp_auth_password:
        yield _block("authentication", f"auth_type {conf.ha_vrrp_auth_type}", f"auth_pass {password}")


@_remembered
def _address(address: str, device: str) -> str:
    # Untracked, or a device that the agent removes would cause a failover.
    return f"{ip_interface(checked(ADDRESS, address))} dev {checked(DEVICE, device)} no_track"


@_remembered
def _route(destination: str, hops: tuple[tuple[str | None, str], ...]) -> str:
    def way(via: str | None, device: str) -> str:
        if via is None:
            return f"dev {checked(DEVICE, device)} scope link"
        # A subnet's gateway need not be inside it.
        on_link = " onlink" if (hop := ip_address(checked(ADDRESS, via))).version == 4 else ""
        return f"via {hop} dev {checked(DEVICE, device)}{on_link}"

    ways = " ".join(f"nexthop {way(*hop)}" for hop in hops) if hops[1:] else way(*hops[0])
    return f"{ip_network(checked(ADDRESS, destination))} no_track {ways}"


def _keepalived_text(folder: Path, spec: Vrrp) -> str:
    run, device = run_folder.of(folder), checked(DEVICE, spec.device)
    addresses = (_address(address, name) for name, own in spec.addresses.items() for address in own)
    # On-link routes first: the others may lead through them.
    routes = sorted(spec.routes.items(), key=lambda route: any(via for via, _ in route[1]))
    instance = _block(
        "vrrp_instance router",
        *("state BACKUP", "nopreempt", f"interface {device}"),
        *(f"virtual_router_id {spec.group}", f"priority {spec.priority}", *_protocol(spec)),
        # When two masters meet, the loser makes the winner announce itself.
        *("higher_prio_send_advert true", "garp_lower_prio_repeat 2", "garp_lower_prio_delay 1"),
        *("garp_master_repeat 2", "garp_master_delay 2"),
        _block("track_file", "standing weight 1"),
        _block("virtual_ipaddress", f"{spec.virtual_address} dev {device}"),
        _block("virtual_ipaddress_excluded", *addresses) if spec.addresses else "",
        _block("virtual_routes", *(_route(*route) for route in routes)) if routes else "",
    )
    return (
        _block("global_defs", f"router_id {folder.name}", "dynamic_interfaces", "max_auto_priority -1")
        + _block("track_file standing", f'file "{run}/state/{STANDING}"')
        + instance
    )


def _conntrackd_text(folder: Path, spec: Vrrp) -> str:
    run, own = run_folder.of(folder) / "own", IPv4Interface(spec.address)
    channel = _block(
        "UDP",
        *(f"IPv4_address {own.ip}", f"IPv4_Destination_Address {spec.peer_addresses[0]}"),
        *(f"Port {SYNC_PORT}", f"Interface {checked(DEVICE, spec.device)}", "Checksum on"),
    )
    # Entries go straight into a standby's kernel, so they are there before its first packet as master.
    # This mode, unlike those that resend, works among more than two hosts.
    mode = _block("Mode NOTRACK", "DisableExternalCache on")
    ignored = _block(
        "Address Ignore", f"IPv4_address {own.network}", "IPv4_address 127.0.0.1", "IPv6_address ::1"
    )
    return _block("Sync", mode, channel) + _block(
        "General",
        *("Systemd off", "HashSize 1024", "HashLimit 1048576", f"LockFile {run}/conntrackd.lock"),
        *("NetlinkBufferSize 2097152", "NetlinkBufferSizeMaxGrowth 8388608"),
        _block("UNIX", f"Path {run}/ctl"),
        _block("Filter From Userspace", ignored),
    )


def _configure_keepalived(folder: Path) -> bool:
    return run_folder.write(folder, "keepalived.conf", _keepalived_text(folder, _read_spec(folder)))


def _configure_conntrackd(folder: Path) -> bool:
    return run_folder.write(folder, "conntrackd.conf", _conntrackd_text(folder, _read_spec(folder)))


def _keepalived_mark(folder: Path) -> str:
    return f"--use-file={run_folder.of(folder)}/keepalived.conf"


def _launch_keepalived(folder: Path) -> Launch:
    own = run_folder.of(folder) / "own"
    arguments = [
        "--vrrp",
        _keepalived_mark(folder),
        f"--pid={own}/keepalived.pid",
        f"--vrrp_pid={own}/vrrp.pid",
    ]
    stale = own / "keepalived.pid", own / "vrrp.pid"
    return Launch(arguments, stale_files=stale, sign_of_life=own / "vrrp.pid")


def _conntrackd_mark(folder: Path) -> str:
    return f"{run_folder.of(folder)}/conntrackd.conf"


def _launch_conntrackd(folder: Path, *channel: object) -> Launch:
    """A change in `channel` makes the agent look for it again, and so has its file checked."""
    own = run_folder.of(folder) / "own"
    stale = own / "conntrackd.lock", own / "ctl"
    return Launch(["-d", "-C", _conntrackd_mark(folder)], stale_files=stale, sign_of_life=own / "ctl")


KEEPALIVED = Program(
    "keepalived", "keepalived", STANDING, _keepalived_mark, _launch_keepalived, _configure_keepalived
)
CONNTRACKD = Program(
    "conntrackd",
    "conntrackd",
    "syncing",
    _conntrackd_mark,
    _launch_conntrackd,
    _configure_conntrackd,
    reloads=False,
)
PROGRAM_NAMES = KEEPALIVED.name, CONNTRACKD.name


def tell_conntrackd(namespace: str, folder: Path, order: Order) -> None:
    for flags in _FLAGS[Order(order)]:
        command = [daemons.program("conntrackd", "conntrackd"), "-C", _conntrackd_mark(folder), *flags]
        daemons.start(namespace, folder, command)


def copy_sync_messages(device: str, peers: list[IPv4Address]) -> None:
    """conntrackd sends to one address. These rules give each further peer a copy."""
    copies = [f"ip daddr set {peer} dup to {peer} device {device}" for peer in peers[1:]]
    version = "version_" + hashlib.blake2s(repr((device, peers)).encode(), digest_size=6).hexdigest()
    is_in_place = nft.elements("ip", _COPIES_TABLE, version) is not None
    has_table = nft.elements("ip", _COPIES_TABLE, "present") is not None
    if is_in_place or not (copies or has_table):
        return
    text = "".join(f"{verb} table ip {_COPIES_TABLE}\n" for verb in ("add", "delete"))
    if copies:
        rule = f"ip daddr {peers[0]} udp dport {SYNC_PORT} {' '.join(copies)} ip daddr set {peers[0]}"
        chain = _block("chain copies", "type filter hook output priority -300", rule)
        sets = (f"set {name} {{ type mark; }}" for name in (version, "present"))
        text += _block(f"table ip {_COPIES_TABLE}", *sets, chain)
    nft.load(text)
