"""Security group rules. A grant is a conjunction of up to three clauses: profiles, remotes and services."""

from collections import defaultdict
from collections.abc import Iterator

from dpagent.model import protocols
from dpagent.model.resources import Addresses, Direction, RemoteSet, Service
from dpagent.model.share import Grant, LocalGroup, Members
from dpagent.ovs.actions import conjunction, load
from dpagent.ovs.flow import Flow
from dpagent.ovs.match import masked_range, match
from dpagent.ovs.pipeline.headers import IP, LATER_FRAGMENT, ONWARD, REPLY, VALID, Fields
from dpagent.ovs.pipeline.layout import (
    ALL_RULES,
    ALLOWED,
    BY_CONNECTION,
    BY_PACKET,
    NO_PLAIN_REPLY,
    PLAIN_REPLY,
    PROFILE,
    RULES,
    Priority,
)

_PORT_FIELD_PREFIX = {protocols.TCP: "tcp", protocols.UDP: "udp", protocols.SCTP: "sctp"}
_PROFILE_CLAUSE, _REMOTE_CLAUSE, _LAST_CLAUSE = 0, 1, -1


def remote_field(direction: Direction, version: int) -> str:
    return f"ipv{version}_{'src' if direction is Direction.INGRESS else 'dst'}"


def _clause(grant: Grant, position: int) -> bytes:
    clauses = 1 + (grant.remote is not None) + bool(grant.services)
    return conjunction(grant.id, position % clauses, clauses)


def _remote(direction: Direction, address: Addresses, clauses: list[bytes]) -> Flow:
    fields = IP[address.version] | {remote_field(direction, address.version): address}
    return Flow(RULES[direction], Priority.CLASS, match(ALL_RULES, **fields), clauses)


def group(local: LocalGroup) -> Iterator[Flow]:
    for grant in local.grants:
        table = RULES[grant.direction]
        profiles = [match(PROFILE.holds(profile), **IP[grant.ip_version]) for profile in local.profiles]
        if grant.remote is None and not grant.services:
            yield from (Flow(table, Priority.EXCEPTION, profile, [load(ALLOWED)]) for profile in profiles)
            continue
        yield Flow(table, Priority.RESOURCE, match(conj_id=grant.id), [load(ALLOWED)])
        for profile in profiles:
            yield Flow(table, Priority.CLASS, profile, [_clause(grant, _PROFILE_CLAUSE)])
        if grant.remote is not None and not isinstance(grant.remote, RemoteSet):
            yield _remote(grant.direction, grant.remote, [_clause(grant, _REMOTE_CLAUSE)])
        for service in grant.services:
            for traffic in _traffic(service, grant.ip_version, local.stateful):
                yield Flow(table, Priority.CLASS, traffic, [_clause(grant, _LAST_CLAUSE)])


def members(local: Members) -> Iterator[Flow]:
    clauses: defaultdict[int, defaultdict[Direction, list[bytes]]] = defaultdict(lambda: defaultdict(list))
    for grant in sorted(local.grants, key=lambda grant: grant.id):
        clauses[grant.ip_version][grant.direction].append(_clause(grant, _REMOTE_CLAUSE))
    for address in local.addresses:
        for direction, actions in clauses[address.version].items():
            yield _remote(direction, address, actions)


def _traffic(service: Service, version: int, stateful: bool) -> Iterator[bytes]:
    ip, protocol = IP[version], service.protocol
    for fields in _header_fields(service, version):
        yield match(BY_PACKET, **ip, ip_proto=protocol, **fields)
    if stateful:
        yield from _connections(service, ip)
    # A later fragment shows no ports, and in IPv6 no protocol. Without the first it is harmless.
    has_ports = service.port_range_min is not None
    if stateful and has_ports:
        yield match(BY_CONNECTION, **ip, **VALID, ct_nw_proto=protocol, **LATER_FRAGMENT)
    elif not stateful and version == 6:
        yield match(BY_PACKET, **ip, **LATER_FRAGMENT)
    elif not stateful and has_ports:
        yield match(BY_PACKET, **ip, ip_proto=protocol, **LATER_FRAGMENT)


def _connections(service: Service, ip: Fields) -> Iterator[bytes]:
    protocol, port = service.protocol, service.port_range_min
    if protocol in (protocols.TCP, protocols.UDP) and port is not None and port == service.port_range_max:
        # OVS can cache one verdict for many of a packet's ports, but only for one of a connection's.
        # A range does without, since it would cost a third flow for each of its masks.
        source: Fields = {f"{_PORT_FIELD_PREFIX[protocol]}_src": port}
        yield match(BY_CONNECTION, PLAIN_REPLY, **ip, ip_proto=protocol, **source)
        yield match(BY_CONNECTION, NO_PLAIN_REPLY, **ip, **VALID, ct_nw_proto=protocol, ct_tp_dst=port)
    else:
        for fields in _connection_fields(service):
            yield match(BY_CONNECTION, **ip, ct_nw_proto=protocol, **fields)


def _icmp_fields(service: Service, type_field: str, code_field: str) -> Fields:
    fields = {type_field: service.port_range_min, code_field: service.port_range_max}
    return {name: value for name, value in fields.items() if value is not None}


def _port_fields(service: Service, field: str) -> list[Fields]:
    if service.port_range_min is None or service.port_range_max is None:
        return [{}]
    return [{field: ports} for ports in masked_range(service.port_range_min, service.port_range_max)]


def _header_fields(service: Service, version: int) -> list[Fields]:
    if service.protocol in protocols.WITH_PORTS:
        return _port_fields(service, f"{_PORT_FIELD_PREFIX[service.protocol]}_dst")
    return [_icmp_fields(service, f"icmpv{version}_type", f"icmpv{version}_code")]


def _connection_fields(service: Service) -> list[Fields]:
    if service.protocol not in protocols.WITH_PORTS:
        return [VALID | _icmp_fields(service, "ct_tp_src", "ct_tp_dst")]
    tuples = [VALID | fields for fields in _port_fields(service, "ct_tp_dst")]
    if service.protocol == protocols.SCTP and service.port_range_min is not None:
        # Not every conntrack records SCTP's ports, so read them from the packet too.
        for state, field in ((REPLY, "sctp_src"), (ONWARD, "sctp_dst")):
            tuples += [
                state | {"ip_proto": protocols.SCTP} | fields for fields in _port_fields(service, field)
            ]
    return tuples
