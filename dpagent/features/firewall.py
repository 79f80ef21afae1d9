"""Security groups that local ports are in, and the members of the sets that their rules name."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Set

from dpagent.features import firewall_words
from dpagent.features.base import Feature, FeatureSettings, TraceStep, Visit
from dpagent.features.limits import MOST_ADDRESSES_IN_A_GROUP
from dpagent.model.resources import Addresses, Direction, RemoteSet
from dpagent.model.share import Key, Kind, LocalGroup, Members, Profile
from dpagent.model.view import Changed, HostView
from dpagent.ovs.flow import Flow
from dpagent.ovs.pipeline import firewall, layout, rules

_Use = tuple[Direction, int]


class Profiles(Feature[Profile]):
    """A profile's name is the ids of its groups, with commas between them."""

    kind = Kind.PROFILE

    def stale(self, changed: Changed) -> Iterable[str]:
        return self.view.profiles.take_changed()

    def value(self, name: str) -> Profile | None:
        number, groups = self.view.profiles.numbers.get(name), self.view.groups
        groups.hold(name, name.split(",") if number else ())
        return Profile(number, tuple(groups.numbers[each] for each in name.split(","))) if number else None

    def flows(self, value: Profile) -> Iterable[Flow]:
        return rules.profile(value)

    def culprits(self, name: str) -> Iterable[Key]:
        return [Key(Kind.PORT, port_id) for port_id in self.view.profiles.holders.get(name, ())]


class SecurityGroups(Feature[LocalGroup]):
    kind = Kind.GROUP
    tables = layout.FIREWALL_TABLES

    def stale(self, changed: Changed) -> Iterable[str]:
        return changed.security_groups | self.view.groups.take_changed()

    def value(self, name: str) -> LocalGroup | None:
        number, sets = self.view.groups.numbers.get(name), self.view.remote_sets
        if not number:
            sets.hold(name, ())
            return None
        group = self.view.store.security_groups[name]
        uses = frozenset(
            (rule.remote, rule.direction, rule.ip_version)
            for rule in group.rules
            if isinstance(rule.remote, RemoteSet)
        )
        names = {remote: str(remote) for remote, _, _ in uses}
        sets.hold(name, names.values())
        return LocalGroup(number, group, {remote: sets.numbers[names[remote]] for remote in names}, uses)

    def base_flows(self) -> Iterable[Flow]:
        return firewall.base(self.settings.permitted_ethertypes)

    def flows(self, value: LocalGroup) -> Iterable[Flow]:
        return rules.group(value)

    def amendment(self, old: LocalGroup, new: LocalGroup) -> tuple[Iterable[Flow], Iterable[Flow]] | None:
        is_renumbered = any(old.sets.get(remote, number) != number for remote, number in new.sets.items())
        if is_renumbered or (old.number, old.group.stateful) != (new.number, new.group.stateful):
            return None
        before, now = old.group.rules, new.group.rules
        return rules.some_of(old, before - now), rules.some_of(new, now - before)

    def describe(self, visit: Visit) -> TraceStep | None:
        return firewall_words.describe(self.view.store, visit)


class GroupMembers(Feature[Members]):
    kind = Kind.GROUP_MEMBERS
    _is_address_group = False

    def __init__(self, view: HostView, settings: FeatureSettings) -> None:
        super().__init__(view, settings)
        # For each set: how many groups name it in each way.
        self._uses: defaultdict[str, Counter[_Use]] = defaultdict(Counter)

    def stale(self, changed: Changed) -> Iterable[str]:
        stale = set(changed.address_groups if self._is_address_group else changed.groups_of_ports)
        for _, old, new in changed.values[Kind.GROUP]:
            before, after = self._named_by(old), self._named_by(new)
            for each in before ^ after:
                name, _, use = each
                self._uses[name][use] += 1 if each in after else -1
                stale.add(name)
        # Nothing else asks, and the record would grow.
        self.view.remote_sets.take_changed()
        return stale

    def _named_by(self, local: LocalGroup | None) -> set[tuple[str, int, _Use]]:
        return {
            (remote.id, local.sets[remote], (direction, version))
            for remote, direction, version in (local.uses if local else ())
            if local and remote.is_address_group == self._is_address_group
        }

    def value(self, name: str) -> Members | None:
        if not (uses := +self._uses[name]):
            del self._uses[name]
            return None
        remote = RemoteSet(self._is_address_group, name)
        return Members(self.view.remote_sets.numbers[str(remote)], self._addresses(remote), frozenset(uses))

    def _addresses(self, remote: RemoteSet) -> Set[Addresses]:
        return self.view.store.members(remote)

    def flows(self, value: Members) -> Iterable[Flow]:
        return rules.members(value)

    def amendment(self, old: Members, new: Members) -> tuple[Iterable[Flow], Iterable[Flow]] | None:
        if (old.number, old.uses) != (new.number, new.uses):
            return None
        gone = Members(old.number, old.addresses - new.addresses, old.uses)
        return rules.members(gone), rules.members(
            Members(new.number, new.addresses - old.addresses, new.uses)
        )

    def culprits(self, name: str) -> Iterable[Key]:
        """A group can't work without the members that its rules name."""
        groups = self.view.remote_sets.holders.get(str(RemoteSet(self._is_address_group, name)), ())
        return [Key(Kind.GROUP, group_id) for group_id in groups]


class AddressGroupMembers(GroupMembers):
    kind = Kind.ADDRESS_GROUP
    _is_address_group = True

    def _addresses(self, remote: RemoteSet) -> Set[Addresses]:
        addresses = super()._addresses(remote)
        if len(addresses) <= MOST_ADDRESSES_IN_A_GROUP:
            return addresses
        self.view.over_limit[Key(self.kind, remote.id)] = (
            f"it has {len(addresses):,} addresses, and the limit is {MOST_ADDRESSES_IN_A_GROUP:,}, "
            "so the rules that name it allow nothing"
        )
        return frozenset()
