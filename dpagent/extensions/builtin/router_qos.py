"""Bandwidth limits on a router's floating IPs and on its gateway's addresses."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Mapping
from ipaddress import IPv4Address, IPv6Address
from typing import Any

from dpagent.extensions.api import (
    Chain,
    L3AgentApi,
    L3Extension,
    Limit,
    RouterInfo,
    Rule,
    Section,
    Stage,
    View,
)

_POLICY = "QosPolicy", "1.10"
_HIGHEST = 2**31 - 1
# As the guest sees it: ingress is towards the guest.
_DIRECTIONS = "ingress", "egress"

# By direction.
Limits = Mapping[str, Limit]
# By router, and then by floating IP as a number, or by None for the gateway.
FromFile = dict[str, dict[int | None, Limits]]
Address = IPv4Address | IPv6Address
# An address that can be limited, with its key in the file and its policy in Neutron.
_Target = tuple[Address, int | None, str | None]


def _read_limits(entry: Section) -> Limits:
    limits = {}
    for direction in _DIRECTIONS:
        keys = f"{direction}_kbps", f"{direction}_burst_kbps"
        rate, burst = (entry.get(key, entry.number(1, _HIGHEST)) for key in keys)
        if rate:
            limits[direction] = Limit(rate, burst=burst or 0)
        elif burst and not entry.has(keys[0]):
            entry.fail(f"{keys[1]} needs {keys[0]}", keys[1])
    return limits


def _from_neutron(policy: Mapping[str, Any]) -> Limits:
    """As with Neutron's own agent, only bandwidth limits count, and a rate of 0 is none."""
    return {
        rule["direction"]: Limit(
            min(rule["max_kbps"], _HIGHEST), burst=min(rule["max_burst_kbps"] or 0, _HIGHEST)
        )
        for rule in policy.get("rules") or ()
        if rule["object_name"] == "QosBandwidthLimitRule" and rule["max_kbps"]
    }


class _Plan:
    """The chains of one router. It makes rules only for the addresses whose limits have changed."""

    def __init__(self) -> None:
        self.chains: list[Chain] = []
        self._inputs: object = None
        # By address: what its rules were made of, its ingress rule, and its egress rule.
        self._made: dict[int, tuple[object, Rule | None, Rule | None]] = {}

    def update(
        self,
        router: RouterInfo,
        targets: list[_Target],
        from_file: Mapping[int | None, Limits],
        policies: Mapping[str, Limits],
    ) -> None:
        port_id = router.gateway.id if router.gateway else None
        if (inputs := (port_id, targets, from_file, policies)) == self._inputs:
            return
        earlier, self._made, self._inputs = self._made, {}, inputs
        for address, key, policy in targets if port_id else ():
            limits, known = from_file.get(key) or policies.get(policy or "", {}), earlier.get(int(address))
            if not known or known[0] != (port_id, limits):
                ingress, egress = map(limits.get, _DIRECTIONS)
                known = (
                    (port_id, limits),
                    Rule(ingress, in_port=port_id, destination=str(address)) if ingress else None,
                    Rule(egress, out_port=port_id, source=str(address)) if egress else None,
                )
            self._made[int(address)] = known
        chains = (
            Chain("ingress", [rule for _, rule, _ in self._made.values() if rule], Stage.ARRIVAL),
            Chain("egress", [rule for _, _, rule in self._made.values() if rule], Stage.DEPARTURE),
        )
        self.chains = [chain for chain in chains if chain.rules]


_DESCRIPTIONS = {
    "limits": "Limits, by id.",
    "router": "The router's id.",
    "floating_ip": "One of that router's floating IPs.",
    "egress_kbps": "The limit towards the outside, in kilobits a second.",
    "egress_burst_kbps": "The burst of egress_kbps, in kilobits.",
    "ingress_kbps": "The limit from the outside, in kilobits a second.",
    "ingress_burst_kbps": "The burst of ingress_kbps, in kilobits.",
}


