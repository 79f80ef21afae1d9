"""Bandwidth limits on a router's floating IPs and on its gateway's addresses."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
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
# By router, and then by floating IP, or by None for the gateway.
FromFile = dict[tuple[str, str | None], Limits]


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
    def _targets(router: RouterInfo) -> Iterator[tuple[str, str | None, str | None]]:
        """Each address that can be limited, with its key in the file and its policy in Neutron."""

    def consume_api(self, api: L3AgentApi) -> None:
        self._api = api
        self._from_file: FromFile = {}
        self._policies: dict[str, Limits] = {}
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
        routers, neutron = self._api.view.routers.values(), self._api.neutron
        used = {policy for router in routers for *_, policy in self._targets(router) if policy}
        self._policies = {name: limits for name, limits in self._policies.items() if name in used}
        if neutron and neutron.is_connected and (missing := used - (self._policies.keys() - stale)):
            fetched = {each["id"]: _from_neutron(each) for each in neutron.pull(*_POLICY, id=sorted(missing))}
            self._policies |= {name: fetched.get(name, {}) for name in missing}
        for router in routers:
            if all(policy in (None, *self._policies) for *_, policy in self._targets(router)):
                self._api.set_chains(router.id, self._chains(router))
        self._api.set_ready(used <= self._policies.keys())

    def _chains(self, router: RouterInfo) -> list[Chain]:
        arriving, leaving, gateway = [], [], router.gateway
        for address, key, policy in self._targets(router) if gateway else ():
            assert gateway
            limits = self._from_file.get((router.id, key)) or self._policies.get(policy or "", {})
            if "ingress" in limits:
                arriving.append(Rule(limits["ingress"], in_port=gateway.id, destination=address))
            if "egress" in limits:
                leaving.append(Rule(limits["egress"], out_port=gateway.id, source=address))
        chains = Chain("ingress", arriving, Stage.ARRIVAL), Chain("egress", leaving, Stage.DEPARTURE)
        return [chain for chain in chains if chain.rules]


class FloatingIpQos(_RouterQos):
    """Bandwidth limits on floating IPs."""

    @classmethod
    def read_section(cls, section: Section) -> FromFile:
        found: FromFile = {}
        for entry in section.entries("limits").values():
            router_id, address = entry.need("router", entry.router), entry.need("floating_ip", entry.address)
            limits, router = _read_limits(entry), entry.find_router(router_id or "")
            if not (router_id and address):
                continue
            if router and all(each.address != address for each in router.floating_ips):
                entry.fail(f"'{address}' is not a floating IP of router {router_id!r}", "floating_ip")
            if found.setdefault((router_id, str(address)), limits) is not limits:
                entry.fail(f"'{address}' has limits already; keep one entry", "floating_ip")
        return found

    @staticmethod
    def _targets(router: RouterInfo) -> Iterator[tuple[str, str | None, str | None]]:
        policies = dict(router.floating_ip_policies)
        return ((str(each.address), str(each.address), policies.get(each.id)) for each in router.floating_ips)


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
            if found.setdefault((router_id, None), limits) is not limits:
                entry.fail(f"router {router_id!r} has limits already; keep one entry", "router")
        return found

    @staticmethod
    def _targets(router: RouterInfo) -> Iterator[tuple[str, str | None, str | None]]:
        addresses = router.gateway.addresses if router.gateway else ()
        return ((str(each.ip), None, router.qos_policy_id) for each in addresses if each.version == 4)
