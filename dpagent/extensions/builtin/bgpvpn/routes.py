"""The imported routes, and which of them wins for each MAC and address."""

from collections import Counter
from collections.abc import Iterable
from enum import StrEnum
from ipaddress import ip_address
from typing import NamedTuple

from dpagent.extensions.builtin.bgpvpn.talk import Route

_LAST_SEQUENCE = 0xFFFF_FFFF


class Kind(StrEnum):
    MAC = "mac"
    ADDRESS = "address"
    # The VTEPs that want floods, and one that may send to us.
    FLOOD = "flood"
    VTEP = "vtep"


class Subject(NamedTuple):
    """Something that routes speak of, and that has flows of its own."""

    vni: int
    kind: Kind
    value: str = ""


def _subjects(route: Route) -> list[Subject]:
    if route.mac is None:
        return [Subject(route.vni, Kind.FLOOD)]
    subjects = [Subject(route.vni, Kind.MAC, route.mac)]
    if route.address and ":" not in route.address:
        subjects.append(Subject(route.vni, Kind.ADDRESS, route.address))
    return subjects


def _rank(route: Route) -> tuple[bool, int, int, str]:
    """RFC 7432, section 15: a static MAC, then the latest move, then the lowest address."""
    return route.is_sticky, route.sequence, -int(ip_address(route.vtep)), route.mac or ""


def best(routes: Iterable[Route]) -> Route | None:
    routes = list(routes)
    return routes[0] if len(routes) == 1 else max(routes, key=_rank, default=None)


def claim(ours: Route, rival: Route | None, *, is_new: bool) -> tuple[int, bool]:
    """The sequence number for a local MAC, and whether it wins with that.

    A port outbids the route that it finds when it is plugged, or that had never heard of it. A higher
    number that comes later is a move away.
    """
    if rival is None:
        return ours.sequence, True
    if not rival.is_sticky and (is_new or rival.sequence == ours.sequence == 0):
        ours = ours._replace(sequence=min(rival.sequence + 1, _LAST_SEQUENCE))
    return ours.sequence, _rank(ours) > _rank(rival)


class Table:
    def __init__(self) -> None:
        self.routes: dict[str, Route] = {}
        self._names: dict[Subject, tuple[str, ...]] = {}
        self._senders: Counter[Subject] = Counter()

    def put(self, name: str, route: Route | None) -> list[Subject]:
        """Returns the subjects that may have changed."""
        old = self.routes.get(name)
        if old == route:
            return []
        before = {
            subject: self.outcome(subject) for each in (old, route) if each for subject in _subjects(each)
        }
        senders = []
        if old:
            del self.routes[name]
            senders += self._count(old, -1)
            for subject in _subjects(old):
                if others := tuple(each for each in self._names.pop(subject) if each != name):
                    self._names[subject] = others
        if route:
            self.routes[name] = route
            senders += self._count(route, 1)
            for subject in _subjects(route):
                self._names[subject] = (*self._names.get(subject, ()), name)
        return senders + [subject for subject, outcome in before.items() if outcome != self.outcome(subject)]

    def outcome(self, subject: Subject) -> set[tuple[object, ...]]:
        """All that bears on a subject's flows. A MAC's further routes, one for each address, add nothing."""
        return {(each.vtep, each.mac, each.sequence, each.is_sticky) for each in self.about(subject)}

    def _count(self, route: Route, change: int) -> list[Subject]:
        sender = Subject(route.vni, Kind.VTEP, route.vtep)
        was_known = sender in self._senders
        self._senders[sender] += change
        if not self._senders[sender]:
            del self._senders[sender]
        return [] if was_known == (sender in self._senders) else [sender]

    def about(self, subject: Subject) -> list[Route]:
        return [self.routes[name] for name in self._names.get(subject, ())]

    def has_sender(self, subject: Subject) -> bool:
        return subject in self._senders

    def subjects(self) -> list[Subject]:
        return [*self._senders, *self._names]
