"""Profiles: one number for each distinct set of security groups that local ports have."""

from collections import defaultdict

from dpagent.model.ids import IdPool

REGISTER_VALUES = range(1, 2**32)
_Groups = tuple[str, ...]


class Profiles:
    """The numbers need no storing: they live on one bridge, where all their uses change in one bundle."""

    def __init__(self) -> None:
        self.ids = IdPool(REGISTER_VALUES)
        self.of_group: defaultdict[str, set[int]] = defaultdict(set)
        # The groups that have gained or lost a profile.
        self.changed: set[str] = set()
        self._groups_of_port: dict[str, _Groups] = {}
        self._ports: dict[_Groups, set[str]] = {}

    def assign(self, port_id: str, groups: _Groups) -> int:
        """Put a local port into these groups, or into none. Returns its profile."""
        if groups != self._groups_of_port.get(port_id, ()):
            self._leave(port_id)
            if groups:
                self._join(port_id, groups)
        return self.ids.take(",".join(groups)) if groups else 0

    def _join(self, port_id: str, groups: _Groups) -> None:
        self._groups_of_port[port_id] = groups
        if groups not in self._ports:
            for group in groups:
                self.of_group[group].add(self.ids.take(",".join(groups)))
            self.changed.update(groups)
        self._ports.setdefault(groups, set()).add(port_id)

    def _leave(self, port_id: str) -> None:
        groups = self._groups_of_port.pop(port_id, None)
        if groups is None:
            return
        self._ports[groups].remove(port_id)
        if self._ports[groups]:
            return
        del self._ports[groups]
        name = ",".join(groups)
        for group in groups:
            self.of_group[group].remove(self.ids.take(name))
            if not self.of_group[group]:
                del self.of_group[group]
        self.ids.release(name)
        self.changed.update(groups)
