"""Matches, in one canonical encoding whether we built them or the switch dumped them."""

import functools
import struct
from collections.abc import Iterable
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network
from typing import NamedTuple

from os_ken.lib import type_desc
from os_ken.ofproto import ofproto_v1_4 as ofp
from os_ken.ofproto import oxm_fields

from dpagent.model.resources import Addresses

# The tuple that opened a connection, which OVS has and os-ken doesn't list.
ofp.oxm_types += [
    oxm_fields.NiciraExtended1("ct_nw_proto", 119, type_desc.Int1),
    oxm_fields.NiciraExtended1("ct_ipv4_src", 120, type_desc.IPv4Addr),
    oxm_fields.NiciraExtended1("ct_ipv4_dst", 121, type_desc.IPv4Addr),
    oxm_fields.NiciraExtended1("ct_ipv6_src", 122, type_desc.IPv6Addr),
    oxm_fields.NiciraExtended1("ct_ipv6_dst", 123, type_desc.IPv6Addr),
    oxm_fields.NiciraExtended1("ct_tp_src", 124, type_desc.Int2),
    oxm_fields.NiciraExtended1("ct_tp_dst", 125, type_desc.Int2),
]
oxm_fields.generate(ofp.__name__)

_FIELDS: dict[str, tuple[int, int]] = {each.name: (each.oxm_type, each.type.size) for each in ofp.oxm_types}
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


def match(*bits: Bits, **fields: FieldValue) -> bytes:
    entries = [_entry(name, value) for name, value in fields.items()]
    if bits:
        entries += _register_entries(bits)
    return _in_order(entries)


def canonical(encoded: bytes) -> bytes:
    entries, start = [], 0
    while start < len(encoded):
        end = start + _HEADER.size + encoded[start + 3]
        entries.append(encoded[start:end])
        start = end
    return _in_order(entries)


def _in_order(entries: Iterable[bytes]) -> bytes:
    # Standard fields (class 0x8000) go first: they are the prerequisites of the others.
    ordered = sorted(filter(None, entries))
    return b"".join([e for e in ordered if e[0] >= 0x80] + [e for e in ordered if e[0] < 0x80])


@functools.lru_cache(maxsize=256)
def _register_entries(bits: tuple[Bits, ...]) -> tuple[bytes, ...]:
    merged: dict[str, Masked] = {}
    for (name, offset, width), value in bits:
        earlier = merged.get(name, Masked(0, 0))
        merged[name] = Masked(earlier.value | value << offset, earlier.mask | (1 << width) - 1 << offset)
    return tuple(_entry(name, masked) for name, masked in merged.items())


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
        return _HEADER.pack(kind << 9 | size) + number.to_bytes(size)
    if not mask:
        return b""
    return (
        _HEADER.pack(kind << 9 | _HAS_MASK | size * 2) + (number & mask).to_bytes(size) + mask.to_bytes(size)
    )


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
