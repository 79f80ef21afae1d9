"""The fixed part of the firewall, which is the same for every port.

Conntrack does not store that a connection is allowed. Every packet is judged by today's rules: one that
travels as its connection was opened by its own headers, and any other (a reply, an ICMP error, a
fragment) by the tuple that opened the connection. So a revoked rule stops both directions at once,
and a restored one lets them resume.
"""

from collections.abc import Collection, Iterator
from ipaddress import IPv6Network

from dpagent.model import protocols
from dpagent.model.resources import Direction
from dpagent.model.share import Filtering, LocalPort
from dpagent.ovs.actions import commit, goto, learn, load, move, pop, push, track, whole
from dpagent.ovs.flow import Flow, Table
from dpagent.ovs.match import Bits, match
from dpagent.ovs.pipeline import headers
from dpagent.ovs.pipeline.headers import FRAGMENT, IP, ONWARD, OPENING, RELATED, REPLY, VALID, Fields
from dpagent.ovs.pipeline.layout import (
    ALLOWED,
    ANY_REMOTE,
    BY_ADDRESS,
    BY_CONNECTION,
    BY_PACKET,
    FILTERING,
    FROM_PORT,
    GROUP,
    GROUPS,
    NO_PLAIN_REPLY,
    NO_POLICY,
    PLAIN_REPLY,
    PORT,
    PORT_POLICY,
    REFUSED,
    TO_PORT,
    FirewallStage,
    Priority,
)
from dpagent.ovs.pipeline.learning import cookie_of
from dpagent.ovs.pipeline.rules import remote_field

_OPPOSITE = {Direction.INGRESS: Direction.EGRESS, Direction.EGRESS: Direction.INGRESS}
_LINK_MULTICAST = IPv6Network("ff02::/16")
_STATEFUL, _STATELESS = FILTERING[Filtering.STATEFUL], FILTERING[Filtering.STATELESS]
# A reply of these protocols is plainly one. Of any other, it may as well be the start of something new.
_WITH_ROLES = {
    4: (protocols.TCP, protocols.SCTP, protocols.ICMP),
    6: (protocols.TCP, protocols.SCTP, protocols.ICMPV6),
}
_UNMARKED, _REVOKED = range(2)
_SECONDS_BEFORE_REOPENING = 5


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
        yield from _reopen(stage)


def policy(local: LocalPort) -> Iterator[Flow]:
    marks = [load(FILTERING[local.filtering]), load(GROUP.holds(local.profile))]
    yield Flow(PORT_POLICY, Priority.RESOURCE, match(PORT.holds(local.number)), marks)


def _judge_packet(stage: FirewallStage, then: Table | None = None) -> list[bytes]:
    """The rules with a remote come last, because they make the datapath's flow look at the address."""
    passes = (load(scope) + goto(GROUPS[stage.direction]) for scope in (ANY_REMOTE, BY_ADDRESS))
    return [load(REFUSED), load(BY_PACKET), *passes, goto(then or stage.verdict)]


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
        marks = [load(REFUSED), load(BY_CONNECTION), load(kind), load(ANY_REMOTE)]
        return [policy_now, *marks, goto(GROUPS[opened]), goto(stage.recheck)]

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
            actions = [
                push(header),
                move(whole(f"ct_{name}"), header),
                load(BY_ADDRESS),
                goto(GROUPS[opened]),
            ]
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


def _reopen(stage: FirewallStage) -> Iterator[Flow]:
    """Let the replies of a revoked connection open one of their own, if the rules allow that.

    Otherwise a guest that keeps sending would keep the old entry alive, and stay shut out. They wait a
    little, so that an answer that was on its way at the revocation does not let the peer back in.
    """
    pause = learn(
        stage.reopen,
        [(PORT, PORT)],
        [],
        cookie=cookie_of(stage.reopen.name),
        seconds=_SECONDS_BEFORE_REOPENING,
        limit=1 << PORT.width,
        priority=Priority.RESOURCE,
    )
    for version, ip in IP.items():
        refused = REFUSED, BY_CONNECTION, PLAIN_REPLY, _STATEFUL
        as_a_request = _judge_packet(stage, stage.reopen)
        yield Flow(stage.verdict, Priority.CLASS, match(*refused, **ip), as_a_request)
        for protocol in _WITH_ROLES[version]:
            yield Flow(stage.verdict, Priority.RESOURCE, match(*refused, **ip, ip_proto=protocol), [])
        first = match(ALLOWED, **VALID, **ip, ct_mark=_UNMARKED)
        yield Flow(stage.reopen, Priority.EXCEPTION, first, [pause, commit(PORT, mark=_REVOKED)])
        anew = [commit(PORT, replaces=True), goto(stage.next)]
        yield Flow(stage.reopen, Priority.CLASS, match(ALLOWED, **VALID, **ip), anew)
        restored = match(ALLOWED, _STATEFUL, **VALID, **ip, **headers.NO_FRAGMENT, ct_mark=_REVOKED)
        yield Flow(
            stage.verdict, Priority.RESOURCE, restored, [commit(PORT, mark=_UNMARKED), goto(stage.next)]
        )
    yield Flow(stage.reopen, Priority.MISS, match(), [])
