"""dnsmasq's lease file, and the messages that make it give a lease up. Pure."""

import re
import socket
import struct
import time
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence, Set
from ipaddress import ip_address, ip_interface
from typing import NamedTuple

from dpagent.dhcp import dhcpv6

_NEVER_EXPIRES = "0"
_EXPIRY = re.compile("[0-9]{1,11}")
_SHORTEST_LEASE = 120
_MOST_SOUGHT = 20
_DHCP_MAGIC = bytes([99, 130, 83, 99])


class Lease(NamedTuple):
    expiry: str
    # The MAC for IPv4, the IAID for IPv6.
    holder: str
    address: str
    name: str
    client_id: str

    @property
    def is_ipv6(self) -> bool:
        return ":" in self.address

    @property
    def end(self) -> str | None:
        seconds = int(self.expiry)
        return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(seconds)) if seconds else None

    def has_ended(self, now: float) -> bool:
        return 0 < int(self.expiry) <= now


class LeaseFile(NamedTuple):
    leases: list[Lease]
    server_duid: str | None


def _lease(expiry: str, holder: str, address: str, name: str, client_id: str) -> Lease:
    if ":" not in address:
        # It checks as strictly as ipaddress, in a tenth of the time.
        socket.inet_pton(socket.AF_INET, address)
        return Lease(expiry, holder, address, name, client_id)
    if int(holder) >= 2**32 or not _octets(client_id):
        raise ValueError(holder)
    return Lease(expiry, holder, str(ip_address(address)), name, client_id)


def _lines_about(text: str, addresses: Sequence[str]) -> Iterator[str]:
    ipv6 = [address for address in addresses if ":" in address]
    # The C library writes some addresses otherwise than Python does.
    spellings = (socket.inet_ntop(socket.AF_INET6, ip_address(address).packed) for address in ipv6)
    for word in dict.fromkeys([*(f" {each} " for each in (*addresses, *spellings)), *(ipv6 and ["duid "])]):
        end = 0
        while (found := text.find(word, end)) >= 0:
            end = text.find("\n", found) + 1 or len(text)
            yield text[text.rfind("\n", 0, found) + 1 : end]


def parse(text: str, addresses: Sequence[str] | None = None) -> LeaseFile:
    """Lines that make no sense are left out: dnsmasq rewrites the file in place, and may be at it.

    If only some addresses matter, other leases may be left out too: looking for a few costs far less.
    """
    leases, duid = [], None
    is_search = addresses is not None and len(addresses) <= _MOST_SOUGHT
    for fields in map(str.split, _lines_about(text, addresses or ()) if is_search else text.splitlines()):
        try:
            if len(fields) == len(Lease._fields) and _EXPIRY.fullmatch(fields[0]):
                leases.append(_lease(*fields))
            elif len(fields) == 2 and fields[0] == "duid" and _octets(fields[1]):
                duid = fields[1]
        except (ValueError, OSError):
            continue
    return LeaseFile(leases, duid)


def still_in(text: str, leases: Sequence[Lease]) -> list[Lease]:
    found = parse(text, [lease.address for lease in leases]).leases
    held = {(lease.holder, lease.address) for lease in found}
    return [lease for lease in leases if (lease.holder, lease.address) in held]


def stale(
    leases: Iterable[Lease],
    owners: Mapping[str, str],
    earlier_owners: Mapping[str, str],
    is_pooled: Callable[[Lease], bool] = lambda lease: False,
) -> list[Lease]:
    """Leases that would keep an address from its owner. An IPv6 one names no MAC, so its history tells."""

    def holder(lease: Lease) -> str | None:
        return earlier_owners.get(lease.address, owners.get(lease.address)) if lease.is_ipv6 else lease.holder

    def is_valid(lease: Lease) -> bool:
        if lease.address in owners:
            return owners[lease.address] == holder(lease)
        # A former port's lease would keep its name in DNS.
        return is_pooled(lease) and earlier_owners.get(lease.address) != lease.holder

    return [lease for lease in leases if not is_valid(lease)]


def seeded(
    file: LeaseFile,
    owners: Mapping[str, str],
    earlier_owners: Mapping[str, str],
    now: int,
    seconds: int,
    is_pooled: Callable[[Lease], bool] = lambda lease: False,
) -> str:
    """The file to start with. Every IPv4 client gets a lease, or its renewal would be refused as unknown."""
    dropped = set(stale(file.leases, owners, earlier_owners, is_pooled))
    kept = [each for each in file.leases if each not in dropped and not each.has_ended(now)]
    end = _NEVER_EXPIRES if seconds < 0 else str(now + max(seconds, _SHORTEST_LEASE))
    ipv4 = {
        address: Lease(end, mac, address, "*", "*") for address, mac in owners.items() if ":" not in address
    }
    ipv4 |= {lease.address: lease for lease in kept if not lease.is_ipv6}
    lines = list(map(" ".join, ipv4.values()))
    if file.server_duid:
        lines += [f"duid {file.server_duid}", *(" ".join(lease) for lease in kept if lease.is_ipv6)]
    return "".join(f"{line}\n" for line in lines)


def outgrown(leases: Iterable[Lease], addresses: Container[str], duid: bytes, iaids: Set[int]) -> list[Lease]:
    """A port's leases that keep its addresses from a client that has this identity now."""
    return [
        lease
        for lease in leases
        if lease.is_ipv6 and lease.address in addresses
        if _octets(lease.client_id) != duid or int(lease.holder) not in iaids
    ]


def release(
    lease: Lease, server_addresses: Iterable[str], server_duid: str | None
) -> tuple[str, bytes] | None:
    """The server's address on the lease's subnet, and the message that the client would send to it."""
    address = ip_address(lease.address)
    server = next((own.ip for own in map(ip_interface, server_addresses) if address in own.network), None)
    try:
        if server and not lease.is_ipv6:
            head = struct.pack("!4B8x4s12x16s192x", 1, 1, 6, 0, address.packed, _octets(lease.holder))
            return str(server), head + _DHCP_MAGIC + bytes([53, 1, 7, 54, 4]) + server.packed + b"\xff"
        if server and server_duid:
            identities = _octets(lease.client_id), _octets(server_duid)
            return str(server), dhcpv6.release(*identities, int(lease.holder), address.packed)
    except (ValueError, struct.error):
        pass
    return None


def _octets(text: str) -> bytes:
    return bytes.fromhex(text.replace(":", ""))
