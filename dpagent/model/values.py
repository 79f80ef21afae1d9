"""Turning one piece of text into one value. A ValueError's message follows the quoted text."""

import functools
import ipaddress
import re
from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum
from typing import TypeVar

from dpagent.common.text import suggestion
from dpagent.model.resources import Address, Prefix

_Keyword = TypeVar("_Keyword", bound=StrEnum)

ID = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,63}")
NUMBER = re.compile(r"\+?[0-9]{1,20}|0[xX][0-9a-fA-F]{1,16}")
_MAC_OCTETS = re.compile(r"[0-9a-f]{1,2}([:-])(?:[0-9a-f]{1,2}\1){4}[0-9a-f]{1,2}")
_MAC_DIGITS = re.compile(r"[0-9a-f]{4}([.-]?)[0-9a-f]{4}\1[0-9a-f]{4}|[0-9a-f]{6}-[0-9a-f]{6}")
_DNS_LABEL = re.compile(r"[a-z0-9](?:[a-z0-9-]{0,61}[a-z0-9])?")
BOOLEANS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "0"), False)
# Leaves room for a 63-character host name in front, within DNS's 253.
_LONGEST_DOMAIN = 189
# The same few come again and again from Neutron, and are slow to convert.
_remembered = functools.lru_cache(maxsize=8192)


def identifier(text: str) -> str:
    if not ID.fullmatch(text):
        raise ValueError(
            "is not a valid id; use 1 to 64 letters, digits, '-', '_' or '.', starting with a letter or digit"
        )
    return text


def printable(text: str) -> str:
    if not text.isprintable():
        raise ValueError("holds a line break or another control character; remove it")
    return text


def boolean(text: str) -> bool:
    try:
        return BOOLEANS[text.strip().lower()]
    except KeyError:
        raise ValueError("is neither true nor false") from None


@dataclass(frozen=True)
class Number:
    lowest: int
    highest: int

    def __call__(self, text: str) -> int:
        text = text.strip()
        if NUMBER.fullmatch(text):
            value = int(text, 16 if "x" in text.lower() else 10)
            if self.lowest <= value <= self.highest:
                return value
        raise ValueError(f"is not a whole number from {self.lowest} to {self.highest}")


def number(lowest: int, highest: int) -> Callable[[str], int]:
    return Number(lowest, highest)


@dataclass(frozen=True)
class OneOf:
    words: tuple[str, ...]

    def __call__(self, text: str) -> str:
        if (word := text.strip().lower()) not in self.words:
            hint = suggestion(word, self.words, "")
            raise ValueError(f"is not one of {', '.join(self.words)}" + (hint and f"; {hint}"))
        return word


def port_range(text: str) -> range:
    try:
        low, high = (number(1, 65535)(end) for end in (re.split("[:-]", text) * 2)[:2])
        if low <= high and len(re.findall("[:-]", text)) < 2:
            return range(low, high + 1)
    except ValueError:
        pass
    raise ValueError("is not a port from 1 to 65535, or a range of them such as 8000:8099")


def keyword(kind: type[_Keyword]) -> Callable[[str], _Keyword]:
    one_of = OneOf(tuple(member.value for member in kind))
    return lambda text: kind(one_of(text))


def mac(text: str) -> str:
    text = text.strip().lower()
    if match := _MAC_OCTETS.fullmatch(text):
        octets = bytes(int(octet, 16) for octet in text.split(match[1]))
    elif _MAC_DIGITS.fullmatch(text):
        octets = bytes.fromhex(re.sub(r"[.-]", "", text))
    else:
        raise ValueError("is not a MAC address; write it like fa:16:3e:00:00:01")
    if octets[0] & 1 or not any(octets):
        raise ValueError("is not a unicast MAC address; the first octet must be even, and not all may be 0")
    return octets.hex(":")


@_remembered
def address(text: str) -> Address:
    try:
        # ipaddress takes any text after a '%' as an IPv6 zone.
        if "%" not in text:
            return ipaddress.ip_address(text.strip())
    except ValueError:
        pass
    raise ValueError("is not an IP address; write it like 192.0.2.1 or 2001:db8::1")


def unicast_address(text: str) -> Address:
    value = address(text)
    if value.is_multicast or value.is_unspecified:
        raise ValueError("is not a unicast address")
    return value


@_remembered
def prefix(text: str) -> Prefix:
    """An address or a CIDR. Host bits are dropped."""
    try:
        if "%" not in text:
            return ipaddress.ip_network(text.strip(), strict=False)
    except ValueError:
        pass
    raise ValueError("is not an address or a CIDR; write it like 192.0.2.0/24 or 2001:db8::/64")


def cidr(text: str) -> Prefix:
    """A CIDR written in full, where host bits point to a typing error."""
    value = prefix(text)
    first, slash, _ = text.partition("/")
    if not slash:
        raise ValueError("has no prefix length; write it like 192.0.2.0/24")
    if address(first) != value.network_address:
        raise ValueError(f"has host bits set; did you mean {value}?")
    return value


def dns_name(text: str) -> str:
    name = text.strip().lower().removesuffix(".")
    labels = name.split(".")
    if len(name) > _LONGEST_DOMAIN or not all(map(_DNS_LABEL.fullmatch, labels)):
        raise ValueError(
            f"is not a DNS name; use up to {_LONGEST_DOMAIN} characters, "
            "in labels of 1 to 63 letters, digits and inner hyphens"
        )
    if len(labels) > 1 and labels[-1].isdigit():
        raise ValueError("is not a DNS name; its last label is a number")
    return name


def dns_domain(text: str) -> str:
    name = dns_name(text)
    if name.isdigit():
        raise ValueError("is not a DNS domain; it is a number")
    return name
