"""A stateful firewall on routers, from the model file and from neutron-fwaas v2.

Every packet meets today's rules: a reply meets them with its ends swapped. So a connection that is newly
denied stops at once, with no conntrack entry to find.
"""

import dataclasses
import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from ipaddress import ip_network
from typing import Any, NamedTuple

from dpagent.extensions.api import (
    Chain,
    Jump,
    L3AgentApi,
    L3Extension,
    RouterInfo,
    Rule,
    Section,
    Stage,
    State,
    Verdict,
)

_PLUGIN, _AGENT = "q-firewall-plugin", "firewall_agent"
# Allowing only ends one list: the packet may have another to pass.
_VERDICTS = {"allow": Verdict.RETURN, "deny": Verdict.DROP, "reject": Verdict.REJECT}
# The file's list is the last. With no RETURN in it, the agent can rewrite a part of it alone.
_LAST_VERDICTS = _VERDICTS | {"allow": Verdict.ACCEPT}
_WITH_PORTS = (6, 17, 132)

Group = Mapping[str, Any]


def _read_rule(rule: Section) -> Rule | None:
    action = rule.need("action", rule.one_of(*_VERDICTS))
    protocol = rule.get("protocol", rule.protocol)
    version = rule.get("ip_version", rule.one_of("4", "6"))
    source, destination = (rule.get(f"{end}_ip_address", rule.prefix) for end in ("source", "destination"))
    ports = {key: rule.get(key, rule.port_range) for key in ("source_port", "destination_port")}
    versions: set[int] = {each.version for each in (source, destination) if each}
    versions |= {int(version)} if version else set()
    if len(versions) > 1:
        rule.fail("it mixes IPv4 and IPv6; write a rule for each")
    for key in ports:
        if rule.has(key) and protocol not in _WITH_PORTS:
            rule.fail(f"{key} needs the protocol tcp, udp or sctp", key)
    if rule.get("enabled", rule.boolean) is False or not action:
        return None
    return Rule(
        _LAST_VERDICTS[action],
        ip_version=min(versions, default=None),
        protocol=protocol,
        source=source,
        destination=destination,
        source_ports=ports["source_port"],
        destination_ports=ports["destination_port"],
    )


def _from_neutron(rule: Mapping[str, Any]) -> Rule:
    def ports(end: str) -> range | None:
        if rule.get(f"{end}_port"):
            return Section.port_range(str(rule[f"{end}_port"]))
        low = rule.get(f"{end}_port_range_min")
        return range(low, (rule.get(f"{end}_port_range_max") or low) + 1) if low else None

    source, destination = (rule.get(f"{end}_ip_address") for end in ("source", "destination"))
    if rule.get("source_firewall_group_id") or rule.get("destination_firewall_group_id"):
        raise ValueError(f"rule {rule['id']} names a firewall group, which is not supported")
    return Rule(
        _VERDICTS[rule["action"]],
        ip_version=rule["ip_version"],
        protocol=rule.get("protocol"),
        source=source and ip_network(source, strict=False),
        destination=destination and ip_network(destination, strict=False),
        source_ports=ports("source"),
        destination_ports=ports("destination"),
    )


def _swapped(rule: Rule) -> Rule:
    return dataclasses.replace(
        rule,
        source=rule.destination,
        destination=rule.source,
        source_ports=rule.destination_ports,
        destination_ports=rule.source_ports,
        in_port=rule.out_port,
        out_port=rule.in_port,
    )


class _Policy(NamedTuple):
    """A list of rules, and the same as replies meet them."""

    onward: Sequence[Rule] = ()
    back: Sequence[Rule] = ()


def _both_ways(rule: Rule | None) -> tuple[Rule, Rule] | None:
    return (rule, _swapped(rule)) if rule else None


def _policy(pairs: Iterable[tuple[Rule, Rule] | None]) -> _Policy:
    return _Policy(*zip(*filter(None, pairs), strict=True))


