"""How much one tenant's rules may ask of a host. docs/limits.md has all the bounds."""

from typing import NamedTuple

from dpagent.model.resources import Rule, SecurityGroup
from dpagent.model.store import Store
from dpagent.ovs.pipeline import rules

# A group that comes into use is compiled at once, and every other change waits for that.
MOST_FLOWS_FOR_A_PORT = 50_000
MOST_ADDRESSES_IN_A_GROUP = 50_000
# Each costs two of the 4,096 resubmits that OVS gives a packet, at the sender and again at the receiver.
MOST_LOOKUPS_FOR_A_PORT = 1000


class _Size(NamedTuple):
    group: SecurityGroup
    flows: int
    lookups: int


class GroupSizes:
    """A port's verdict depends on its own groups alone, so it is the same after a restart."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._sizes: dict[str, _Size] = {}
        self._verdicts: dict[tuple[str, ...], str | None] = {}

    def refresh(self, changed_groups: set[str]) -> set[str]:
        """Returns the groups whose ports may now get another verdict."""
        if not changed_groups & self._sizes.keys():
            return set()
        for name in changed_groups & self._sizes.keys():
            earlier = self._sizes.pop(name)
            if group := self._store.security_groups.get(name):
                self._sizes[name] = _measured(group, earlier)
        stale: set[str] = set()
        for groups in [each for each in self._verdicts if not changed_groups.isdisjoint(each)]:
            before = self._verdicts.pop(groups)
            if all(name in self._store.security_groups for name in groups) and self.excess(groups) != before:
                stale.update(changed_groups.intersection(groups))
        return stale

    def excess(self, groups: tuple[str, ...]) -> str | None:
        """Why a port can't be in these groups."""
        if groups not in self._verdicts:
            self._verdicts[groups] = _excess([self._size(name) for name in groups])
        return self._verdicts[groups]

    def _size(self, name: str) -> _Size:
        if name not in self._sizes:
            self._sizes[name] = _measured(self._store.security_groups[name], None)
        return self._sizes[name]


def _measured(group: SecurityGroup, earlier: _Size | None) -> _Size:
    counted, flows, stateful = frozenset[Rule](), 0, group.stateful
    if earlier and earlier.group.stateful == stateful:
        counted, flows = earlier.group.rules, earlier.flows
    flows += rules.count_flows(group.rules - counted, stateful=stateful)
    flows -= rules.count_flows(counted - group.rules, stateful=stateful)
    return _Size(group, flows, 1 + len(group.named_sets))


def _excess(sizes: list[_Size]) -> str | None:
    flows, lookups = sum(each.flows for each in sizes), sum(each.lookups for each in sizes)
    if flows > MOST_FLOWS_FOR_A_PORT:
        return (
            f"its security groups have too many rules: they need {flows:,} flows, "
            f"and the limit for a port is {MOST_FLOWS_FOR_A_PORT:,}; put addresses into address groups"
        )
    if lookups > MOST_LOOKUPS_FOR_A_PORT:
        return (
            f"its security groups have too many rules: with the groups that they name, "
            f"they are {lookups:,} groups, and the limit for a port is {MOST_LOOKUPS_FOR_A_PORT:,}"
        )
    return None
