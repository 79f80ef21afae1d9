"""Leading ports of an external address to guests, from the model file and from Neutron's API."""

import bisect
import functools
from collections import defaultdict
from collections.abc import Iterator, Mapping
from ipaddress import IPv4Address, IPv6Address, ip_address
from typing import Any, NamedTuple

from dpagent.extensions.api import (
    Chain,
    Dnat,
    L3AgentApi,
    L3Extension,
    Location,
    RouterInfo,
    Rule,
    Section,
    Stage,
    View,
)

_OBJECT = "PortForwarding", "1.3"
_PROTOCOLS = ("tcp", "udp", "sctp")

Address = IPv4Address | IPv6Address


class Forwarding(NamedTuple):
    router: str
    # None takes the gateway's own address, whatever that is at the time.
    external_ip: Address | None
    protocol: str
    external_ports: range
    port: str
    # None takes the port's first address that the router reaches.
    internal_ip: Address | None
    internal_ports: range


def _inner_address(forwarding: Forwarding, router: RouterInfo, guest: Location) -> Address | None:
    cidrs = [cidr for port in router.interfaces if port.network_id == guest.network_id for cidr in port.cidrs]
    reached = (ip for ip in guest.fixed_ips if ip.version == 4 and any(ip in cidr for cidr in cidrs))
    return next((ip for ip in reached if forwarding.internal_ip in (None, ip)), None)


def _outer_address(forwarding: Forwarding, router: RouterInfo | None) -> Address | None:
    own = router.gateway.addresses if router and router.gateway else ()
    return forwarding.external_ip or next((each.ip for each in own if each.version == 4), None)


def _obstacle(forwarding: Forwarding, router: RouterInfo, where: str = "") -> str | None:
    address = _outer_address(forwarding, router)
    if not router.gateway:
        return f"router {router.id} has no external gateway{where}"
    if address is None:
        return f"the gateway of router {router.id} has no IPv4 address"
    if address.version != 4 or not any(address in cidr for cidr in router.gateway.cidrs):
        hint = "" if where else "; leave it out to use the gateway's own address"
        return f"external_ip '{address}' is not an IPv4 address on the router's external network{hint}"
    if any(each.address == address and each.fixed_ip for each in router.floating_ips):
        return f"external_ip '{address}' is a floating IP, all of whose ports are taken"
    return None


def _external_network(section: Section, router_id: str) -> str | None:
    router = section.find_router(router_id)
    return router.gateway.network_id if router and router.gateway else None


def _read_rule(rule: Section) -> Forwarding | None:
    router_id, external_ip = rule.need("router", rule.router), rule.get("external_ip", rule.address)
    protocol, port_id = rule.need("protocol", rule.one_of(*_PROTOCOLS)), rule.need("port", rule.port)
    outer, inner = rule.need("external_port", rule.port_range), rule.need("internal_port", rule.port_range)
    internal_ip = rule.get("internal_ip_address", rule.address)
    if not (router_id and protocol and port_id and outer and inner) or (
        rule.has("external_ip") and not external_ip
    ):
        return None
    if len(inner) not in (1, len(outer)):
        rule.fail("internal_port must be one port, or a range as long as external_port", "internal_port")
    forwarding = Forwarding(router_id, external_ip, protocol, outer, port_id, internal_ip, inner)
    if (router := rule.find_router(router_id)) and (port := rule.find_port(port_id)):
        gateway = router.gateway
        holder = gateway and external_ip and rule.holder_of(gateway.network_id, external_ip)
        # A gateway may get its address later, by DHCP.
        if (external_ip or not gateway) and (obstacle := _obstacle(forwarding, router)):
            rule.fail(obstacle, "external_ip")
        elif gateway and holder and holder != gateway.id:
            rule.fail(f"external_ip '{external_ip}' is already used by {holder}", "external_ip")
        if not _inner_address(forwarding, router, port):
            rule.fail(
                f"port {port_id!r} has no such IPv4 address on a subnet in the router's interfaces", "port"
            )
    return forwarding


def _from_neutron(item: Mapping[str, Any]) -> Forwarding:
    outer, inner = (
        Section.port_range(str(item.get(f"{side}_port_range") or item[f"{side}_port"]))
        for side in ("external", "internal")
    )
    external_ip, internal_ip = (
        ip_address(item[key]) for key in ("floating_ip_address", "internal_ip_address")
    )
    return Forwarding(
        item["router_id"], external_ip, item["protocol"], outer, item["internal_port_id"], internal_ip, inner
    )


_DESCRIPTIONS = {
    "rules": "Forwardings, by id.",
    "router": "The router's id.",
    "external_ip": "The address that connections arrive at. The default is the gateway's own.",
    "protocol": "The connections' protocol.",
    "external_port": "The port that they arrive at, or a range such as 8000:8099.",
    "port": "The id of the guest's port.",
    "internal_port": "The guest's port, or a range as long as external_port.",
    "internal_ip_address": "Which of the guest's addresses gets them.",
}


