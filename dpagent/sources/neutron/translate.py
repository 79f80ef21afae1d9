"""From the mirror to a Model. What can't be used is skipped, or blocks its port if it bears on security.

Each update translates only the records that have changed, and those that rest on them.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Set
from functools import partial
from typing import NamedTuple, TypeVar

from dpagent.common.layered import differing
from dpagent.model import values
from dpagent.model.resources import (
    DHCP_OWNER,
    GATEWAY_OWNER,
    SNAT_OWNER,
    AddressGroup,
    Host,
    Model,
    Network,
    Port,
    Prefix,
    Router,
    Rule,
    SecurityGroup,
    SubPort,
)
from dpagent.model.store import Delta
from dpagent.sources.neutron import conversions, distribution, records, routers, unbuilt
from dpagent.sources.neutron.conversions import attempt
from dpagent.sources.neutron.ha_reports import ha_ports
from dpagent.sources.neutron.mirror import Mirror
from dpagent.sources.neutron.tables import Table, Union

_T = TypeVar("_T")
_R = TypeVar("_R")


class _Basis(NamedTuple):
    """All that a translation rests on, but for the ports."""

    networks: Mapping[str, records.Network]
    groups: Mapping[str, records.SecurityGroup]
    address_groups: Mapping[str, records.AddressGroup]
    routers: Mapping[str, records.Router]
    trunks: Mapping[str, records.Trunk]
    parents: Mapping[str, str]
    tunnel_ips: Mapping[str, str | None]
    routing_macs: Mapping[str, str]
    dhcp_networks: Set[str]
    plugged: Set[str]
    dns_domain: str | None

    @classmethod
    def of(cls, mirror: Mirror) -> "_Basis":
        return cls(
            dict(mirror.networks),
            dict(mirror.groups),
            dict(mirror.address_groups),
            dict(mirror.routers),
            dict(mirror.trunks),
            mirror.parents,
            mirror.tunnel_ips,
            mirror.routing_macs,
            set(mirror.dhcp_networks),
            mirror.plugged,
            mirror.dns_domain,
        )


class Translation:
    """`model` is changed in place, so another thread gets only what `take_delta` gives."""

    def __init__(self, mirror: Mirror, extensions: Collection[str] = ()) -> None:
        self.warnings: list[str] = []
        self.gaps: list[unbuilt.Gap] = []
        self.has_routers = False
        self._extensions = extensions
        self._hosts = Table[Host]()
        self._networks = Table[Network]()
        self._ports = Table[Port]()
        self._groups = Table[SecurityGroup]()
        self._address_groups = Table[AddressGroup]()
        self._routers = Table[Router]()
        self.model = Model(
            self._hosts, self._networks, self._ports, self._groups, self._address_groups, self._routers
        )
        # By each record's kind and id.
        self._warnings: dict[tuple[str, str], list[str]] = {}
        # What was last translated.
        self._mirror = Mirror(mirror.host)
        self._basis = _Basis.of(self._mirror)
        self._records: dict[str, records.Port] = {}
        self._local: dict[str, records.Port] = {}
        # As they would be without trunks.
        self._plain_ports: dict[str, Port] = {}
        self._rules: defaultdict[str, Union[records.Rule, Rule]] = defaultdict(Union)
        self._addresses: defaultdict[str, Union[str, Prefix]] = defaultdict(Union)
        # A remote group becomes a list of addresses, so its members' networks need not be known here.
        self._members: dict[str, Union[str, Prefix]] = {}
        self.update(mirror, ())

    def take_delta(self) -> Delta:
        """What has changed since the last call."""
        return Delta(
            self._hosts.take_changes(),
            self._networks.take_changes(),
            self._ports.take_changes(),
            self._groups.take_changes(),
            self._address_groups.take_changes(),
            self._routers.take_changes(),
            [],
        )

    def update(self, mirror: Mirror, changed_ports: Iterable[str]) -> None:
        """`changed_ports` matters only if the mirror is the same as last time."""
        ports = set(changed_ports if mirror is self._mirror else differing(self._records, mirror.ports.bare))
        self._mirror, old, new = mirror, self._basis, _Basis.of(mirror)
        for name in {
            *differing(old.tunnel_ips, new.tunnel_ips),
            *differing(old.routing_macs, new.routing_macs),
        }:
            self._hosts.put(name, self._attempt("host", name, name, partial(conversions.host, mirror=mirror)))
        networks = {*differing(old.networks, new.networks), *(old.dhcp_networks ^ new.dhcp_networks)}
        self._update_networks(
            networks | {each.network_id for each in self._sides(ports) if each.device_owner == DHCP_OWNER}
        )
        groups, lists = differing(old.groups, new.groups), differing(old.address_groups, new.address_groups)
        reshaped = {name for name in groups if self._update_group(name)}
        self._update_remotes(ports, set(lists), has_other_names=bool(groups or lists))

        changed_routers = set(differing(old.routers, new.routers))
        ports |= self._resting_on(new, networks, reshaped, changed_routers)
        changed_routers |= self._routers_with(self._sides(ports))
        has_local = self._update_ports(ports, set(differing(old.trunks, new.trunks)))
        self._update_routers(changed_routers)
        if has_local or networks or changed_routers:
            served = [
                mirror.routers[name] for name, each in sorted(self._routers.items()) if not each.problem
            ]
            local = [self._local[name] for name in sorted(self._local) if name in self._ports]
            self.gaps = list(unbuilt.gaps(local, mirror.networks, served, self._extensions))
        holders: list[Mirror | records.Network | records.SecurityGroup]
        holders = [mirror, *mirror.networks.values(), *mirror.groups.values()]
        self.warnings = [
            *(text for each in holders for text in each.skipped.values()),
            *(text for _, texts in sorted(self._warnings.items()) for text in texts),
        ]
        self._basis, self.has_routers = new, mirror.knows_routers

    def _attempt(
        self,
        kind: str,
        name: str,
        record: _R | None,
        convert: Callable[[_R], _T],
        more: list[str] | None = None,
    ) -> _T | None:
        """Replaces the record's warnings. `convert` may add some to `more`."""
        warnings = [] if more is None else more
        result = attempt(f"{kind} {name}", record, convert, warnings)
        self._warnings.pop((kind, name), None)
        if warnings:
            self._warnings[kind, name] = sorted(warnings)
        return result

    def _sides(self, port_ids: Iterable[str]) -> list[records.Port]:
        """These ports as they were last translated, and as they are now."""
        tables = self._records, self._mirror.ports
        return [table[name] for name in port_ids for table in tables if name in table]

    def _resting_on(
        self, new: _Basis, networks: Set[str], groups: Set[str], router_ids: Set[str]
    ) -> set[str]:
        """The ports that must be translated again, although their own records may be the same."""
        old, ports = self._basis, self._mirror.ports
        if old.dns_domain != new.dns_domain:
            return set(ports)
        found = set(differing(old.parents, new.parents))
        if old.plugged is not new.plugged:
            # Not a router's outside port, of which Neutron has no record.
            found.update(name for name in old.plugged ^ new.plugged if name in ports)
        if networks:
            found.update(name for name, port in ports.items() if port.network_id in networks)
        if groups:
            found.update(name for name, port in self._local.items() if not groups.isdisjoint(port.groups))
        if router_ids:
            for basis in (old, new):
                found.update(*(basis.routers[name].port_ids for name in basis.routers.keys() & router_ids))
            roaming = ports.owned_by(GATEWAY_OWNER, SNAT_OWNER)
            found.update(port.id for port in roaming if port.device_id in router_ids)
        return found

    def _update_networks(self, names: Set[str]) -> None:
        mirror, servers = self._mirror, defaultdict(list)
        for port in mirror.ports.owned_by(DHCP_OWNER) if names else ():
            if port.is_held_dhcp_port and port.network_id in mirror.dhcp_networks:
                servers[port.network_id].append(port)
        for name in names:
            warnings: list[str] = []
            convert = partial(conversions.network, dhcp_ports=servers[name], warnings=warnings)
            self._networks.put(
                name, self._attempt("network", name, mirror.networks.get(name), convert, warnings)
            )

    def _update_group(self, name: str) -> bool:
        """Says whether its ports are concerned, which they are not by its rules."""
        warnings: list[str] = []

        def convert(record: records.SecurityGroup) -> SecurityGroup:
            # Rules only allow, so doing without one opens nothing.
            rules = self._rules[name]
            rules.follow(
                record.rules, lambda rule: attempt(f"rule {rule.id}", rule, conversions.rule, warnings)
            )
            return SecurityGroup(values.identifier(name), rules.frozen(), record.stateful)

        old = self._groups.get(name)
        new = self._attempt("security group", name, self._mirror.groups.get(name), convert, warnings)
        self._groups.put(name, new)
        if not new:
            self._rules.pop(name, None)
        return (old and old.stateful) != (new and new.stateful)

    def _update_address_group(self, name: str) -> None:
        def convert(record: records.AddressGroup) -> AddressGroup:
            self._addresses[name].follow(record.addresses, values.prefix)
            return AddressGroup(name, self._addresses[name].frozen())

        new = self._attempt("address group", name, self._mirror.address_groups.get(name), convert)
        self._address_groups.put(name, new)
        if not new:
            self._addresses.pop(name, None)

    def _update_remotes(self, port_ids: Set[str], address_groups: Set[str], *, has_other_names: bool) -> None:
        members, held = self._members, self._mirror.ports
        for name in address_groups:
            self._update_address_group(name)
        # A remote that is not a usable address group counts as a security group, with perhaps no member.
        named = set(members)
        if has_other_names:
            remotes = (remote.id for group in self._groups.values() for remote in group.named_sets)
            named = set(remotes) - self._addresses.keys()
        if flipped := named ^ members.keys():
            port_ids = port_ids | {name for name, port in held.items() if not flipped.isdisjoint(port.groups)}
        for name in flipped - named:
            del members[name]
            if name not in self._addresses:
                self._address_groups.put(name, None)
        members.update((name, Union()) for name in flipped & named)
        stale = (flipped | address_groups) & named
        for port_id in port_ids:
            groups = named.intersection(held[port_id].groups if port_id in held else ())
            record = held[port_id] if groups else None
            prefixes = self._attempt("group member", port_id, record, conversions.member_prefixes)
            for name in groups | named.intersection(
                self._records[port_id].groups if port_id in self._records else ()
            ):
                members[name].put(port_id, prefixes if prefixes and name in groups else ())
                stale.add(name)
        for name in stale:
            self._address_groups.put(name, AddressGroup(name, members[name].frozen(), is_security_group=True))

    def _update_ports(self, names: Set[str], trunks: Set[str]) -> bool:
        """Says whether any of them is or was a local one."""
        mirror, has_local, due = self._mirror, False, {*names, *trunks}
        for name in names:
            record, warnings = mirror.ports.bare.get(name), list[str]()
            usable = record if record and record.network_id in self._networks else None
            convert = partial(conversions.port, mirror=mirror, model=self.model, warnings=warnings)
            port = self._attempt("port", name, usable, convert, warnings)
            local = usable if usable and mirror.is_local(usable) else None
            has_local |= bool(local) or name in self._local
            if name in mirror.parents:
                due.add(mirror.parents[name])
            if name in mirror.trunks:
                due.update(subport for subport, _ in mirror.trunks[name].sub_ports)
            _put(self._records, name, record)
            _put(self._plain_ports, name, port)
            _put(self._local, name, local)
        for name in sorted(due):
            self._ports.put(name, self._with_trunk(name))
        return has_local

    def _with_trunk(self, name: str) -> Port | None:
        """A subport is where its parent is, even before Neutron has bound it there."""
        mirror, plain = self._mirror, self._plain_ports
        if not (port := plain.get(name)):
            return None
        if trunk := mirror.trunks.get(name):
            subports = (
                SubPort(each, tag) for each, tag in trunk.sub_ports if each in plain and 0 < tag < 4095
            )
            port = dataclasses.replace(port, sub_ports=tuple(subports))
        if parent := plain.get(mirror.parents.get(name, "")):
            port = dataclasses.replace(port, host=parent.host, other_hosts=parent.other_hosts)
        return port

    def _routers_with(self, ports: list[records.Port]) -> set[str]:
        """Only an HA or distributed router's translation rests on its ports."""
        ids, devices = {port.id for port in ports}, {port.device_id for port in ports}
        return {
            name
            for name, each in (self._mirror.routers.items() if ports else ())
            if (each.ha or each.distribution) and (name in devices or not ids.isdisjoint(each.port_ids))
        }

    def _update_routers(self, names: Set[str]) -> None:
        mirror, ports = self._mirror, self._ports
        of_ha = ha_ports(mirror) if names else {}

        def convert(record: records.Router) -> Router:
            members = [ports[name] for name in of_ha.get(record.id, ()) if name in ports]
            group = routers.ha_group(record.ha, mirror.host, members, self._networks) if record.ha else None
            return routers.router(record, mirror.host, group)

        for name in names:
            self._routers.put(
                name, router := self._attempt("router", name, mirror.routers.get(name), convert)
            )
            outside = distribution.outside_port(mirror.routers[name], ports) if router else None
            ports.put(distribution.outside_port_id(name), outside)
            if router and router.problem:
                self._warnings["router", name] = [f"router {name}: {router.problem}"]


def _put(table: dict[str, _T], name: str, value: _T | None) -> None:
    if value is None:
        table.pop(name, None)
    else:
        table[name] = value
