"""What the history follows. It is asked after each step, so it spends next to nothing on each port."""

from collections.abc import Iterator
from itertools import takewhile
from typing import TYPE_CHECKING

from dpagent.agent.health.rows import Check, Result
from dpagent.agent.history.journal import Event, Subject
from dpagent.agent.history.recorder import Observations, Topic
from dpagent.agent.loop import Phase
from dpagent.model.share import ACTIVE, BEING_WIRED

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


def observe(agent: "Agent") -> Observations:
    ports = agent.view.verdicts | agent.held_ports
    for name in (*agent.ports.pending, *(key.id for key in agent.view.vlans.waiting)):
        if ports.get(name) in (ACTIVE, BEING_WIRED):
            del ports[name]
    namespaces = agent.namespaces
    return Observations(ports, namespaces.at_rest(_states), set(_troubles(agent)), namespaces.l3.is_informed)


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