class PortForwarding(L3Extension):
    """Ports of a router's external address that lead to guests."""

    descriptions = _DESCRIPTIONS

    @classmethod
    def read_section(cls, section: Section) -> dict[str, Forwarding]:
        found: dict[str, Forwarding] = {}
        first_on_address: dict[tuple[str | None, Address | None], str] = {}
        # Each range as its start, its stop and its rule's name, in order.
        ranges: defaultdict[tuple[str, Address | None, str], list[tuple[int, int, str]]] = defaultdict(list)
        for name, rule in section.entries("rules").items():
            if not (new := _read_rule(rule)):
                continue
            found[name], ours = new, new.external_ports
            address = _outer_address(new, rule.find_router(new.router))
            first = first_on_address.setdefault((_external_network(rule, new.router), address), name)
            if address and found[first].router != new.router:
                rule.fail(f"external_ip '{address}' is on another router in rule {first!r}", "external_ip")
            taken = ranges[new.router, address, new.protocol]
            at = bisect.bisect(taken, (ours.stop,))
            if at and taken[at - 1][1] > ours.start:
                rule.fail(f"external_port overlaps that of rule {taken[at - 1][2]!r}", "external_port")
            else:
                taken.insert(at, (ours.start, ours.stop, name))
        return found

    def consume_api(self, api: L3AgentApi) -> None:
        self._api = api
        self._from_file: dict[str, Forwarding] = {}
        # Neutron's, by floating IP and then by id.
        self._fetched: dict[str, dict[str, Forwarding]] = {}
        self._knows_all = api.neutron is None
        self._reported: dict[str, dict[str, str]] = {}
        self._shown: set[str] = set()
        if api.neutron:
            api.set_ready(False)
            api.neutron.subscribe(*_OBJECT, self._pushed)

    def handle_section(self, section: dict[str, Forwarding] | None) -> None:
        self._from_file = section or {}

    def _floating_ips(self) -> set[str]:
        routers = self._api.view.routers.values()
        return {each.id for router in routers for each in router.floating_ips if not each.fixed_ip}

    def handle_resync(self) -> None:
        self._reported.clear()
        self._fetch(self._floating_ips() | self._fetched.keys())
        self._forward_all()

    def handle_view(self, view: View) -> None:
        missing = self._floating_ips() - self._fetched.keys()
        if (neutron := self._api.neutron) and neutron.is_connected and (missing or not self._knows_all):
            self._fetch(missing)
        self._forward_all()

    def _pushed(self, event: str, item: Mapping[str, Any]) -> None:
        def refresh() -> None:
            self._fetch({item["floatingip_id"]})
            self._forward_all()

        # Pushes may overtake each other, so one only says what to fetch. A timer is tried again if it fails.
        if item.get("router_id") in self._api.view.routers or item["floatingip_id"] in self._fetched:
            self._api.call_later(0, refresh)

    def _fetch(self, floating_ips: set[str]) -> None:
        assert self._api.neutron
        items = self._api.neutron.pull(*_OBJECT, floatingip_id=sorted(floating_ips)) if floating_ips else []
        known = self._floating_ips()
        self._fetched = {name: each for name, each in self._fetched.items() if each or name in known}
        self._fetched |= {name: {} for name in floating_ips}
        for item in items:
            self._fetched[item["floatingip_id"]][item["id"]] = _from_neutron(item)
        self._knows_all |= known <= self._fetched.keys()
        self._api.set_ready(self._knows_all)

    def _forward_all(self) -> None:
        """Until Neutron has been asked, the routers keep what they had."""
        if not self._knows_all:
            return
        problems: dict[str, str] = {}
        for router in self._api.view.routers.values():
            rules = list(self._rules(router, problems))
            self._api.set_chains(router.id, [Chain("forwardings", rules, Stage.DNAT)] if rules else [])
            outer = {rule.destination for rule in rules}
            addresses = [(router.gateway.id, str(address)) for address in outer if router.gateway]
            self._api.set_addresses(router.id, addresses)
            self._report_floating_ips(router)
        for name in self._shown | problems.keys():
            self._api.set_status(name, problems.get(name), is_problem=True)
        self._shown = set(problems)

    def _rules(self, router: RouterInfo, problems: dict[str, str]) -> Iterator[Rule]:
        everyones = self._from_file | {
            name: each for group in self._fetched.values() for name, each in group.items()
        }
        for name, forwarding in sorted(each for each in everyones.items() if each[1].router == router.id):
            address, location = forwarding.internal_ip, self._api.view.locations.get(forwarding.port)
            if name in self._from_file:
                address = _inner_address(forwarding, router, location) if location else None
            obstacle = _obstacle(forwarding, router, " here")
            if forwarding.protocol not in _PROTOCOLS:
                obstacle = f"the protocol {forwarding.protocol} is not supported"
            if obstacle or not address:
                why = obstacle or f"the router does not reach port {forwarding.port}"
                problems[name] = f"rule {name}: {why}"
                continue
            same_ports = forwarding.internal_ports == forwarding.external_ports
            yield Rule(
                Dnat(address, None if same_ports else forwarding.internal_ports),
                protocol=forwarding.protocol,
                destination=_outer_address(forwarding, router),
                destination_ports=forwarding.external_ports,
            )

    def _report_floating_ips(self, router: RouterInfo) -> None:
        status = "ACTIVE" if router.gateway else "ERROR"
        fetched = ((name, each) for name, group in self._fetched.items() for each in group.values())
        statuses = {name: status for name, each in fetched if each.router == router.id}
        if self._api.neutron and self._reported.get(router.id, {}) != statuses:
            self._reported[router.id] = statuses
            self._api.when_applied(router.id, functools.partial(self._report, router.id, statuses))

    def _report(self, router_id: str, statuses: dict[str, str]) -> None:
        if (neutron := self._api.neutron) and neutron.is_connected:
            neutron.call(
                "q-l3-plugin", "1.1", "update_floatingip_statuses", router_id=router_id, fip_statuses=statuses
            )