def _chains(lists: Sequence[tuple[_Policy, str | None, str | None]]) -> Iterator[Chain]:
    """Each list of rules comes with the ports in and out that a connection must be opened by to meet it."""
    entrances = [Rule(Verdict.ACCEPT, state=State.RELATED)]
    for number, (policy, in_port, out_port) in enumerate(lists):
        onward = Rule(Jump(f"onward{number}"), in_port=in_port, out_port=out_port, is_reply=False)
        back = dataclasses.replace(_swapped(onward), action=Jump(f"back{number}"), is_reply=True)
        # These have no direction, so they would meet no list.
        invalid = dataclasses.replace(onward, action=Verdict.DROP, state=State.INVALID, is_reply=None)
        entrances += [invalid, onward, back]
        yield Chain(f"onward{number}", [*policy.onward, Rule(Verdict.DROP)])
        yield Chain(f"back{number}", [*policy.back, Rule(Verdict.DROP)])
    if lists:
        yield Chain("forward", entrances, Stage.FORWARD)


def _read_group(group: Section) -> tuple[list[str], _Policy]:
    policy = _policy(group.read_children("rules", lambda rule: _both_ways(_read_rule(rule))))
    if not group.has("routers"):
        group.fail("routers is missing; write [] for none")
    return group.each("routers", group.router), policy


def _policy_of(group: Group, direction: str) -> _Policy:
    rules = (rule for rule in group[f"{direction}_rule_list"] if rule["enabled"] and group["admin_state_up"])
    return _policy(_both_ways(_from_neutron(rule)) for rule in rules)


_PAUSES = 0.5, 2, 8, 30
_DESCRIPTIONS = {
    "groups": "Firewalls, by id.",
    "routers": "The routers that it filters.",
    "rules": "The first rule that matches wins. What matches none is denied.",
    "action": "What becomes of a connection that matches.",
    "protocol": "A name or a number. The default is any.",
    "ip_version": "The default is both.",
    "source_ip_address": "The address or CIDR that opens the connection.",
    "destination_ip_address": "The address or CIDR that it goes to.",
    "source_port": "The source port, or a range such as 8000:8099.",
    "destination_port": "The destination port, or a range such as 8000:8099.",
    "enabled": "If false, the rule is skipped.",
}


