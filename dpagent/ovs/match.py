"""Matches, in one canonical encoding whether we built them or the switch dumped them."""

import bisect
import functools
import struct
from collections.abc import Iterable
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network
from typing import NamedTuple

from dpagent.model.resources import Addresses
from dpagent.ovs.codec import ofp

_FIELDS: dict[str, tuple[int, int]] = {each.name: (each.oxm_type, each.type.size) for each in ofp.oxm_types}
# The tuple that opened a connection, which OVS has and os-ken doesn't list. They are NXM_NX fields from 119.
_CT = {"nw_proto": 1, "ipv4_src": 4, "ipv4_dst": 4, "ipv6_src": 16, "ipv6_dst": 16, "tp_src": 2, "tp_dst": 2}
_FIELDS |= {f"ct_{name}": (1 << 7 | at, size) for at, (name, size) in enumerate(_CT.items(), 119)}
_HEADER = struct.Struct("!I")
_HAS_MASK = 0x100


class Masked(NamedTuple):
    value: int
    mask: int


class Bits(NamedTuple):
    """A value in some bits of a register. The same object is matched and loaded."""

    register: "Register"
    value: int


class Register(NamedTuple):
    """A run of bits in one of the switch's fields."""

    field: str
    offset: int
    width: int

    def holds(self, value: int) -> Bits:
        if not 0 <= value < 1 << self.width:
            raise ValueError(f"{value} does not fit {self}")
        return Bits(self, value)


# A string is a MAC address.
FieldValue = int | str | Masked | Addresses

UNTAGGED = ofp.OFPVID_NONE


def tagged(vlan: int) -> int:
    return int(ofp.OFPVID_PRESENT) | vlan


def field_bits(name: str) -> int:
    return _FIELDS[name][1] * 8


def field_header(name: str) -> bytes:
    kind, size = _FIELDS[name]
    return _HEADER.pack(kind << 9 | size)


def match(*bits: Bits, **fields: FieldValue) -> bytes:
    entries = list(map(_entry, fields, fields.values()))
    if bits:
        entries += _register_entries(bits)
    return _in_order(entries)


def _entries(encoded: bytes) -> list[bytes]:
    entries, start = [], 0
    while start < len(encoded):
        end = start + _HEADER.size + encoded[start + 3]
        entries.append(encoded[start:end])
        start = end
    return entries


def canonical(encoded: bytes) -> bytes:
    return _in_order(_entries(encoded))


def value_in(encoded: bytes, name: str) -> int:
    """A packet-in leaves out the fields that are 0."""
    header = field_header(name)
    return next(
        (int.from_bytes(each[len(header) :]) for each in _entries(encoded) if each.startswith(header)), 0
    )


def _in_order(entries: Iterable[bytes]) -> bytes:
    # Standard fields (class 0x8000) go first: they are the prerequisites of the others.
    ordered = sorted(entries)
    standard = bisect.bisect(ordered, b"\x80")
    return b"".join(ordered[standard:] + ordered[:standard])


@functools.lru_cache(maxsize=256)
def _register_entries(bits: tuple[Bits, ...]) -> tuple[bytes, ...]:
    merged: dict[str, Masked] = {}
    for (name, offset, width), value in bits:
        earlier = merged.get(name, Masked(0, 0))
        merged[name] = Masked(earlier.value | value << offset, earlier.mask | (1 << width) - 1 << offset)
    return tuple(_entry(name, masked) for name, masked in merged.items())


@functools.lru_cache(maxsize=1024)
def _entry(name: str, value: FieldValue) -> bytes:
    kind, size = _FIELDS[name]
    everything = (1 << size * 8) - 1
    if isinstance(value, int | IPv4Address | IPv6Address):
        number, mask = int(value), everything
    elif isinstance(value, str):
        number, mask = int(value.replace(":", ""), 16), everything
    elif isinstance(value, IPv4Network | IPv6Network):
        number, mask = int(value.network_address), int(value.netmask)
    else:
        number, mask = value
    if mask == everything:
        return field_header(name) + number.to_bytes(size)
    header = _HEADER.pack(kind << 9 | _HAS_MASK | size * 2)
    return header + (number & mask).to_bytes(size) + mask.to_bytes(size) if mask else b""


def masked_range(low: int, high: int, width: int = 16) -> list[Masked]:
    """The fewest prefixes that cover exactly low..high."""
    prefixes = []
    while low <= high:
        size = low & -low or 1 << width
        while low + size - 1 > high:
            size >>= 1
        prefixes.append(Masked(low, (1 << width) - size))
        low += size
    return prefixes
