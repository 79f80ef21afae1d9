"""The verbs that run a segment's DHCP server."""

import re
import signal
import socket
from collections.abc import Sequence
from ipaddress import ip_address, ip_interface, ip_network
from pathlib import Path

from oslo_config import cfg

from dpagent.common import names
from dpagent.common.errors import Failure
from dpagent.privileged import addressing, daemons, links, netns
from dpagent.privileged.checks import ADDRESS, ID, MAC, checked, state_path
from dpagent.privileged.context import default
from dpagent.privileged.dnsmasq_settings import own_settings, released_arguments
from dpagent.privileged.takeover import evict_stock_server as evict_stock_server

# Not "dhcp", which Neutron's agent uses: the two may be given one state_path.
FOLDER = "dhcp-segments"
HOSTS, OPTIONS, NAMES, LEASES = "hosts", "opts", "names", "leases"

_PREFIX = names.DHCP_NAMESPACE
_DNSMASQ = "dnsmasq"
_DOMAIN = re.compile(r"[a-z0-9][a-z0-9.-]{0,252}")
# Addresses are only ever reserved ones, so the model bounds the leases. dnsmasq's own limit is 1,000.
_MOST_LEASES = 2**24


def namespace_name(segment_id: str) -> str:
    return _PREFIX + checked(ID, segment_id)


def _device_prefix(segment_id: str) -> str:
    return "dh" + names.digest(segment_id, 10)


def subnet_tag(cidr: object) -> str:
    """Named after the subnet itself, so that it stays the same whatever others come and go."""
    return "net-" + re.sub(r"[:/]", "-", str(cidr))


def _folder(segment_id: str) -> Path:
    return state_path() / FOLDER / checked(ID, segment_id)


def _mark(segment_id: str) -> str:
    return f"--dhcp-leasefile={_folder(segment_id) / LEASES}"


def _command(segment_id: str, cidrs: Sequence[str], domain: str, settings: list[str]) -> list[str]:
    folder, conf = _folder(segment_id), cfg.CONF
    lease = "infinite" if conf.dhcp_lease_duration < 0 else f"{conf.dhcp_lease_duration}s"
    # Not authoritative: that would refuse a client that chose the segment's other server.
    command = [
        daemons.program(_DNSMASQ, "dnsmasq-base"),
        *settings,
        "--pid-file=",
        "--no-hosts",
        "--local-service",
        "--dhcp-ignore-clid",
        "--dhcp-ignore-names",
        # Or one that outlived its agent would refuse the new guests of its successor, which has its address.
        "--dhcp-ignore=tag:!known,tag:!dhcpv6",
        f"--dhcp-lease-max={_MOST_LEASES}",
        f"--dhcp-hostsfile={folder / HOSTS}",
        f"--dhcp-optsfile={folder / OPTIONS}",
        f"--addn-hosts={folder / NAMES}",
        _mark(segment_id),
        f"--domain={checked(_DOMAIN, domain)}",
        *(f"--server={server}" for server in conf.dnsmasq_dns_servers),
    ]
    if not conf.dnsmasq_local_resolv:
        command.append("--no-resolv")
    if conf.dhcp_broadcast_reply:
        command.append("--dhcp-broadcast")
    for cidr in (ip_network(checked(ADDRESS, text)) for text in cidrs):
        size = cidr.netmask if cidr.version == 4 else cidr.prefixlen
        command.append(f"--dhcp-range=set:{subnet_tag(cidr)},{cidr.network_address},static,{size},{lease}")
    return command


@default.entrypoint
def segments_with_namespace() -> list[str]:
    return [name.removeprefix(_PREFIX) for name in netns.names(_PREFIX)]


