"""dnsmasq's lease file, and the messages that make it give a lease up. Pure."""

import contextlib
import struct
from collections.abc import Iterable, Mapping
from ipaddress import ip_address, ip_interface
from typing import NamedTuple

_NEVER_EXPIRES = "0"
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


class LeaseFile(NamedTuple):
    leases: list[Lease]
    server_duid: str | None


def parse(text: str) -> LeaseFile:
    """Lines that make no sense are left out: dnsmasq rewrites the file in place, and may be at it."""
    leases, duid = [], None
    for fields in map(str.split, text.splitlines()):
        with contextlib.suppress(ValueError):
            if len(fields) == 2 and fields[0] == "duid" and _octets(fields[1]):
                duid = fields[1]
            elif len(fields) == len(Lease._fields) and fields[0].isdigit():
                lease = Lease(*fields)._replace(address=str(ip_address(fields[2])))
                if not lease.is_ipv6 or (int(lease.holder) < 2**32 and _octets(lease.client_id)):
                    leases.append(lease)
    return LeaseFile(leases, duid)


def stale(
    leases: Iterable[Lease], owners: Mapping[str, str], earlier_owners: Mapping[str, str]
) -> list[Lease]:
    """Leases that would keep an address from its owner. An IPv6 one names no MAC, so its history tells."""

    def holder(lease: Lease) -> str | None:
        return earlier_owners.get(lease.address, owners.get(lease.address)) if lease.is_ipv6 else lease.holder

    return [
        lease for lease in leases if lease.address not in owners or owners[lease.address] != holder(lease)
    ]


def seeded(file: LeaseFile, owners: Mapping[str, str], earlier_owners: Mapping[str, str]) -> str:
    """The file to start with. Every IPv4 client gets a lease, or its renewal would be refused as unknown."""
    lines = [f"{_NEVER_EXPIRES} {mac} {address} * *" for address, mac in owners.items() if ":" not in address]
    if file.server_duid:
        ipv6 = [lease for lease in file.leases if lease.is_ipv6]
        dropped = set(stale(ipv6, owners, earlier_owners))
        lines.append(f"duid {file.server_duid}")
        lines += [" ".join(lease._replace(expiry=_NEVER_EXPIRES)) for lease in ipv6 if lease not in dropped]
    return "".join(f"{line}\n" for line in lines)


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
            association = struct.pack("!I8x", int(lease.holder)) + _option6(5, address.packed + bytes(8))
            identities = _option6(1, _octets(lease.client_id)) + _option6(2, _octets(server_duid))
            return str(server), bytes([8, 0, 0, 1]) + identities + _option6(3, association)
    except (ValueError, struct.error):
        pass
    return None


def _octets(text: str) -> bytes:
    return bytes.fromhex(text.replace(":", ""))


def _option6(code: int, body: bytes) -> bytes:
    return struct.pack("!HH", code, len(body)) + body
