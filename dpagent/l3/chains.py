"""The rules of a router's own table. Pure."""

from collections.abc import Iterator
from typing import NamedTuple

from dpagent.common.sequences import Mapped
from dpagent.l3 import scopes
from dpagent.l3.rules import Chain, Dnat, Rewrite, Rule, Snat, Stage, State, Verdict
from dpagent.model.resources import FloatingIp
from dpagent.model.routers import RouterInfo, RouterPort


class Floating(NamedTuple):
    """What one floating IP adds to its router."""

    address: str
    inward: Rule
    outward: tuple[Rule, Rule]
    # For the routing part of a distributed router.
    may_leave: Rule


FloatingMemo = Mapped[FloatingIp, Floating]


def floating(router: RouterInfo, memo: FloatingMemo) -> list[Floating]:
    if not (gateway := router.gateway):
        return []

    def rules_of(floating_ip: FloatingIp) -> Floating:
        _, outer, _, fixed = floating_ip
        assert fixed
        return Floating(
            str(outer),
            Rule(Dnat(fixed), destination=outer),
            (
                Rule(Snat(outer), source=fixed, is_dnat=True),
                Rule(Snat(outer), source=fixed, is_dnat=False, out_port=gateway.id),
            ),
            Rule(Verdict.ACCEPT, source=fixed, out_port=gateway.id),
        )

    return memo(rules_of, [each for each in router.floating_ips if each.fixed_ip], gateway.id)


def chains(
    router: RouterInfo, floating_ips: list[Floating], *, random_ports: bool, is_held: bool
) -> Iterator[Chain]:
    borders, of_scopes = scopes.borders(router)
    leaving, arriving = ([], []) if is_held else _for_migrating_guests(router)
    yield from of_scopes
    yield Chain("forward", [*leaving, *borders, *_guard(router, floating_ips, is_held)], Stage.FORWARD)
    if arriving:
        yield Chain("migrating", arriving, Stage.ARRIVAL)
    if gateway := router.gateway:
        yield Chain("inward", [each.inward for each in floating_ips], Stage.DNAT)
        yield Chain("outward", _outward(router, gateway, floating_ips, random_ports), Stage.SNAT)


def _untranslated(router: RouterInfo) -> list[Rule]:
    return [Rule(Verdict.ACCEPT, in_port=port.id) for port in scopes.routed_outward(router)]


def _guard(router: RouterInfo, floating_ips: list[Floating], is_held: bool) -> list[Rule]:
    # Naming a state keeps conntrack on, so that a firewall that comes later knows the open connections.
    rules = [Rule(Verdict.DROP) if is_held else Rule(Verdict.ACCEPT, state=State.ESTABLISHED)]
    if (gateway := router.gateway) and router.enable_snat:
        rules += _untranslated(router)
        # NAT skips these, and they would leave with their inner address.
        rules.append(Rule(Verdict.DROP, ip_version=4, out_port=gateway.id, state=State.INVALID))
    if gateway and router._is_routing_part:
        # It has no address of its own, so only guests with a floating IP may leave here.
        rules += [each.may_leave for each in floating_ips]
        rules.append(Rule(Verdict.DROP, out_port=gateway.id))
    return rules


def _outward(
    router: RouterInfo, gateway: RouterPort, floating_ips: list[Floating], random_ports: bool
) -> list[Rule]:
    """A connection from inside to a translated address gets a new source, or replies would bypass us."""
    rules = [Rule(Verdict.ACCEPT, in_port=gateway.id)]
    rules += [rule for each in floating_ips for rule in each.outward]
    if own := next((address.ip for address in gateway.addresses if address.version == 4), None):
        shared = Snat(own, random_ports=random_ports)
        rules.append(Rule(shared, is_dnat=True))
        if router.enable_snat:
            rules += [*_untranslated(router), Rule(shared, is_dnat=False, out_port=gateway.id)]
    return rules


def _for_migrating_guests(router: RouterInfo) -> tuple[list[Rule], list[Rule]]:
    """For packets that leave, and that arrive. Their connection may have begun through another host."""
    if not (router.gateway and router._part and router._part.migrating):
        return [], []
    leaving, arriving, outside = [], [], router.gateway.id
    for _, outer, _, fixed in router.floating_ips:
        if fixed and outer in router._part.migrating:
            leaving.append(Rule(Rewrite(outer, True), source=fixed, out_port=outside, state=State.INVALID))
            leaving.append(Rule(Verdict.ACCEPT, source=outer, out_port=outside, state=State.INVALID))
            arriving.append(Rule(Rewrite(fixed, False), destination=outer, state=State.INVALID))
    return leaving, arriving