@default.entrypoint
def ensure_namespace(
    segment_id: str, mac: str, mtu: int, addresses: Sequence[str], gateways: Sequence[str]
) -> str:
    """Returns the name of the device to plug into the switch."""
    name = namespace_name(segment_id)
    pair = links.Pair(links.INNER_DEVICE, _device_prefix(segment_id), checked(MAC, mac), int(mtu))
    own = {ip_interface(checked(ADDRESS, address)) for address in addresses}
    # The first gateway of each family.
    defaults = {
        via.version: via for via in (ip_address(checked(ADDRESS, text)) for text in reversed(gateways))
    }
    if not netns.is_ours(name):
        # A server would be left running in the namespace that lost its name.
        daemons.stop(_DNSMASQ, _mark(segment_id))
        netns.ensure(name)
    with netns.inside(name):
        for setting in ("ipv4/ip_forward", "ipv6/conf/default/accept_ra", "ipv6/conf/default/accept_dad"):
            links.sysctl(setting, 0)
    device = links.ensure(name, [pair])[pair.inner]
    with netns.own(name) as ip:
        index = socket.if_nametoindex(pair.inner)
        addressing.set_addresses(ip, {index: own})
        addressing.set_routes(
            ip, {ip_network((via, 0), strict=False): {(str(via), index)} for via in defaults.values()}
        )
    return device


@default.entrypoint
def find_server(segment_id: str, cidrs: Sequence[str], domain: str) -> int | None:
    """The pid of the segment's server, if it runs as it would be started now."""
    processes = daemons.find(_DNSMASQ, _mark(segment_id))
    ways = filter(None, (own_settings(segment_id).arguments, released_arguments()))
    commands = (_command(segment_id, cidrs, domain, settings) for settings in ways)
    return processes[0].pid if processes and processes[0].arguments in commands else None


@default.entrypoint
def stop_server(segment_id: str) -> None:
    daemons.stop(_DNSMASQ, _mark(segment_id))


@default.entrypoint
def start_server(segment_id: str, cidrs: Sequence[str], domain: str) -> int:
    name, folder = namespace_name(segment_id), _folder(segment_id)
    if not netns.is_ours(name):
        raise Failure(f"namespace {name} is not the agent's")
    daemons.hand_over(state_path(), Path(FOLDER, segment_id, LEASES))
    settings = own_settings(segment_id)
    command = _command(segment_id, cidrs, domain, settings.arguments)
    daemons.start(name, folder, command, feed=settings.text, log=settings.log)
    if processes := daemons.find(_DNSMASQ, _mark(segment_id)):
        return processes[0].pid
    raise Failure("dnsmasq ended as soon as it had started")


@default.entrypoint
def reload_server(segment_id: str, pid: int) -> None:
    daemons.send(pid, _DNSMASQ, _mark(segment_id), signal.SIGHUP)


@default.entrypoint
def send_to_server(segment_id: str, requests: Sequence[tuple[str, bytes]]) -> None:
    """Deliver (server address, DHCP message) pairs from inside the namespace. They never leave it."""
    with netns.own(namespace_name(segment_id)):
        for server, message in requests:
            if ip_address(checked(ADDRESS, server)).version == 4:
                with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as sender:
                    sender.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, links.INNER_DEVICE.encode())
                    # Only an address of the namespace itself can be bound.
                    sender.bind((server, 0))
                    sender.sendto(message, (server, 67))
            else:
                with socket.socket(socket.AF_INET6, socket.SOCK_DGRAM) as sender:
                    sender.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_MULTICAST_HOPS, 0)
                    sender.sendto(message, ("ff02::1:2", 547, 0, socket.if_nametoindex(links.INNER_DEVICE)))


@default.entrypoint
def remove_namespace(segment_id: str) -> None:
    name = namespace_name(segment_id)
    daemons.stop(_DNSMASQ, _mark(segment_id))
    if any(device.startswith(_device_prefix(segment_id)) for _, device in socket.if_nameindex()):
        with netns.netlink() as ip:
            links.remove(ip, _device_prefix(segment_id))
    netns.remove(name)
