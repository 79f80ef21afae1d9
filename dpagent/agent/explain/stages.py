"""Telling the flows that a packet met in the model's words."""

import json
import re
from collections.abc import Iterator, Sequence
from ipaddress import ip_network
from typing import NamedTuple

from dpagent.agent.explain.catalog import Catalog
from dpagent.model.format.canonical import rule_fields
from dpagent.model.packet import Packet, covers
from dpagent.model.protocols import WITH_PORTS
from dpagent.model.resources import Direction, Port, Rule, Service
from dpagent.model.share import Kind
from dpagent.model.store import Store
from dpagent.ovs.pipeline import layout
from dpagent.ovs.trace import Hit

_FIREWALLS = {Direction.EGRESS: layout.FROM_PORT, Direction.INGRESS: layout.TO_PORT}
_SPOOFING = layout.CLASSIFY, layout.SOURCE_ADDRESS, layout.ADVERTS, layout.SENDER_MAC

# What shows in the switch's text of an extension's actions.
_SIGNS = {
    "meter:": "limits its rate",
    "ct(": "tracks it",
    f"REG5[{layout.IS_COPY.offset}]": "copies it",
    f"resubmit(,{layout.TO_PORT.entry.number})": "redirects it",
    f"resubmit(,{layout.FORWARD.number})": "forwards it",
    "output:": "sends it out",
    "group:": "gives it to a group",
    "controller(": "hands it to the extension",
}


class Step(NamedTuple):
    stage: str
    text: str
    is_drop: bool = False
    remedy: str | None = None


def in_yaml(rule: Rule) -> str:
    return json.dumps(rule_fields(rule)).replace('"', "")


def allowing(
    store: Store, groups: Sequence[str], direction: Direction, packet: Packet
) -> list[tuple[str, Rule]]:
    found = ((name, rule) for name in groups for rule in store.security_groups[name].rules)
    return sorted((each for each in found if covers(each[1], direction, packet, store)), key=str)


def refusal(port: Port, direction: Direction, packet: Packet) -> Step:
    stage, groups = f"{direction} firewall", port.security_groups or ()
    remote = packet.source if direction is Direction.INGRESS else packet.destination
    service = Service(packet.protocol, *([packet.port] * 2 if packet.protocol in WITH_PORTS else ()))
    rule = in_yaml(Rule(direction, remote.version, service, ip_network(remote)))
    if not groups:
        return Step(
            stage, f"port {port.id} is in no security group", True, f"put it in a group with the rule {rule}"
        )
    text = f"no {direction} rule of port {port.id}'s groups ({', '.join(groups)}) allows it"
    return Step(stage, text, True, f"add the rule {rule} to group {groups[0]}")


def steps(
    hits: Sequence[Hit], catalog: Catalog, store: Store, integration_bridge: str, packet: Packet
) -> Iterator[Step]:
    port: Port | None = None
    for index, hit in enumerate(hits):
        owner, keys = catalog.owner(hit.cookie), catalog.keys(hit.bridge, hit.cookie)
        table = catalog.table(hit.bridge, hit.table)
        leads_on = index + 1 < len(hits) and hits[index + 1].table != layout.DROPS.number
        is_drop = hit.actions[:1] == ["drop"] or (
            not leads_on and any(f"(,{layout.DROPS.number})" in each for each in hit.actions)
        )
        if owner == "foreign":
            if hit.actions[:1] != ["NORMAL"] and hit.bridge == integration_bridge:
                yield Step(
                    "foreign flow",
                    f"table {hit.table} of {hit.bridge} has a flow of someone else's: {hit.match}",
                    is_drop,
                )
        elif owner not in ("core", "learnt"):
            if any(key.kind is Kind.EXTENSION for key in keys) or not keys:
                what = "drops it" if is_drop else _deeds(hit.actions)
                yield Step(f"extension {owner}", f"its table {table} {what}", is_drop)
        elif hit.bridge == integration_bridge:
            port = next((store.ports.get(key.id) for key in keys if key.kind is Kind.PORT), port)
            groups = [key.id for key in keys if key.kind is Kind.GROUP]
            if port and (step := _core_step(hit, is_drop, port, groups, store, packet)):
                yield step


def _deeds(actions: Sequence[str]) -> str:
    text = " ".join(actions)
    deeds = [f"sets {field} to {value}" for value, field in re.findall(r"set_field:(\S+?)->(\w+)", text)]
    deeds += [words for sign, words in _SIGNS.items() if sign in text]
    if "copies it" in deeds and "redirects it" in deeds:
        deeds.remove("redirects it")
    return " and ".join(dict.fromkeys(deeds)) or "lets it go on"


def _core_step(
    hit: Hit, is_drop: bool, port: Port, groups: Sequence[str], store: Store, packet: Packet
) -> Step | None:
    if is_drop and hit.table in (table.number for table in _SPOOFING):
        remedy = "a port with port security may not answer DHCP, nor send from an address that is not its own"
        return Step("port security", f"port {port.id} may not send this", True, remedy)
    for direction, stage in _FIREWALLS.items():
        if is_drop and hit.table in (stage.gate.number, stage.state.number, stage.verdict.number):
            return refusal(port, direction, packet)
        if hit.table == layout.RULES[direction].number:
            # An extension may have rewritten the packet since it was sent.
            rules = [in_yaml(rule) for _, rule in allowing(store, groups, direction, packet)]
            which = f"the rule {rules[0]}" if rules else "a rule"
            return Step(
                f"{direction} firewall", f"port {port.id}: allowed by {which} of group {', '.join(groups)}"
            )
        if (
            hit.table == stage.gate.number
            and f"resubmit(,{stage.next.number})" in hit.actions
            and not port.device_owner
        ):
            why = (
                "is not filtered" if port.security_groups is None else "always lets this kind of packet pass"
            )
            return Step(f"{direction} firewall", f"port {port.id} {why}")
    return None