class _RouterQos(L3Extension, ABC):
    descriptions = _DESCRIPTIONS

    @staticmethod
    @abstractmethod
    def _targets(router: RouterInfo) -> list[_Target]: ...

    def consume_api(self, api: L3AgentApi) -> None:
        self._api = api
        self._from_file: FromFile = {}
        self._policies: dict[str, Limits] = {}
        self._plans: dict[str, _Plan] = {}
        if api.neutron:
            # Until Neutron has been asked, the routers keep the limits that they had.
            api.set_ready(False)
            api.neutron.subscribe(*_POLICY, self._pushed)

    def handle_section(self, section: FromFile | None) -> None:
        self._from_file = section or {}

    def handle_view(self, view: View) -> None:
        self._refresh(set())

    def handle_resync(self) -> None:
        self._refresh(set(self._policies))

    def _pushed(self, event: str, policy: Mapping[str, Any]) -> None:
        # Pushes may overtake each other, so one only says what to fetch. A timer is tried again if it fails.
        if policy["id"] in self._policies:
            self._api.call_later(0, lambda: self._refresh({policy["id"]}))

    def _refresh(self, stale: set[str]) -> None:
        routers, neutron = self._api.view.routers, self._api.neutron
        targets = {name: self._targets(router) for name, router in routers.items()}
        needed = {name: {policy for _, _, policy in own if policy} for name, own in targets.items()}
        used = set[str]().union(*needed.values())
        self._policies = {name: limits for name, limits in self._policies.items() if name in used}
        if neutron and neutron.is_connected and (missing := used - (self._policies.keys() - stale)):
            fetched = {each["id"]: _from_neutron(each) for each in neutron.pull(*_POLICY, id=sorted(missing))}
            self._policies |= {name: fetched.get(name, {}) for name in missing}
        self._plans = {name: self._plans.get(name) or _Plan() for name in routers}
        for name, router in routers.items():
            if needed[name] <= self._policies.keys():
                policies = {each: self._policies[each] for each in needed[name]}
                self._plans[name].update(router, targets[name], self._from_file.get(name, {}), policies)
                self._api.set_chains(name, self._plans[name].chains)
        self._api.set_ready(used <= self._policies.keys())


def _read_floating_ip(entry: Section) -> tuple[str, Address, Limits] | None:
    router_id, address = entry.need("router", entry.router), entry.need("floating_ip", entry.address)
    limits = _read_limits(entry)
    return (router_id, address, limits) if router_id and address else None


class FloatingIpQos(_RouterQos):
    """Bandwidth limits on floating IPs."""

    @classmethod
    def read_section(cls, section: Section) -> FromFile:
        @functools.cache
        def floating_ips(router_id: str) -> set[int] | None:
            router = section.find_router(router_id)
            return {int(each.address) for each in router.floating_ips} if router else None

        found: FromFile = {}
        for name, entry in section.read_entries("limits", _read_floating_ip).items():
            if not entry:
                continue
            router_id, address, limits = entry
            key, known, own = int(address), floating_ips(router_id), found.setdefault(router_id, {})
            if known is not None and (key not in known or address.version != 4):
                fault = f"'{address}' is not a floating IP of router {router_id!r}"
                section.fail_entry("limits", name, fault, "floating_ip")
            if key in own:
                section.fail_entry(
                    "limits", name, f"'{address}' has limits already; keep one entry", "floating_ip"
                )
            own[key] = limits
        return found

    @staticmethod
    def _targets(router: RouterInfo) -> list[_Target]:
        policies = dict(router.floating_ip_policies)
        return [(each.address, int(each.address), policies.get(each.id)) for each in router.floating_ips]


class GatewayQos(_RouterQos):
    """Bandwidth limits on routers' own external addresses."""

    @classmethod
    def read_section(cls, section: Section) -> FromFile:
        found: FromFile = {}
        for entry in section.entries("limits").values():
            router_id, limits = entry.need("router", entry.router), _read_limits(entry)
            if not router_id:
                continue
            if (router := entry.find_router(router_id)) and not router.gateway:
                entry.fail(f"router {router_id!r} has no external gateway", "router")
            if found.setdefault(router_id, {}).setdefault(None, limits) is not limits:
                entry.fail(f"router {router_id!r} has limits already; keep one entry", "router")
        return found

    @staticmethod
    def _targets(router: RouterInfo) -> list[_Target]:
        addresses = router.gateway.addresses if router.gateway else ()
        return [(each.ip, None, router.qos_policy_id) for each in addresses if each.version == 4]
