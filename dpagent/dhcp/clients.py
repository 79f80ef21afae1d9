"""What the ports of a network add to dnsmasq's files, kept up at the cost of the ports that change.

Ports are dealt into pages by their ids, and a file is its pages in order. So the text depends on the ports
alone, not on how they came, and a change renders one page again.
"""

import hashlib
import itertools
import zlib
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from dpagent.common.layered import differing, edited
from dpagent.dhcp.syntax import item_text, option_line, text_of
from dpagent.model import dhcp_options
from dpagent.model.resources import Address, Port, Prefix, is_derived
from dpagent.model.share import is_dhcp_client

_PAGES = 128
_MOST_IPV6_ADDRESSES = 12


class Terms(NamedTuple):
    """All that a port's lines depend on, besides the port."""

    # On a routed network, the segment whose ports are clients. Elsewhere all are.
    only_segment: str | None
    leasing: tuple[Prefix, ...]
    domain: str
    has_pools: bool


class Texts(NamedTuple):
    hosts: str = ""
    options: str = ""
    names: str = ""
    local_names: str = ""
    # For the agent's own record: each reserved address with its MAC.
    owners: str = ""


class Lines(NamedTuple):
    """What a port adds, or many together."""

    texts: Texts
    problems: tuple[str, ...] = ()
    has_tags: bool = False
    tells_ipxe_apart: bool = False
    # The MACs that get nothing from a pool.
    barred: tuple[str, ...] = ()


class _Page(NamedTuple):
    lines: Lines
    owners: dict[str, str]
    digest: bytes


class Clients:
    """Its fields are frozen values, which `update` replaces."""

    def __init__(self) -> None:
        self._terms: Terms | None = None
        self._forget()

    def _forget(self) -> None:
        # The MAC that each address is reserved for.
        self.owners: Mapping[str, str] = {}
        self._ports: Mapping[str, Port] = {}
        self._lines_by_page: defaultdict[int, dict[str, Lines]] = defaultdict(dict)
        self._pages: dict[int, _Page] = {}

    def update(self, ports: Mapping[str, Port], terms: Terms) -> None:
        if terms != self._terms:
            self._forget()
        # If this fails half way, the next call begins anew.
        self._terms, stale = None, set()
        for name in itertools.filterfalse(is_derived, differing(self._ports, ports)):
            stale.add(number := zlib.crc32(name.encode(errors="replace")) % _PAGES)
            if port := ports.get(name):
                self._lines_by_page[number][name] = _lines_of(port, terms)
            else:
                del self._lines_by_page[number][name]
        moved = {address for number in stale for address in self._render_page(number)}
        self._pages = dict(sorted(self._pages.items()))
        self.owners = edited(self.owners, self._owners_of(moved))
        self._ports, self._terms = ports, terms

    def _render_page(self, number: int) -> list[str]:
        """Returns the addresses whose owners on it have changed."""
        old, by_port = self._pages.pop(number, None), self._lines_by_page[number]
        lines = _together([by_port[name] for name in sorted(by_port)])
        owners = parse_owners(lines.texts.owners)
        if by_port:
            digest = hashlib.blake2s("\0".join(lines.texts).encode()).digest()
            self._pages[number] = _Page(lines, owners, digest)
        return differing(old.owners if old else {}, owners)

    def _owners_of(self, addresses: set[str]) -> dict[str, str | None]:
        """Two ports have one address while a source has heard of the new one only. The last page decides."""
        owners: dict[str, str | None] = dict.fromkeys(addresses)
        for page in self._pages.values():
            for address in page.owners.keys() & addresses:
                owners[address] = page.owners[address]
        return owners

    def lines(self) -> Lines:
        return _together([page.lines for page in self._pages.values()])

    def digest(self) -> bytes:
        return b"".join(page.digest for page in self._pages.values() if any(page.lines.texts))


def parse_owners(text: str) -> dict[str, str]:
    words = text.split()
    return dict(zip(words[::2], words[1::2], strict=True))


