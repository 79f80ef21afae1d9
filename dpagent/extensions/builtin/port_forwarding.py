"""Leading ports of an external address to guests, from the model file and from Neutron's API."""

import bisect
import functools
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from ipaddress import IPv4Address, IPv6Address, ip_address
from typing import Any, NamedTuple

from dpagent.extensions.api import (
    Chain,
    Dnat,
    L3AgentApi,
    L3Extension,
    Location,
    RouterInfo,
    RouterPort,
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
    # Neutron has checked its internal_ip. The extension is not told where its port is.
    is_from_neutron: bool = False


def _inner_address(forwarding: Forwarding, router: RouterInfo, guest: Location) -> Address | None:
    cidrs = [cidr for port in router.interfaces if port.network_id == guest.network_id for cidr in port.cidrs]
    reached = (ip for ip in guest.fixed_ips if ip.version == 4 and any(ip in cidr for cidr in cidrs))
    return next((ip for ip in reached if forwarding.internal_ip in (None, ip)), None)


def _outer_address(external_ip: Address | None, router: RouterInfo | None) -> Address | None:
    own = router.gateway.addresses if router and router.gateway else ()
    return external_ip or next((each.ip for each in own if each.version == 4), None)


def _obstacles(
    external_ips: Iterable[Address | None], router: RouterInfo, where: str = ""
) -> dict[Address | None, str | None]:
    """Why the router can't forward the ports of each."""
    taken = {int(each.address) for each in router.floating_ips if each.fixed_ip}

    def obstacle(address: Address | None) -> str | None:
        if not router.gateway:
            return f"router {router.id} has no external gateway{where}"
        if address is None:
            return f"the gateway of router {router.id} has no IPv4 address"
        if address.version != 4 or not any(address in cidr for cidr in router.gateway.cidrs):
            hint = "" if where else "; leave it out to use the gateway's own address"
            return f"external_ip '{address}' is not an IPv4 address on the router's external network{hint}"
        if int(address) in taken:
            return f"external_ip '{address}' is a floating IP, all of whose ports are taken"
        return None

    return {each: obstacle(_outer_address(each, router)) for each in external_ips}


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
    router, guest = rule.find_bare_router(router_id), rule.find_port(port_id)
    if router and guest and not _inner_address(forwarding, router, guest):
        rule.fail(f"port {port_id!r} has no such IPv4 address on a subnet in the router's interfaces", "port")
    return forwarding


def _check_together(section: Section, forwardings: Mapping[str, Forwarding]) -> None:
    """Many rules share an external address, so each address is checked once."""
    # By router and by external_ip.
    names = defaultdict[str, defaultdict[Address | None, list[str]]](lambda: defaultdict(list))
    for (router_id, external_ip), run in itertools.groupby(forwardings, lambda name: forwardings[name][:2]):
        names[router_id][external_ip] += run
    # By external network and address, then by router.
    users = defaultdict[tuple[str | None, Address | None], dict[str, list[str]]](dict)
    for router_id, by_address in names.items():
        router = section.find_bare_router(router_id)
        network_id = router.gateway.network_id if router and router.gateway else None
        for external_ip, fault in _address_faults(section, router, by_address) if router else ():
            for name in by_address[external_ip]:
                section.fail_entry("rules", name, fault, "external_ip")
        for external_ip, own in by_address.items():
            users[network_id, _outer_address(external_ip, router)].setdefault(router_id, []).extend(own)
    for (_, address), by_router in users.items():
        first, *others = sorted(map(sorted, by_router.values()))
        for name in itertools.chain(*others) if address else ():
            fault = f"external_ip '{address}' is on another router in rule {first[0]!r}"
            section.fail_entry("rules", name, fault, "external_ip")
        for own in (first, *others):
            for name, other in _overlaps(own, forwardings):
                section.fail_entry(
                    "rules", name, f"external_port overlaps that of rule {other!r}", "external_port"
                )


def _address_faults(
    section: Section, router: RouterInfo, external_ips: Iterable[Address | None]
) -> Iterator[tuple[Address | None, str]]:
    gateway = router.gateway
    for address, obstacle in _obstacles(external_ips, router).items():
        holder = gateway and address and section.holder_of(gateway.network_id, address)
        # A gateway may get its address later, by DHCP.
        if obstacle and (address or not gateway):
            yield address, obstacle
        elif gateway and holder and holder != gateway.id:
            # Only the whole router tells whether it is one of its own floating IPs.
            obstacle = _obstacles([address], section.find_router(router.id) or router)[address]
            yield address, obstacle or f"external_ip '{address}' is already used by {holder}"


def _overlaps(names: list[str], forwardings: Mapping[str, Forwarding]) -> Iterator[tuple[str, str]]:
    """Each rule whose ports an earlier one has, with that one."""
    # By protocol: each range as its start, its stop and its rule's name, in order.
    ranges = defaultdict[str, list[tuple[int, int, str]]](list)
    for name in names:
        ports, taken = forwardings[name].external_ports, ranges[forwardings[name].protocol]
        at = bisect.bisect(taken, (ports.stop,))
        if at and taken[at - 1][1] > ports.start:
            yield name, taken[at - 1][2]
        else:
            taken.insert(at, (ports.start, ports.stop, name))


class _Plan:
    """The rules of one router. It works out again only those whose forwarding or guest has changed."""

    def __init__(self) -> None:
        self.rules: list[Rule] = []
        self.addresses: set[str] = set()
        self.problems: dict[str, str] = {}
        self._inputs: object = None
        self._gateway: RouterPort | None = None
        self._interfaces: set[RouterPort] = set()
        self._obstacles: dict[Address | None, str | None] = {}
        # By name: what it was made of, and the rule or why there is none.
        self._outcomes: dict[str, tuple[Forwarding, Location | None, Rule | str]] = {}

    def update(
        self, router: RouterInfo, forwardings: Mapping[str, Forwarding], locations: Mapping[str, Location]
    ) -> None:
        inputs = router.ports, router.floating_ips, forwardings, locations
        if inputs == self._inputs:
            return
        external_ips = {
            address for address, _ in itertools.groupby(each.external_ip for each in forwardings.values())
        }
        obstacles = _obstacles(external_ips, router, " here")
        is_same = router.gateway == self._gateway and all(
            self._obstacles.get(address, why) == why for address, why in obstacles.items()
        )
        earlier, self._outcomes = self._outcomes if is_same else {}, {}
        changed_networks = {port.network_id for port in self._interfaces ^ set(router.interfaces)}
        for name, forwarding in forwardings.items():
            guest, known = locations.get(forwarding.port), earlier.get(name)
            if (
                not known
                or known[:2] != (forwarding, guest)
                or (guest and guest.network_id in changed_networks)
            ):
                known = forwarding, guest, _rule(forwarding, router, guest, obstacles[forwarding.external_ip])
            self._outcomes[name] = known
        self._inputs, self._obstacles = inputs, obstacles
        self._gateway, self._interfaces = router.gateway, set(router.interfaces)
        self.rules = [rule for _, _, rule in self._outcomes.values() if isinstance(rule, Rule)]
        self.problems = {name: why for name, (_, _, why) in self._outcomes.items() if isinstance(why, str)}
        self.addresses = {str(each) for each, _ in itertools.groupby(rule.destination for rule in self.rules)}


def _rule(
    forwarding: Forwarding, router: RouterInfo, guest: Location | None, obstacle: str | None
) -> Rule | str:
    """Or why there is none."""
    if forwarding.protocol not in _PROTOCOLS:
        return f"the protocol {forwarding.protocol} is not supported"
    address = forwarding.internal_ip
    if not forwarding.is_from_neutron:
        address = _inner_address(forwarding, router, guest) if guest else None
    if obstacle or not address:
        return obstacle or f"the router does not reach port {forwarding.port}"
    same_ports = forwarding.internal_ports == forwarding.external_ports
    return Rule(
        Dnat(address, None if same_ports else forwarding.internal_ports),
        protocol=forwarding.protocol,
        destination=_outer_address(forwarding.external_ip, router),
        destination_ports=forwarding.external_ports,
    )


def _from_neutron(item: Mapping[str, Any]) -> Forwarding:
    outer, inner = (
        Section.port_range(str(item.get(f"{side}_port_range") or item[f"{side}_port"]))
        for side in ("external", "internal")
    )
    external_ip, internal_ip = (
        ip_address(item[key]) for key in ("floating_ip_address", "internal_ip_address")
    )
    return Forwarding(
        item["router_id"],
        external_ip,
        item["protocol"],
        outer,
        item["internal_port_id"],
        internal_ip,
        inner,
        True,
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
        found = {name: each for name, each in section.read_entries("rules", _read_rule).items() if each}
        _check_together(section, found)
        return found

    def consume_api(self, api: L3AgentApi) -> None:
        self._api = api
        self._from_file: dict[str, Forwarding] = {}
        # Neutron's, by floating IP and then by id.
        self._fetched: dict[str, dict[str, Forwarding]] = {}
        self._by_router: dict[str, dict[str, Forwarding]] = {}
        self._plans: dict[str, _Plan] = {}
        self._knows_all = api.neutron is None
        self._reported: dict[str, dict[str, str]] = {}
        self._shown: set[str] = set()
        if api.neutron:
            api.set_ready(False)
            api.neutron.subscribe(*_OBJECT, self._pushed)

    def handle_section(self, section: dict[str, Forwarding] | None) -> None:
        self._from_file = section or {}
        self._sort_by_router()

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
        self._sort_by_router()
        self._knows_all |= known <= self._fetched.keys()
        self._api.set_ready(self._knows_all)

    def _forward_all(self) -> None:
        """Until Neutron has been asked, the routers keep what they had."""
        if not self._knows_all:
            return
        view, problems = self._api.view, dict[str, str]()
        self._plans = {name: self._plans.get(name) or _Plan() for name in view.routers}
        for router in view.routers.values():
            plan = self._plans[router.id]
            plan.update(router, self._by_router.get(router.id, {}), view.locations)
            self._api.set_chains(
                router.id, [Chain("forwardings", plan.rules, Stage.DNAT)] if plan.rules else []
            )
            self._api.set_addresses(
                router.id, [(router.gateway.id, each) for each in plan.addresses if router.gateway]
            )
            self._report_floating_ips(router)
            problems |= {name: f"rule {name}: {why}" for name, why in plan.problems.items()}
        for name in self._shown | problems.keys():
            self._api.set_status(name, problems.get(name), is_problem=True)
        self._shown = set(problems)

    def _sort_by_router(self) -> None:
        everyones = dict(self._from_file)
        for group in self._fetched.values():
            everyones |= group
        self._by_router = defaultdict(dict)
        for name in sorted(everyones):
            self._by_router[everyones[name].router][name] = everyones[name]

    def _report_floating_ips(self, router: RouterInfo) -> None:
        status = "ACTIVE" if router.gateway else "ERROR"
        # A floating IP is on one router, so its first forwarding tells which.
        firsts = ((name, next(iter(group.values()))) for name, group in self._fetched.items() if group)
        statuses = {name: status for name, each in firsts if each.router == router.id}
        if self._api.neutron and self._reported.get(router.id, {}) != statuses:
            self._reported[router.id] = statuses
            self._api.when_applied(router.id, functools.partial(self._report, router.id, statuses))

    def _report(self, router_id: str, statuses: dict[str, str]) -> None:
        if (neutron := self._api.neutron) and neutron.is_connected:
            neutron.call(
                "q-l3-plugin", "1.1", "update_floatingip_statuses", router_id=router_id, fip_statuses=statuses
            )
