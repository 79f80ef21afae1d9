"""The security groups that local ports use, as profiles and grants."""

from collections import defaultdict
from collections.abc import Iterator

from dpagent.model.ids import IdPool
from dpagent.model.resources import Direction, Prefix, RemoteSet, SecurityGroup, Service
from dpagent.model.share import Grant, Key, Kind, LocalGroup, Members, Value
from dpagent.model.store import Delta, Store

_Groups = tuple[str, ...]
_Scope = tuple[Direction, int, Prefix | RemoteSet | None]
_REGISTER_VALUES = range(1, 2**32)


def members_key(remote: RemoteSet) -> Key:
    return Key(Kind.ADDRESS_GROUP if remote.is_address_group else Kind.GROUP_MEMBERS, remote.id)


class PolicyView:
    """Its ids need no storing: they live on one bridge, where all their uses change in one bundle."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self.profile_ids = IdPool(_REGISTER_VALUES)
        self.grant_ids = IdPool(_REGISTER_VALUES)
        self._groups_of_port: dict[str, _Groups] = {}
        self._ports_of_profile: dict[_Groups, set[str]] = {}
        self._profiles_of_group: defaultdict[str, set[int]] = defaultdict(set)
        self._grants_of_group: dict[str, dict[str, Grant]] = {}
        self._grants_of_remote: defaultdict[RemoteSet, dict[Grant, str]] = defaultdict(dict)
        self._dirty_groups: set[str] = set()
        self._dirty_remotes: set[RemoteSet] = set()

    def note(self, delta: Delta) -> None:
        self._dirty_groups.update(change.id for change in delta.security_groups)
        self._dirty_remotes.update(RemoteSet(True, change.id) for change in delta.address_groups)
        groups = {
            group for change in delta.ports for port in change.sides for group in port.security_groups or ()
        }
        self._dirty_remotes.update(RemoteSet(False, group) for group in groups)

    def groups_behind(self, key: Key) -> set[str]:
        """The groups that can't work without this key's flows."""
        if key.kind is Kind.GROUP:
            return {key.id}
        if key.kind not in (Kind.GROUP_MEMBERS, Kind.ADDRESS_GROUP):
            return set()
        return set(self._grants_of_remote.get(RemoteSet(key.kind is Kind.ADDRESS_GROUP, key.id), {}).values())

    def assign(self, port_id: str, groups: _Groups) -> int:
        """Put a local port into these groups, or into none. Returns its profile."""
        if groups != self._groups_of_port.get(port_id, ()):
            self._leave(port_id)
            if groups:
                self._join(port_id, groups)
        return self.profile_ids.take(",".join(groups)) if groups else 0

    def _join(self, port_id: str, groups: _Groups) -> None:
        self._groups_of_port[port_id] = groups
        if groups not in self._ports_of_profile:
            for group in groups:
                self._profiles_of_group[group].add(self.profile_ids.take(",".join(groups)))
            self._dirty_groups.update(groups)
        self._ports_of_profile.setdefault(groups, set()).add(port_id)

    def _leave(self, port_id: str) -> None:
        groups = self._groups_of_port.pop(port_id, None)
        if groups is None:
            return
        self._ports_of_profile[groups].remove(port_id)
        if self._ports_of_profile[groups]:
            return
        del self._ports_of_profile[groups]
        name = ",".join(groups)
        for group in groups:
            self._profiles_of_group[group].remove(self.profile_ids.take(name))
            if not self._profiles_of_group[group]:
                del self._profiles_of_group[group]
        self.profile_ids.release(name)
        self._dirty_groups.update(groups)

    def refresh(self) -> Iterator[tuple[Key, Value | None]]:
        for group_id in sorted(self._dirty_groups):
            yield Key(Kind.GROUP, group_id), self._refresh_group(group_id)
        for remote in self._dirty_remotes:
            if grants := self._grants_of_remote.get(remote):
                yield members_key(remote), Members(self._store.members(remote), frozenset(grants))
            else:
                self._grants_of_remote.pop(remote, None)
                yield members_key(remote), None
        self._dirty_groups.clear()
        self._dirty_remotes.clear()

    def _refresh_group(self, group_id: str) -> LocalGroup | None:
        profiles = self._profiles_of_group.get(group_id)
        old = self._grants_of_group.pop(group_id, {})
        new = self._grants(self._store.security_groups[group_id]) if profiles else {}
        for name in old.keys() - new.keys():
            self.grant_ids.release(name)
        before, after = set(old.values()), set(new.values())
        for grant in before ^ after:
            if isinstance(grant.remote, RemoteSet):
                self._dirty_remotes.add(grant.remote)
                if grant in after:
                    self._grants_of_remote[grant.remote][grant] = group_id
                else:
                    del self._grants_of_remote[grant.remote][grant]
        if not profiles:
            return None
        self._grants_of_group[group_id] = new
        return LocalGroup(
            self._store.security_groups[group_id].stateful, frozenset(profiles), frozenset(after)
        )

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
