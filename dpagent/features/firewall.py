"""Security groups that local ports are in, and the members of the sets that their rules name."""

from collections import defaultdict
from collections.abc import Iterable

from dpagent.features import firewall_words
from dpagent.features.base import Feature, FeatureSettings, TraceStep, Visit
from dpagent.model.ids import IdPool
from dpagent.model.profiles import REGISTER_VALUES
from dpagent.model.resources import Direction, Prefix, RemoteSet, SecurityGroup, Service
from dpagent.model.share import Grant, Key, Kind, LocalGroup, Members
from dpagent.model.view import Changed, HostView
from dpagent.ovs.flow import Flow
from dpagent.ovs.pipeline import firewall, layout, rules

_Scope = tuple[Direction, int, Prefix | RemoteSet | None]


class SecurityGroups(Feature[LocalGroup]):
    kind = Kind.GROUP
    tables = layout.FIREWALL_TABLES

    def __init__(self, view: HostView, settings: FeatureSettings) -> None:
        super().__init__(view, settings)
        self.grant_ids = IdPool(REGISTER_VALUES)
        self._grant_names: dict[str, set[str]] = {}

    def stale(self, changed: Changed) -> Iterable[str]:
        with_other_profiles, self.view.profiles.changed = self.view.profiles.changed, set()
        return changed.security_groups | with_other_profiles

    def value(self, name: str) -> LocalGroup | None:
        profiles = self.view.profiles.of_group.get(name)
        grants = self._grants(self.view.store.security_groups[name]) if profiles else {}
        for unused in self._grant_names.pop(name, set()) - grants.keys():
            self.grant_ids.release(unused)
        if not profiles:
            return None
        self._grant_names[name] = set(grants)
        stateful = self.view.store.security_groups[name].stateful
        return LocalGroup(stateful, frozenset(profiles), frozenset(grants.values()))

    def _grants(self, group: SecurityGroup) -> dict[str, Grant]:
        services: defaultdict[_Scope, set[Service | None]] = defaultdict(set)
        for rule in group.rules:
            services[rule.direction, rule.ip_version, rule.remote].add(rule.service)
        named = {" ".join(map(str, (group.id, *scope))): scope for scope in services}
        return {
            name: Grant(
                self.grant_ids.take(name),
                *scope,
                frozenset() if None in services[scope] else frozenset(filter(None, services[scope])),
            )
            for name, scope in sorted(named.items())
        }

    def base_flows(self) -> Iterable[Flow]:
        return firewall.base(self.settings.permitted_ethertypes)

    def flows(self, value: LocalGroup) -> Iterable[Flow]:
        return rules.group(value)

    def describe(self, visit: Visit) -> TraceStep | None:
        return firewall_words.describe(self.view.store, visit)


class GroupMembers(Feature[Members]):
    kind = Kind.GROUP_MEMBERS
    _is_address_group = False

    def __init__(self, view: HostView, settings: FeatureSettings) -> None:
        super().__init__(view, settings)
        # For each set: the grants that name it, each with its group.
        self._grants: defaultdict[str, set[tuple[Grant, str]]] = defaultdict(set)

    def stale(self, changed: Changed) -> Iterable[str]:
        stale = set(changed.address_groups if self._is_address_group else changed.groups_of_ports)
        for group_id, old, new in changed.values[Kind.GROUP]:
            for grant in (old.grants if old else set()) ^ (new.grants if new else set()):
                remote = grant.remote
                if isinstance(remote, RemoteSet) and remote.is_address_group == self._is_address_group:
                    self._grants[remote.id] ^= {(grant, group_id)}
                    stale.add(remote.id)
        return stale

    def value(self, name: str) -> Members | None:
        if not self._grants[name]:
            del self._grants[name]
            return None
        addresses = self.view.store.members(RemoteSet(self._is_address_group, name))
        return Members(addresses, frozenset(grant for grant, _ in self._grants[name]))

    def flows(self, value: Members) -> Iterable[Flow]:
        return rules.members(value)

    def culprits(self, name: str) -> Iterable[Key]:
        """A group can't work without the members that its rules name."""
        return {Key(Kind.GROUP, group_id) for _, group_id in self._grants.get(name, ())}


class AddressGroupMembers(GroupMembers):
    kind = Kind.ADDRESS_GROUP
    _is_address_group = True
