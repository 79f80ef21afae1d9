"""The header fields that an extension may name, and checking the values that it gives them."""

import ipaddress
from collections.abc import Mapping
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network
from types import MappingProxyType
from typing import NamedTuple

from dpagent.common.text import quote, suggestion
from dpagent.extensions.flows import FlowError
from dpagent.ovs.match import Masked, masked_range

_Needs = Mapping[str, tuple[int, ...]]
_IP: _Needs = {"eth_type": (0x0800, 0x86DD)}
_IPV4: _Needs = {"eth_type": (0x0800,)}
_IPV6: _Needs = {"eth_type": (0x86DD,)}
_ARP: _Needs = {"eth_type": (0x0806,)}


class Field(NamedTuple):
    width: int
    needs: _Needs = MappingProxyType({})
    takes_mask: bool = False
    is_writable: bool = False
    # What OVS calls it in a move.
    in_moves: str | None = None


def _header(name: str, width: int, needs: _Needs, takes_mask: bool = True) -> tuple[str, Field]:
    return name, Field(width, needs, takes_mask, True, None if name.startswith("sctp") else f"{name}_nxm")


FIELDS: dict[str, Field] = dict(
    [
        ("in_port", Field(16)),
        ("eth_type", Field(16)),
        *(_header(f"eth_{end}", 48, {}) for end in ("src", "dst")),
        ("ip_proto", Field(8, _IP)),
        ("ip_dscp", Field(6, _IP, is_writable=True)),
        ("ip_frag", Field(2, _IP, takes_mask=True)),
        *(_header(f"ipv4_{end}", 32, _IPV4) for end in ("src", "dst")),
        *(_header(f"ipv6_{end}", 128, _IPV6) for end in ("src", "dst")),
        *(
            _header(f"{protocol}_{end}", 16, {**_IP, "ip_proto": (number,)})
            for protocol, number in (("tcp", 6), ("udp", 17), ("sctp", 132))
            for end in ("src", "dst")
        ),
        *((f"icmpv4_{part}", Field(8, {**_IPV4, "ip_proto": (1,)})) for part in ("type", "code")),
        *((f"icmpv6_{part}", Field(8, {**_IPV6, "ip_proto": (58,)})) for part in ("type", "code")),
        ("arp_op", Field(8, _ARP, is_writable=True)),
        *(_header(f"arp_{end}pa", 32, _ARP) for end in "st"),
        *(_header(f"arp_{end}ha", 48, _ARP) for end in "st"),
        _header("tunnel_id", 64, {}),
        ("tun_ipv4_src", Field(32, takes_mask=True, in_moves="tun_ipv4_src")),
        ("tun_ipv4_dst", Field(32, {}, True, True, "tun_ipv4_dst")),
        ("tun_ipv6_src", Field(128, takes_mask=True, in_moves="tun_ipv6_src")),
        ("tun_ipv6_dst", Field(128, {}, True, True, "tun_ipv6_dst")),
        ("ct_state", Field(8, takes_mask=True)),
        ("vlan", Field(12)),
        ("port", Field(16)),
        ("local_vlan", Field(12)),
        ("is_copy", Field(1)),
    ]
)


def field_named(name: object) -> Field:
    if not isinstance(name, str) or name not in FIELDS:
        hint = suggestion(str(name), FIELDS, "the API reference lists them")
        raise FlowError(f"{quote(name)} is not a field; {hint}")
    return FIELDS[name]


def check_needs(name: str, match: Mapping[object, object]) -> None:
    """The switch refuses a field of a protocol that the match does not select."""
    for other, allowed in FIELDS[name].needs.items():
        if match.get(other) not in allowed:
            numbers = " or ".join(f"{each:#06x}" if other == "eth_type" else str(each) for each in allowed)
            raise FlowError(f"{name} needs {other} {numbers} in the match")


def number(name: str, width: int, value: object) -> int:
    """An integer, or a MAC or IP address as one."""
    given = value
    try:
        if isinstance(value, str) and width == 48 and len(value) == 17:
            value = int.from_bytes(bytes.fromhex(value.replace(":", "")))
        elif isinstance(value, str) and width in (32, 128):
            value = ipaddress.ip_address(value)
    except ValueError:
        pass
    if isinstance(value, IPv4Address | IPv6Address) and value.max_prefixlen == width:
        return int(value)
    if isinstance(value, int) and 0 <= value < 1 << width:
        return int(value)
    raise FlowError(f"{name} can't be {quote(given)}: it holds {width} bits")


def alternatives(name: str, field: Field, value: object) -> list[int | Masked]:
    """The values of the flows that together match `value`."""
    width = field.width
    if isinstance(value, str) and "/" in value and width in (32, 128):
        try:
            value = ipaddress.ip_network(value, strict=False)
        except ValueError:
            raise FlowError(f"{name} can't be {quote(value)}: it is not a prefix") from None
    if not isinstance(value, IPv4Network | IPv6Network | tuple | range):
        return [number(name, width, value)]
    if not field.takes_mask:
        raise FlowError(f"{name} takes one value, not {quote(value)}")
    if isinstance(value, range):
        if not value or value.step != 1:
            raise FlowError(f"{name} can't be {quote(value)}: it must be an unbroken run of numbers")
        return list(masked_range(number(name, width, value[0]), number(name, width, value[-1]), width))
    pair = value if isinstance(value, tuple) else (value.network_address, value.netmask)
    if len(pair) != 2:
        raise FlowError(f"{name} can't be {quote(value)}: a pair holds a value and a mask")
    return [Masked(*(number(name, width, each) for each in pair))]
