"""A port's extra DHCP options, parsed into typed values so that no text can pass as configuration."""

import contextlib
import re
from collections.abc import Callable
from typing import NamedTuple

from dpagent.common.text import quote, suggestion
from dpagent.model import values
from dpagent.model.resources import Address, DhcpOption, Prefix

LONGEST_VALUE = 255
# Ironic sets it. It is accepted, but clients are told apart by their MACs, which port security vouches for.
CLIENT_ID = 61
# The server sets these for a client that is iPXE. No other tag may be named, as it might be another port's.
_CONDITION = re.compile(r"tag:!?ipxe6?")


class DomainName(str):
    """Sent in DNS's wire form, unlike other text."""


Item = Address | Prefix | int | bytes | str
_Parser = Callable[[str, int], tuple[Item, ...]]


class ParsedOption(NamedTuple):
    code: int
    items: tuple[Item, ...]
    # Which clients get it, such as "tag:!ipxe".
    conditions: tuple[str, ...] = ()


class BadOption(ValueError):
    def __init__(self, field: str, text: str, fault: object) -> None:
        super().__init__(f"{field} {quote(text)} {fault}")
        self.field = field


def _text(value: str, version: int) -> tuple[Item, ...]:
    return (value,)


def _addresses(value: str, version: int) -> tuple[Item, ...]:
    with contextlib.suppress(ValueError):
        addresses = tuple(values.address(item.strip(" []")) for item in value.split(","))
        if all(address.version == version for address in addresses):
            return addresses
    raise ValueError(f"is not a list of IPv{version} addresses, separated by commas")


def _domains(value: str, version: int) -> tuple[Item, ...]:
    return tuple(DomainName(values.dns_domain(item)) for item in value.split(","))


def _routes(value: str, version: int) -> tuple[Item, ...]:
    parts = value.split(",")
    with contextlib.suppress(ValueError):
        pairs = [
            (values.cidr(to), values.address(via)) for to, via in zip(parts[::2], parts[1::2], strict=True)
        ]
        if all(to.version == via.version == 4 for to, via in pairs):
            return tuple(item for pair in pairs for item in pair)
    raise ValueError("is not a list of routes; write it like 198.51.100.0/24,192.0.2.1")


def _unsigned(bits: int) -> _Parser:
    return lambda value, version: (values.number(0, 2**bits - 1)(value),)


def _signed(value: str, version: int) -> tuple[Item, ...]:
    seconds = values.number(0, 2**31 - 1)(value.removeprefix("-"))
    return ((-seconds if value.startswith("-") else seconds).to_bytes(4, signed=True),)


def _seconds_or_any(value: str, version: int) -> tuple[Item, ...]:
    """Four bytes, also for a dnsmasq that does not know the option."""
    return tuple(each.to_bytes(4) if isinstance(each, int) else each for each in _by_its_form(value, version))


def _by_its_form(value: str, version: int) -> tuple[Item, ...]:
    """For a code of no known type: addresses, colon-separated bytes or a number, else text."""
    with contextlib.suppress(ValueError):
        return _addresses(value, version)
    if re.fullmatch(r"[0-9a-fA-F]{2}(:[0-9a-fA-F]{2})+", value):
        return (bytes.fromhex(value.replace(":", "")),)
    if re.fullmatch(r"0|[1-9][0-9]{0,8}", value):
        return (int(value),)
    return (value,)


