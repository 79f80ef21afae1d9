"""What the history follows. It is asked after each step, so it looks only at the ports that have changed."""

from collections.abc import Iterator, Mapping
from itertools import takewhile
from typing import TYPE_CHECKING

from dpagent.agent.health.rows import Check, Result
from dpagent.agent.history.journal import Event, Subject
from dpagent.agent.history.recorder import Observations, Topic
from dpagent.agent.loop import Phase
from dpagent.common.layered import edited
from dpagent.model.share import ACTIVE, BEING_WIRED, Verdict

if TYPE_CHECKING:
    from dpagent.agent.agent import Agent
    from dpagent.agent.components.namespaces import Namespaces

_CHECKED = {
    Check.PHYSNET: Subject.PHYSNET,
    Check.GATEWAY: Subject.ROUTER,
    Check.DHCP: Subject.SEGMENT,
    Check.DNSMASQ: Subject.SEGMENT,
    Check.TAP: Subject.PORT,
    Check.MAC: Subject.PORT,
}


class Observer:
    def __init__(self, agent: "Agent") -> None:
        self._agent = agent
        self._ports: Mapping[str, Verdict] = {}
        # Those that were held, or whose flows were on their way, at the last look.
        self._unsettled: set[str] = set()

    def observe(self) -> Observations:
        agent, namespaces = self._agent, self._agent.namespaces
        self._ports = edited(self._ports, dict(self._changed_ports()))
        return Observations(
            self._ports, namespaces.at_rest(_states), set(_troubles(agent)), namespaces.l3.is_informed
        )

    def _changed_ports(self) -> Iterator[tuple[str, Verdict | None]]:
        view, held = self._agent.view, self._agent.held_ports
        on_their_way = {*self._agent.ports.pending, *(key.id for key in view.vlans.waiting)}
        stale, view.judged_anew = view.judged_anew | self._unsettled, set()
        self._unsettled = on_their_way.union(held)
        for name in stale | self._unsettled:
            verdict = held.get(name) or view.verdicts.get(name)
            if name in on_their_way and verdict in (ACTIVE, BEING_WIRED):
                verdict = None
            if verdict != self._ports.get(name):
                yield name, verdict


def _states(namespaces: "Namespaces") -> dict[Topic, str]:
    """Nothing is said of a namespace while it is being changed, unless that fails."""
    l3, states = namespaces.l3, {}
    for name, server in namespaces.dhcp.servers.items():
        if server.desired and (server.reason or server.is_idle):
            states[Topic(Subject.SEGMENT, name, Event.STATE)] = f"DHCP: {server.reason or 'serving'}"
    for name, (state, _) in l3.ha_states().items():
        states[Topic(Subject.ROUTER, name, Event.FAILOVER)] = f"its HA state here is {state}"
    for name, verdict in l3.verdicts(lambda port_id: ACTIVE).items():
        if all(part.reason or part.is_settled for part in l3.parts(name)):
            states[Topic(Subject.ROUTER, name, Event.STATE)] = ": ".join(filter(None, verdict))
    return states


def _troubles(agent: "Agent") -> Iterator[tuple[Topic, str]]:
    loop, source = agent.loop, agent.source
    outage, warning = (
        Topic(Subject.HOST, agent.settings.host, each) for each in (Event.OUTAGE, Event.WARNING)
    )
    obstacles = set(filter(None, (each.obstacle for each in loop.components)))
    # A start that is not over yet is no outage.
    yield from ((outage, text) for text in obstacles if loop.phase is Phase.WIRED or text in loop.logged)
    yield from ((warning, text) for text in loop.logged.difference(obstacles, loop.standing_warnings))
    for check, resource, _, reason in takewhile(lambda row: row.result is not Result.OK, agent.health.rows):
        yield Topic(_CHECKED.get(check, Subject.HOST), resource, Event.WARNING), reason
    if source.error:
        yield warning, f"the newest model is refused: {source.error}"
