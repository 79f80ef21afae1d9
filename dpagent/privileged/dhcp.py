"""What a segment's DHCP namespace may hold, and the verb that only it needs."""

import re
import socket
from collections.abc import Sequence
from ipaddress import IPv4Address, IPv4Network, ip_address, ip_network
from pathlib import Path

from oslo_config import cfg

from dpagent.common import names
from dpagent.privileged import guards, handover, links, netns
from dpagent.privileged.checks import ADDRESS, checked
from dpagent.privileged.context import default
from dpagent.privileged.dnsmasq_settings import own_settings, released_arguments
from dpagent.privileged.kinds import Kind, Launch, Program

# Not "dhcp", which Neutron's agent uses: the two may be given one state_path.
FOLDER = "dhcp-segments"
HOSTS, OPTIONS, NAMES, LEASES = "hosts", "opts", "names", "leases"
LOCAL_NAMES = "local-names"
MTU_IS_FORCED = "mtu-is-forced"

_DOMAIN = re.compile(r"[a-z0-9][a-z0-9.-]{0,252}")
# Addresses are reserved or in a pool, so the model bounds the leases. dnsmasq's own limit is 1,000.
_MOST_LEASES = 2**24
# In place of an endless lease, or devices that have left would use a pool up.
_POOL_LEASE = "1d"
_ALL_SERVERS = "ff02::1:2"
_CHECKSUM_OFFSET = 6
_SYSCTLS = {
    "ipv4/ip_forward": 0,
    "ipv4/conf/all/promote_secondaries": 1,
    "ipv6/conf/all/forwarding": 0,
    "ipv6/conf/default/accept_ra": 0,
    "ipv6/conf/default/accept_dad": 0,
}


def subnet_tag(cidr: object) -> str:
    """Named after the subnet itself, so that it stays the same whatever others come and go."""
    return "net-" + re.sub(r"[:/]", "-", str(cidr))


def _mark(folder: Path) -> str:
    return f"--dhcp-leasefile={folder / LEASES}"


def _launch(
    folder: Path,
    cidrs: Sequence[str],
    domain: str,
    mtu: int,
    tells_ipxe_apart: bool,
    pools: Sequence[tuple[str, str, str]] = (),
) -> Launch:
    """Each of `pools` is a subnet with a first and a last address."""
    conf = cfg.CONF
    lease = "infinite" if conf.dhcp_lease_duration < 0 else f"{conf.dhcp_lease_duration}s"
    # Not authoritative: that would refuse a client that chose the segment's other server.
    command = [
        "--pid-file=",
        "--no-hosts",
        "--local-service",
        "--dhcp-ignore-clid",
        "--dhcp-ignore-names",
        # Or one that outlived its agent would refuse the new guests of its successor, which has its address.
        *([] if pools else ["--dhcp-ignore=tag:!known,tag:!dhcpv6"]),
        f"--dhcp-lease-max={_MOST_LEASES}",
        f"--dhcp-hostsfile={folder / HOSTS}",
        f"--dhcp-optsfile={folder / OPTIONS}",
        f"--addn-hosts={folder / NAMES}",
        _mark(folder),
        *([f"--domain={checked(_DOMAIN, domain)}"] if domain else []),
        *(f"--server={server}" for server in conf.dnsmasq_dns_servers),
    ]
    if not conf.dnsmasq_local_resolv:
        command.append("--no-resolv")
    if conf.dhcp_broadcast_reply:
        command.append("--dhcp-broadcast")
    for cidr in (ip_network(checked(ADDRESS, text)) for text in cidrs):
        size = cidr.netmask if cidr.version == 4 else cidr.prefixlen
        command.append(f"--dhcp-range=set:{subnet_tag(cidr)},{cidr.network_address},static,{size},{lease}")
    for text, start, end in pools:
        cidr, seconds = IPv4Network(text), _POOL_LEASE if conf.dhcp_lease_duration < 0 else lease
        span = f"{IPv4Address(start)},{IPv4Address(end)},{cidr.netmask}"
        command.append(f"--dhcp-range=set:{subnet_tag(cidr)},{span},{seconds}")
    own = own_settings(folder.name)
    newer = [
        f"--dhcp-option-force=option:mtu,{int(mtu)}",
        f"--tag-if=set:{MTU_IS_FORCED}",
        "--dhcp-match=set:ipxe,175",
        "--dhcp-userclass=set:ipxe6,iPXE",
        "--domain-needed",
        # dnsmasq takes only one.
        *([] if own.has_servers_file else [f"--servers-file={folder / LOCAL_NAMES}"]),
    ]
    released = None if tells_ipxe_apart else released_arguments()
    return Launch(own.arguments + command + newer, own.text, own.log, released and released + command)


DNSMASQ = Program("dnsmasq", "dnsmasq-base", LEASES, _mark, _launch)
KIND = Kind(
    names.DHCP_NAMESPACE,
    FOLDER,
    _SYSCTLS,
    re.compile(links.INNER_DEVICE),
    lambda namespace, device: "dh" + names.digest(namespace.removeprefix(names.DHCP_NAMESPACE), 10),
    (DNSMASQ,),
    guards.FOR_DHCP,
)
namespace_name = KIND.name_of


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
                    sender.sendto(message, (_ALL_SERVERS, 547, 0, socket.if_nametoindex(links.INNER_DEVICE)))


@default.entrypoint
def open_dhcpv6_watch(segment_id: str) -> None:
    """A socket that gets a copy of each UDP packet for DHCPv6 servers, once the guard has let it in."""
    with (
        netns.own(namespace_name(segment_id)),
        socket.socket(socket.AF_INET6, socket.SOCK_RAW, socket.IPPROTO_UDP) as watch,
    ):
        watch.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_CHECKSUM, _CHECKSUM_OFFSET)
        watch.bind((_ALL_SERVERS, 0, 0, socket.if_nametoindex(links.INNER_DEVICE)))
        handover.send([watch])


@default.entrypoint
def mac_of_neighbour(segment_id: str, address: str) -> str | None:
    with netns.own(namespace_name(segment_id)) as ip:
        found = ip.neigh("dump", family=socket.AF_INET6, dst=checked(ADDRESS, address))
        return next((entry.get("lladdr") for entry in found), None)