def _together(parts: Collection[Lines]) -> Lines:
    if not parts:
        return Lines(Texts())
    texts, problems, has_tags, tells_ipxe_apart, barred = zip(*parts, strict=True)
    return Lines(
        Texts(*map("".join, zip(*texts, strict=True))),
        tuple(itertools.chain(*problems)),
        any(has_tags),
        any(tells_ipxe_apart),
        tuple(itertools.chain(*barred)),
    )


def _lines_of(port: Port, terms: Terms) -> Lines:
    """DNS knows every port of the network, client or not."""
    problems, mac = list[str](), port.mac_address
    full_names = {address: _full_name(port, address, terms.domain) for address in port.fixed_ips}
    aliases = (dict.fromkeys((str(ip), name, name.partition(".")[0])) for ip, name in full_names.items())
    names = text_of(map(" ".join, aliases), problems)
    local_names = text_of(_local_names(full_names.values()), problems)
    if not is_dhcp_client(port, terms.only_segment):
        return Lines(Texts(names=names, local_names=local_names))
    leased, tag = _leased_addresses(port, terms.leasing), "port-" + mac.replace(":", "")
    options = text_of(_extra_options(port, tag, problems), problems)
    hosts = list(_host_lines(port, tag if options else None, leased, terms.domain))
    has_ipv4 = any(address.version == 4 for address in leased)
    is_barred = terms.has_pools and (has_ipv4 or port.port_security_enabled)
    if is_barred and not has_ipv4:
        # Port security would not let it use an address from a pool.
        hosts.append(f"{mac},tag:!dhcpv6,ignore")
    owners = "".join(f"{address} {mac}\n" for address in leased)
    return Lines(
        Texts(text_of(hosts, problems), options, names, local_names, owners),
        tuple(problems),
        has_tags=bool(options),
        tells_ipxe_apart=any("ipxe" in each.opt_name for each in port.extra_dhcp_opts),
        barred=(mac,) if is_barred else (),
    )


def _leased_addresses(port: Port, cidrs: Sequence[Prefix]) -> list[Address]:
    """DHCPv4 gives a client one address; DHCPv6 can give several."""
    addresses = [ip for ip in port.fixed_ips if any(ip in cidr for cidr in cidrs)]
    ipv4, ipv6 = ([ip for ip in addresses if ip.version == version] for version in (4, 6))
    return ipv4[:1] + ipv6[:_MOST_IPV6_ADDRESSES]


def _full_name(port: Port, address: Address, domain: str) -> str:
    made_up = "host-" + str(address).replace(".", "-").replace(":", "-").removesuffix("-")
    return f"{(port.dns_name or made_up).partition('.')[0]}.{port.dns_domain or domain}".removesuffix(".")


def _local_names(names: Iterable[str]) -> Iterator[str]:
    """No question about a guest's name goes upstream, but one about a name below it still does.

    A name with no domain is left out: a guest named "com" must not own that zone.
    """
    for name in dict.fromkeys(names):
        if "." in name:
            yield from (f"server=/{name}/", f"server=/*.{name}/#")


def _host_lines(port: Port, tag: str | None, leased: Sequence[Address], domain: str) -> Iterator[str]:
    """Without its condition, the line for DHCPv6 would hide the other. A stateless client needs only tags."""
    for version, condition in ((4, []), (6, ["tag:dhcpv6"])):
        fields = [port.mac_address, *condition, *([f"set:{tag}"] if tag else [])]
        if addresses := [address for address in leased if address.version == version]:
            name = _full_name(port, addresses[0], domain)
            # dnsmasq offers the last address first, and takes a bare name such as "ignore" for a keyword.
            yield ",".join(
                [*fields, *map(item_text, reversed(addresses)), name if "." in name else f"{name}."]
            )
        elif tag and version == 6:
            yield ",".join(fields)


def _extra_options(port: Port, tag: str, problems: list[str]) -> Iterator[str]:
    for option in port.extra_dhcp_opts:
        try:
            code, items, conditions = dhcp_options.parse(option)
        except dhcp_options.BadOption as error:
            problems.append(f"port {port.id}: an extra DHCP option is skipped: {error}")
            continue
        if (option.ip_version, code) != (4, dhcp_options.CLIENT_ID):
            yield option_line(",".join((tag, *conditions)), option.ip_version, code, items)
