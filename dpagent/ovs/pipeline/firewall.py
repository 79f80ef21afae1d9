"""The fixed part of the firewall, which is the same for every port.

Nothing about a verdict is stored in conntrack. Every packet is judged by today's rules: one that
travels as its connection was opened by its own headers, and any other (a reply, an ICMP error, a
fragment) by the tuple that opened the connection. So a revoked rule stops both directions at once,
and a restored one lets them resume.
"""

from collections.abc import Collection, Iterator
from ipaddress import IPv6Network

from dpagent.model.resources import Direction
from dpagent.model.share import Filtering, LocalPort
from dpagent.ovs.actions import commit, goto, load, move, pop, push, track, whole
from dpagent.ovs.flow import Flow
from dpagent.ovs.match import Bits, match
from dpagent.ovs.pipeline import headers
from dpagent.ovs.pipeline.headers import FRAGMENT, IP, ONWARD, OPENING, RELATED, REPLY, VALID, Fields
from dpagent.ovs.pipeline.layout import (
    ALL_RULES,
    ALLOWED,
    ANY_REMOTE_RULES,
    BY_CONNECTION,
    BY_PACKET,
    FILTERING,
    FROM_PORT,
    NO_PLAIN_REPLY,
    NO_POLICY,
    PLAIN_REPLY,
    PORT,
    PORT_POLICY,
    PROFILE,
    REFUSED,
    RULES,
    TO_PORT,
    FirewallStage,
    Priority,
)
from dpagent.ovs.pipeline.rules import remote_field

_OPPOSITE = {Direction.INGRESS: Direction.EGRESS, Direction.EGRESS: Direction.INGRESS}
_LINK_MULTICAST = IPv6Network("ff02::/16")
_STATEFUL, _STATELESS = FILTERING[Filtering.STATEFUL], FILTERING[Filtering.STATELESS]


def base(permitted_ethertypes: Collection[int]) -> Iterator[Flow]:
    # Neighbour discovery needs its multicast groups joined.
    joins: list[Fields] = [kind | {"ipv6_dst": _LINK_MULTICAST} for kind in headers.MULTICAST_REPORTS]
    for stage, essentials in (
        (FROM_PORT, headers.ESSENTIAL_EGRESS + joins),
        (TO_PORT, headers.ESSENTIAL_INGRESS),
    ):
        yield Flow(
            stage.entry, Priority.MISS, match(), [load(NO_POLICY), goto(PORT_POLICY), goto(stage.gate)]
        )
        yield from _gate(stage, essentials, permitted_ethertypes)
        yield from _state(stage)
        yield from _recheck(stage)
        yield from _verdict(stage)


def policy(local: LocalPort) -> Iterator[Flow]:
    marks = [load(FILTERING[local.filtering]), load(PROFILE.holds(local.profile))]
    yield Flow(PORT_POLICY, Priority.RESOURCE, match(PORT.holds(local.number)), marks)


def _judge_packet(stage: FirewallStage) -> list[bytes]:
    return [
        load(REFUSED),
        load(BY_PACKET),
        load(ALL_RULES),
        goto(RULES[stage.direction]),
        goto(stage.verdict),
    ]


def _gate(stage: FirewallStage, essentials: list[Fields], ethertypes: Collection[int]) -> Iterator[Flow]:
    onward = [goto(stage.next)]
    yield Flow(stage.gate, Priority.OVERRIDE, match(NO_POLICY), [])
    yield Flow(stage.gate, Priority.OVERRIDE, match(FILTERING[Filtering.NONE]), onward)
    for kind in essentials:
        yield Flow(stage.gate, Priority.EXCEPTION, match(**kind), onward)
    for ip in IP.values():
        yield Flow(stage.gate, Priority.RESOURCE, match(_STATEFUL, **ip), [track(PORT, stage.state)])
        yield Flow(stage.gate, Priority.RESOURCE, match(_STATELESS, **ip), _judge_packet(stage))
    for ethertype in ethertypes:
        for filtering in (_STATEFUL, _STATELESS):
            yield Flow(stage.gate, Priority.CLASS, match(filtering, eth_type=ethertype), onward)
    yield Flow(stage.gate, Priority.MISS, match(), [])


def _state(stage: FirewallStage) -> Iterator[Flow]:
    # A commit may land while a packet is in conntrack, so its profile is read again, with the rules.
    policy_now = goto(PORT_POLICY)

    def judge_connection(opened: Direction, kind: Bits = NO_PLAIN_REPLY) -> list[bytes]:
        marks = [load(REFUSED), load(BY_CONNECTION), load(kind), load(ANY_REMOTE_RULES)]
        return [policy_now, *marks, goto(RULES[opened]), goto(stage.recheck)]

    opposite = _OPPOSITE[stage.direction]
    for ip in IP.values():
        plain = match(**headers.UNRELATED_REPLY, **ip, **headers.NO_FRAGMENT)
        yield Flow(stage.state, Priority.OVERRIDE, plain, judge_connection(opposite, PLAIN_REPLY))
    yield Flow(stage.state, Priority.EXCEPTION, match(**REPLY), judge_connection(opposite))
    for kind in (RELATED, *(VALID | ip | FRAGMENT for ip in IP.values())):
        yield Flow(stage.state, Priority.RESOURCE, match(**kind), judge_connection(stage.direction))
    yield Flow(stage.state, Priority.CLASS, match(**VALID), [policy_now, *_judge_packet(stage)])
    yield Flow(stage.state, Priority.MISS, match(), [])


def _recheck(stage: FirewallStage) -> Iterator[Flow]:
    """Try the rules that name a remote, with the connection's remote address where they look for it.

    This spares a second flow for each address. It comes last because it makes the datapath flow
    exact in that address.
    """
    yield Flow(stage.recheck, Priority.EXCEPTION, match(ALLOWED), [goto(stage.verdict)])
    for state, opened in ((ONWARD, stage.direction), (REPLY, _OPPOSITE[stage.direction])):
        for version, ip in IP.items():
            name = remote_field(opened, version)
            header = whole(f"{name}_nxm")
            actions = [push(header), move(whole(f"ct_{name}"), header), load(ALL_RULES), goto(RULES[opened])]
            yield Flow(
                stage.recheck,
                Priority.CLASS,
                match(**state, **ip),
                [*actions, pop(header), goto(stage.verdict)],
            )


def _verdict(stage: FirewallStage) -> Iterator[Flow]:
    for ip in IP.values():
        opening = match(ALLOWED, _STATEFUL, **OPENING, **ip)
        yield Flow(stage.verdict, Priority.EXCEPTION, opening, [commit(PORT), goto(stage.next)])
        # Userspace conntrack releases all fragments with the last one's actions, so look each up afresh.
        fragment = match(ALLOWED, _STATEFUL, **OPENING, **ip, **FRAGMENT)
        yield Flow(stage.verdict, Priority.OVERRIDE, fragment, [commit(PORT, stage.next)])
    yield Flow(stage.verdict, Priority.CLASS, match(ALLOWED), [goto(stage.next)])
    yield Flow(stage.verdict, Priority.MISS, match(), [])
