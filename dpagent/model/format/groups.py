"""Reading security groups and address groups."""

from collections.abc import Collection, Iterator
from enum import StrEnum
from typing import TypeVar

from dpagent.common.text import quote
from dpagent.model import protocols, values
from dpagent.model.format import keys
from dpagent.model.format.document import Node
from dpagent.model.format.problems import Problems
from dpagent.model.format.record import Record, reference
from dpagent.model.resources import AddressGroup, Direction, Prefix, RemoteSet, Rule, SecurityGroup, Service

_T = TypeVar("_T")
_REMOTE_KEYS = ("remote_ip_prefix", "remote_group", "remote_address_group")
_RANGE_KEYS = ("port_range_min", "port_range_max")


class _Ethertype(StrEnum):
    IPV4 = "ipv4"
    IPV6 = "ipv6"


def read_address_group(group_id: str, node: Node, problems: Problems) -> AddressGroup:
    record = Record(node, f"address group {quote(group_id)}", keys.ADDRESS_GROUP, problems)
    prefixes = [prefix for prefix, _ in record.each("addresses", values.prefix)]
    return AddressGroup(group_id, _distinct(prefixes, group_id, problems))


def _distinct(items: list[_T], group_id: str, problems: Problems) -> frozenset[_T]:
    if len(distinct := frozenset(items)) < len(items):
        problems.repetitive.add(group_id)
    return distinct


def read_security_group(
    group_id: str, node: Node, groups: Collection[str], address_groups: Collection[str], problems: Problems
) -> SecurityGroup:
    record = Record(node, f"security group {quote(group_id)}", keys.SECURITY_GROUP, problems)
    rules = [
        rule
        for item in record.records("rules", keys.RULE)
        for rule in _read_rule(item, groups, address_groups)
    ]
    return SecurityGroup(group_id, _distinct(rules, group_id, problems), record.switch("stateful"))


def _read_rule(record: Record, groups: Collection[str], address_groups: Collection[str]) -> Iterator[Rule]:
    """One rule for each address family that the item covers."""
    for key in (name for name, declared in keys.RULE.items() if not declared.is_required):
        record.refuse_blank(key, "give one, or remove the key to match anything")
    direction = record.need("direction", values.keyword(Direction))
    protocol = record.get("protocol", protocols.parse)
    remote = _read_remote(record, groups, address_groups)
    versions = _read_versions(record, protocol, remote)
    low, high = _read_range(record, protocol)
    if not direction or not record.sound:
        return
    if remote and not isinstance(remote, RemoteSet) and remote.prefixlen == 0:
        remote = None
    for version in versions:
        number = protocols.ICMP_OF_VERSION[version] if protocol == protocols.ICMP else protocol
        yield Rule(direction, version, Service(number, low, high) if number else None, remote)


def _read_remote(
    record: Record, groups: Collection[str], address_groups: Collection[str]
) -> Prefix | RemoteSet | None:
    given = [key for key in _REMOTE_KEYS if record.has(key)]
    if len(given) > 1:
        record.fail(record.at(given[1]), f"{' and '.join(given)} exclude each other; write a rule for each")
    prefix = record.get("remote_ip_prefix", values.prefix)
    if group := record.get("remote_group", reference("security group", groups)):
        return RemoteSet(False, group)
    if group := record.get("remote_address_group", reference("address group", address_groups)):
        return RemoteSet(True, group)
    return prefix


def _read_versions(record: Record, protocol: int | None, remote: Prefix | RemoteSet | None) -> list[int]:
    ethertype = record.get("ethertype", values.keyword(_Ethertype))
    versions = [4, 6] if ethertype is None else [4 if ethertype is _Ethertype.IPV4 else 6]
    if remote and not isinstance(remote, RemoteSet):
        if remote.version not in versions:
            record.fail(
                record.at("remote_ip_prefix"),
                f"remote_ip_prefix {quote(remote)} is IPv{remote.version}, but ethertype is IPv{versions[0]}",
            )
        versions = [remote.version]
    if protocol in protocols.IPV6_ONLY:
        if 6 not in versions:
            name = quote(record.at("protocol").value)
            record.fail(record.at("protocol"), f"protocol {name} exists only in IPv6, but the rule is IPv4")
        versions = [6]
    return versions


def _read_range(record: Record, protocol: int | None) -> tuple[int | None, int | None]:
    given = [key for key in _RANGE_KEYS if record.has(key)]
    if not given or (protocol is None and record.has("protocol")):
        return None, None
    place = record.at(given[0])
    field = f"{given[0]} {quote(place.value)}"
    is_icmp = protocol in protocols.ICMP_OF_VERSION.values()
    if not protocol:
        record.fail(place, f"{field} needs a protocol: tcp, udp, sctp or icmp")
    elif not is_icmp and protocol not in protocols.WITH_PORTS:
        name = quote(record.at("protocol").value)
        record.fail(place, f"{field}: ports of protocol {name} are not supported; use tcp, udp or sctp")
    elif given[0] != "port_range_min":
        record.fail(place, f"{field} needs port_range_min" + (", the ICMP type" if is_icmp else ""))
    convert = values.number(0, 255) if is_icmp else values.number(1, 65535)
    low, high = record.get("port_range_min", convert), record.get("port_range_max", convert)
    if is_icmp or low is None:
        return low, high
    high = high or low
    if high < low:
        record.fail(place, f"port_range_min {low} is above port_range_max {high}; swap them")
    return (None, None) if (low, high) == (1, 65535) else (low, high)