# The names are dnsmasq's, which Neutron's API passes on.
_KNOWN: dict[int, dict[str, tuple[int, _Parser]]] = {
    4: {
        "netmask": (1, _addresses),
        "time-offset": (2, _signed),
        "router": (3, _addresses),
        "dns-server": (6, _addresses),
        "log-server": (7, _addresses),
        "lpr-server": (9, _addresses),
        "hostname": (12, _text),
        "boot-file-size": (13, _unsigned(16)),
        "domain-name": (15, _text),
        "swap-server": (16, _addresses),
        "root-path": (17, _text),
        "extension-path": (18, _text),
        "ip-forward-enable": (19, _unsigned(1)),
        "non-local-source-routing": (20, _by_its_form),
        "policy-filter": (21, _by_its_form),
        "max-datagram-reassembly": (22, _by_its_form),
        "default-ttl": (23, _unsigned(8)),
        "mtu": (26, _unsigned(16)),
        "all-subnets-local": (27, _by_its_form),
        "broadcast": (28, _addresses),
        "router-discovery": (31, _by_its_form),
        "router-solicitation": (32, _by_its_form),
        "static-route": (33, _addresses),
        "trailer-encapsulation": (34, _by_its_form),
        "arp-timeout": (35, _by_its_form),
        "ethernet-encap": (36, _by_its_form),
        "tcp-ttl": (37, _by_its_form),
        "tcp-keepalive": (38, _by_its_form),
        "nis-domain": (40, _text),
        "nis-server": (41, _addresses),
        "ntp-server": (42, _addresses),
        "netbios-ns": (44, _addresses),
        "netbios-dd": (45, _addresses),
        "netbios-nodetype": (46, _unsigned(8)),
        "netbios-scope": (47, _text),
        "x-windows-fs": (48, _by_its_form),
        "x-windows-dm": (49, _by_its_form),
        "t1": (58, _unsigned(31)),
        "t2": (59, _unsigned(31)),
        "vendor-class": (60, _text),
        "client-id": (CLIENT_ID, _text),
        "nis+-domain": (64, _by_its_form),
        "nis+-server": (65, _by_its_form),
        "tftp-server": (66, _text),
        "bootfile-name": (67, _text),
        "mobile-ip-home": (68, _by_its_form),
        "smtp-server": (69, _addresses),
        "pop3-server": (70, _addresses),
        "nntp-server": (71, _by_its_form),
        "irc-server": (74, _by_its_form),
        "user-class": (77, _by_its_form),
        "client-arch": (93, _by_its_form),
        "client-interface-id": (94, _by_its_form),
        "client-machine-id": (97, _by_its_form),
        "posix-timezone": (100, _text),
        "tzdb-timezone": (101, _text),
        "ipv6-only": (108, _seconds_or_any),
        "domain-search": (119, _domains),
        "sip-server": (120, _by_its_form),
        "classless-static-route": (121, _routes),
        "vendor-id-encap": (125, _by_its_form),
        "tftp-server-address": (150, _addresses),
        "path-prefix": (210, _text),
        "ms-classless-static-route": (249, _routes),
        "wpad": (252, _text),
        "server-ip-address": (255, _addresses),
    },
    6: {
        "sip-server-domain": (21, _domains),
        "sip-server": (22, _addresses),
        "dns-server": (23, _addresses),
        "domain-search": (24, _domains),
        "nis-server": (27, _addresses),
        "nis+-server": (28, _by_its_form),
        "nis-domain": (29, _by_its_form),
        "nis+-domain": (30, _by_its_form),
        "sntp-server": (31, _addresses),
        "information-refresh-time": (32, _unsigned(31)),
        "posix-timezone": (41, _text),
        "tzdb-timezone": (42, _text),
        "ntp-server": (56, _addresses),
        "bootfile-url": (59, _text),
        "bootfile-param": (60, _text),
    },
}
_PARSERS = {version: dict(known.values()) for version, known in _KNOWN.items()}
# The protocol's own machinery: message type, identifiers, lease times.
_RESERVED = {4: {*range(50, 58), 81, 82}, 6: {*range(1, 15), 39}}
_HIGHEST_CODE = {4: 255, 6: 65535}


def parse(option: DhcpOption) -> ParsedOption:
    version, text = option.ip_version, option.opt_value
    *conditions, name = (part.strip() for part in option.opt_name.lower().split(","))
    try:
        values.printable(option.opt_name)
        if not all(map(_CONDITION.fullmatch, conditions)):
            raise ValueError(
                f"is not a DHCPv{version} option; only the tags ipxe and ipxe6 may come before one"
            )
        code = _code(name.removeprefix("option6:" if version == 6 else "option:"), version)
    except ValueError as error:
        raise BadOption("opt_name", option.opt_name, error) from None
    try:
        parser = _PARSERS[version].get(code, _by_its_form)
        items = parser(values.printable(text), version) if text else ()
        if len(text.encode()) > LONGEST_VALUE:
            raise ValueError(f"is longer than the limit of {LONGEST_VALUE} bytes")
    except ValueError as error:
        raise BadOption("opt_value", text, error) from None
    return ParsedOption(code, items, tuple(sorted(set(conditions))))


def _code(name: str, version: int) -> int:
    known = _KNOWN[version]
    if name in known:
        return known[name][0]
    try:
        code = values.number(1, _HIGHEST_CODE[version])(name)
    except ValueError:
        hint = suggestion(name, known, "use a name such as dns-server, or the option's number")
        raise ValueError(f"is not a DHCPv{version} option; {hint}") from None
    if code in _RESERVED[version]:
        raise ValueError("is set by the DHCP protocol itself; remove it")
    return code
