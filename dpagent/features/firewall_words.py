"""What the firewall does with a traced packet, in the model's words."""

from collections.abc import Sequence
from ipaddress import ip_network

from dpagent.common.text import quote
from dpagent.features.base import TraceStep, Visit
from dpagent.model.packet import Packet, covers
from dpagent.model.protocols import WITH_PORTS
from dpagent.model.resources import Direction, Port, Rule, Service
from dpagent.model.rule_words import in_yaml
from dpagent.model.share import Kind
from dpagent.model.store import Store
from dpagent.ovs.pipeline import layout


def _named(port: Port) -> str:
    return f"port {port.id} ({quote(port.name)})" if port.name else f"port {port.id}"


def allowing(
    store: Store, groups: Sequence[str], direction: Direction, packet: Packet
) -> list[tuple[str, Rule]]:
    found = ((name, rule) for name in groups for rule in store.security_groups[name].rules)
    covering = ((name, rule) for name, rule in found if covers(rule, direction, packet, store))
    return sorted(covering, key=str)


def refusal(port: Port, direction: Direction, packet: Packet) -> TraceStep:
    stage, groups = f"{direction} firewall", port.security_groups or ()
    remote = packet.source if direction is Direction.INGRESS else packet.destination
    service = Service(packet.protocol, *([packet.port] * 2 if packet.protocol in WITH_PORTS else ()))
    rule = in_yaml(Rule(direction, remote.version, service, ip_network(remote)))
    if not groups:
        return TraceStep(
            stage, f"{_named(port)} is in no security group", True, f"put it in a group with the rule {rule}"
        )
    text = f"no {direction} rule of {_named(port)}'s groups ({', '.join(groups)}) allows it"
    return TraceStep(stage, text, True, f"add the rule {rule} to group {groups[0]}")


def describe(store: Store, visit: Visit) -> TraceStep | None:
    hit, is_drop, keys, port, packet = visit
    for stage in (layout.FROM_PORT, layout.TO_PORT):
        direction, name = stage.direction, f"{stage.direction} firewall"
        if is_drop and hit.table in (
            each.number for each in (stage.gate, stage.state, stage.verdict, stage.reopen)
        ):
            return refusal(port, direction, packet)
        if (
            hit.table == layout.RULES[direction].number
            and f"priority {layout.Priority.CLASS}" not in hit.match
        ):
            groups = [key.id for key in keys if key.kind is Kind.GROUP]
            # An extension may have rewritten the packet since it was sent.
            rules = [in_yaml(rule, store) for _, rule in allowing(store, groups, direction, packet)]
            which = f"the rule {rules[0]}" if rules else "a rule"
            return TraceStep(name, f"{_named(port)}: allowed by {which} of group {', '.join(groups)}")
        skips_rules = hit.table == stage.gate.number and f"resubmit(,{stage.next.number})" in hit.actions
        if skips_rules and not port.device_owner:
            why = (
                "is not filtered" if port.security_groups is None else "always lets this kind of packet pass"
            )
            return TraceStep(name, f"{_named(port)} {why}")
    return None