class Fwaas(L3Extension):
    """A stateful firewall in routers."""

    descriptions = _DESCRIPTIONS
    fail_closed = True

    @classmethod
    def read_section(cls, section: Section) -> dict[str, _Policy]:
        by_router, holders = {}, dict[str, str]()
        for name, (router_ids, policy) in section.read_entries("groups", _read_group).items():
            for router_id in router_ids:
                by_router[router_id] = policy
                if (other := holders.setdefault(router_id, name)) != name:
                    fault = f"router {router_id!r} is in the group {other!r} already; keep one"
                    section.fail_entry("groups", name, fault, "routers")
        return by_router

    def consume_api(self, api: L3AgentApi) -> None:
        self._api = api
        self._from_file: dict[str, _Policy] = {}
        # Neutron's group of each port that was here at the last fetch. None until there was one.
        self._groups: dict[str, Group | None] | None = None if api.neutron else {}
        # Their ingress and egress rules, by group.
        self._policies: dict[str, tuple[_Policy, _Policy]] = {}
        # The groups that waited for an agent's word at the last fetch.
        self._pending: set[str] = set()
        if api.neutron:
            api.set_ready(False)
            methods = (f"{verb}_firewall_group" for verb in ("create", "update", "delete"))
            api.neutron.serve(_AGENT, dict.fromkeys(methods, self._group_changed))

    def handle_section(self, section: dict[str, _Policy] | None) -> None:
        self._from_file = section or {}
        for router in self._api.view.routers.values():
            self.update_router(router)

    def add_router(self, router: RouterInfo) -> None:
        self.update_router(router)

    def update_router(self, router: RouterInfo) -> None:
        neutron = self._api.neutron
        if neutron and self._groups is None and not neutron.is_connected:
            # The router keeps the rules that it had, or is held down if it had none.
            return
        if neutron and (
            self._groups is None or any(port.id not in self._groups for port in router.interfaces)
        ):
            self._fetch()
        self._filter(router)

    def delete_router(self, router: RouterInfo) -> None:
        self._api.set_status(router.id, None)

    def handle_resync(self) -> None:
        self._refresh()

    def _refresh(self) -> None:
        self._fetch()
        for router in self._api.view.routers.values():
            self._filter(router)

    def _group_changed(self, firewall_group: Group, **ignored: object) -> None:
        """Casts may overtake each other, so one only says that there is something to fetch."""
        groups = self._groups or {}
        added, removed = (firewall_group.get(f"{key}-port-ids") or () for key in ("add", "del"))
        details = firewall_group.get("port_details") or {}
        guests = [name for name, port in details.items() if port.get("host") == self._api.view.host]
        if set(guests) & set(added) and firewall_group.get("name") != "default":
            problem = f"group {firewall_group['id']} can't filter the guest's port {guests[0]}"
            self._api.set_status(firewall_group["id"], problem, is_problem=True)
            self._report(firewall_group["id"], "ERROR")
        elif guests:
            self._api.set_status(firewall_group["id"], None)
        is_in_use = any(each and each["id"] == firewall_group["id"] for each in groups.values())
        if is_in_use or groups.keys() & {*added, *removed}:
            # A timer is tried again if it fails, and a cast is not.
            self._api.call_later(0, functools.partial(self._await_change, firewall_group["id"], _PAUSES))

    def _await_change(self, group_id: str, pauses: Sequence[float]) -> None:
        """The server casts before it commits, so a fetch may be too early to show the change."""
        self._refresh()
        if pauses and group_id not in self._pending:
            self._api.call_later(pauses[0], functools.partial(self._await_change, group_id, pauses[1:]))

    def _fetch(self) -> None:
        neutron = self._api.neutron
        assert neutron
        has_plugin = "FIREWALL_V2" in neutron.call("q-l3-plugin", "1.3", "get_service_plugin_list")
        method, host = "get_firewall_groups_for_project", self._api.view.host
        everyones = neutron.call(_PLUGIN, "1.0", method, host=host) if has_plugin else []
        self._api.set_status("plugin", None if has_plugin else "neutron-server has no firewall_v2 plugin")
        self._pending = {group["id"] for group in everyones if group["status"].startswith("PENDING")}
        by_port = {port_id: group for group in everyones for port_id in group["add-port-ids"]}
        before = {group["id"] for group in (self._groups or {}).values() if group}
        ports = (port.id for router in self._api.view.routers.values() for port in router.interfaces)
        self._groups = {port_id: by_port.get(port_id) for port_id in ports}
        self._policies.clear()
        self._api.set_ready(True)
        # A group that has left this host's ports waits for our word too.
        for group in everyones:
            has_left = group["id"] in before and group not in self._groups.values()
            if has_left and group["id"] in self._pending:
                self._report(group["id"], "ACTIVE" if group["add-port-ids"] else "INACTIVE")

    def _policies_of(self, group: Group) -> tuple[_Policy, _Policy]:
        if group["id"] not in self._policies:
            self._policies[group["id"]] = _policy_of(group, "ingress"), _policy_of(group, "egress")
        return self._policies[group["id"]]

    def _filter(self, router: RouterInfo) -> None:
        lists: list[tuple[_Policy, str | None, str | None]] = []
        problem, statuses = None, {}
        for port in router.interfaces:
            group = (self._groups or {}).get(port.id)
            if not group or not (group["ingress_firewall_policy_id"] or group["egress_firewall_policy_id"]):
                continue
            status = "ACTIVE" if group["admin_state_up"] else "DOWN"
            try:
                ingress, egress = self._policies_of(group)
            except ValueError as error:
                ingress, egress, status = _Policy(), _Policy(), "ERROR"
                problem = f"group {group['id']} denies everything: {error}"
            lists += [(egress, port.id, None), (ingress, None, port.id)]
            if group["status"] != status:
                statuses[group["id"]] = status
        if router.id in self._from_file:
            lists.append((self._from_file[router.id], None, None))
        self._api.set_chains(router.id, _chains(lists))
        self._api.set_status(router.id, problem, is_problem=True)
        for group_id, status in statuses.items():
            self._api.when_applied(router.id, functools.partial(self._report, group_id, status))

    def _report(self, group_id: str, status: str) -> None:
        # While the agent is offline, the next resync finds the status still pending.
        if (neutron := self._api.neutron) and neutron.is_connected:
            arguments = {"host": self._api.view.host, "fwg_id": group_id, "status": status}
            neutron.call(_PLUGIN, "1.0", "set_firewall_group_status", **arguments)
