"""Security group rules, as lookups: from a profile to its groups, and from a group to its rules.

Every flow names one profile, one group or one set of addresses. So no tenant's rules make another's
flows longer, and a set's members cost one flow each, however many rules name the set.
"""

import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator

from dpagent.model import protocols
from dpagent.model.resources import Direction, RemoteSet, Rule, Service
from dpagent.model.share import LocalGroup, Members, Profile
from dpagent.ovs.actions import goto, load
from dpagent.ovs.flow import Flow
from dpagent.ovs.match import Bits, masked_range, match
from dpagent.ovs.pipeline.headers import IP, LATER_FRAGMENT, ONWARD, REPLY, VALID, Fields
from dpagent.ovs.pipeline.layout import (
    ALLOWED,
    ANY_REMOTE,
    BY_ADDRESS,
    BY_CONNECTION,
    BY_PACKET,
    GROUP,
    GROUPS,
    MEMBERS,
    NO_PLAIN_REPLY,
    PLAIN_REPLY,
    REFUSED,
    REMOTE,
    RULES,
    Priority,
)

_PORT_FIELD_PREFIX = {protocols.TCP: "tcp", protocols.UDP: "udp", protocols.SCTP: "sctp"}
_ALLOW = (load(ALLOWED),)
# The part of a flow's match that stands for a service.
_Traffic = tuple[tuple[Bits, ...], Fields]


def remote_field(direction: Direction, version: int) -> str:
    return f"ipv{version}_{'src' if direction is Direction.INGRESS else 'dst'}"


def profile(local: Profile) -> Iterator[Flow]:
    for direction in Direction:
        each_group = [load(GROUP.holds(number)) + goto(RULES[direction]) for number in local.groups]
        # The register holds the profile first, and is given it back for the next lookup.
        marks = GROUP.holds(local.number)
        yield Flow(GROUPS[direction], Priority.RESOURCE, match(marks, REFUSED), [*each_group, load(marks)])


def group(local: LocalGroup) -> Iterator[Flow]:
    return some_of(local, local.group.rules)


def some_of(local: LocalGroup, rules: Iterable[Rule]) -> Iterator[Flow]:
    """The flows of these of its rules, and those that belong to no one rule."""
    own = GROUP.holds(local.number), REFUSED
    for rule in rules:
        direction, version, remote = rule.direction, rule.ip_version, rule.remote
        scope, fields = ANY_REMOTE, IP[version]
        if isinstance(remote, RemoteSet):
            scope = REMOTE.holds(local.sets[remote])
        elif remote is not None and remote.prefixlen:
            scope, fields = BY_ADDRESS, fields | {remote_field(direction, version): remote}
        # A rule for all traffic goes first, so that the datapath's flow need not look at ports.
        priority = Priority.RESOURCE if rule.service else Priority.EXCEPTION
        for bits, traffic in _traffic(rule.service, version, local.group.stateful):
            yield Flow(RULES[direction], priority, match(*own, scope, *bits, **fields, **traffic), _ALLOW)
    named: defaultdict[tuple[Direction, int], set[int]] = defaultdict(set)
    for remote, direction, version in local.uses:
        named[direction, version].add(local.sets[remote])
    for (direction, version), numbers in named.items():
        each_set = [load(REMOTE.holds(number)) + goto(MEMBERS[direction]) for number in sorted(numbers)]
        no_prefix_fits = match(*own, BY_ADDRESS, **IP[version])
        yield Flow(RULES[direction], Priority.CLASS, no_prefix_fits, [*each_set, load(BY_ADDRESS)])


def count_flows(rules: Iterable[Rule], *, stateful: bool) -> int:
    return sum(len(_traffic(rule.service, rule.ip_version, stateful)) for rule in rules)


def members(local: Members) -> Iterator[Flow]:
    own = REMOTE.holds(local.number), REFUSED
    for direction, version in local.uses:
        field, back = remote_field(direction, version), (goto(RULES[direction]),)
        for address in local.addresses:
            if address.version == version:
                member = match(*own, **IP[version], **{field: address})
                yield Flow(MEMBERS[direction], Priority.RESOURCE, member, back)


@functools.lru_cache(maxsize=256)
def _traffic(service: Service | None, version: int, stateful: bool) -> list[_Traffic]:
    if service is None:
        return [((), {})]
    protocol: Fields = {"ip_proto": service.protocol}
    found: list[_Traffic] = [((BY_PACKET,), protocol | each) for each in _header_fields(service, version)]
    if stateful:
        found += _connections(service)
    # A later fragment shows no ports, and in IPv6 no protocol. Without the first it is harmless.
    has_ports = service.port_range_min is not None
    if stateful and has_ports:
        found.append(((BY_CONNECTION,), VALID | {"ct_nw_proto": service.protocol} | LATER_FRAGMENT))
    elif not stateful and version == 6:
        found.append(((BY_PACKET,), LATER_FRAGMENT))
    elif not stateful and has_ports:
        found.append(((BY_PACKET,), protocol | LATER_FRAGMENT))
    return found


def _connections(service: Service) -> Iterator[_Traffic]:
    protocol, port = service.protocol, service.port_range_min
    if protocol in (protocols.TCP, protocols.UDP) and port is not None and port == service.port_range_max:
        # OVS can cache one verdict for many of a packet's ports, but only for one of a connection's.
        # A range does without, since it would cost a third flow for each of its masks.
        yield (
            (BY_CONNECTION, PLAIN_REPLY),
            {"ip_proto": protocol, f"{_PORT_FIELD_PREFIX[protocol]}_src": port},
        )
        yield (BY_CONNECTION, NO_PLAIN_REPLY), VALID | {"ct_nw_proto": protocol, "ct_tp_dst": port}
    else:
        for fields in _connection_fields(service):
            yield (BY_CONNECTION,), {"ct_nw_proto": protocol} | fields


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
