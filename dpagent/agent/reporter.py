"""Answering a source's questions about the host. It asks after each step, so most answers are kept."""

from collections.abc import Iterable, Mapping, Sequence, Set
from typing import TYPE_CHECKING, NamedTuple

from dpagent.agent.dhcp_clients import DhcpClients
from dpagent.agent.loop import Phase
from dpagent.common.layered import differing, edited
from dpagent.model.locality import Locality
from dpagent.model.resources import Port
from dpagent.model.share import BEING_WIRED, HaReport, PortState

if TYPE_CHECKING:
    from dpagent.agent.agent import Agent


class _Basis(NamedTuple):
    # For the verdicts, the held ports, the wired ones and the pending ones, each by port id.
    by_port: Sequence[Mapping[str, object]] = ({},) * 4
    may_fail: bool = False
    outage: str | None = None

    def ports_changed_since(self, old: "_Basis") -> set[str]:
        if self[1:] != old[1:]:
            return {*self.by_port[0], *old.by_port[0]}
        return set().union(*map(differing, old.by_port, self.by_port))


class HostReporter:
    def __init__(self, agent: "Agent") -> None:
        self._agent = agent
        self._states: Mapping[str, bool] = {}
        # The loop's version when the states were last checked, and all that they rest on.
        self._version: int | None = None
        self._basis = _Basis()
        self._clients = DhcpClients()

    def locality(self) -> Locality:
        return self._agent.view.locality

    def plugged_ids(self) -> Set[str]:
        return self._agent.view.plugs.keys()

    def passes_traffic(self, port_id: str) -> bool | None:
        return self.port_states().get(port_id)

    def port_states(self) -> Mapping[str, bool]:
        agent, ports = self._agent, self._agent.ports
        if self._version == agent.loop.version:
            return self._states
        # A port may be down only because its namespace is still being made.
        may_fail, outage = agent.loop.phase >= Phase.COMMITTED and agent.namespaces.is_idle, agent.outage
        pending = dict.fromkeys(ports.pending, True)
        by_port = dict(agent.view.verdicts), agent.held_ports, dict(ports.committed), pending
        basis = _Basis(by_port, may_fail, outage)
        stale = basis.ports_changed_since(self._basis)
        states = dict.fromkeys(stale) | {
            name: verdict.state is PortState.ACTIVE
            for name, verdict in ({} if outage else agent.verdicts(stale - pending.keys())).items()
            if verdict is not BEING_WIRED and (may_fail or verdict.state is PortState.ACTIVE)
        }
        news = {name: state for name, state in states.items() if state != self._states.get(name)}
        self._states, self._version, self._basis = edited(self._states, news), agent.loop.version, basis
        return self._states

    def dhcp_clients(self) -> Mapping[str, Port]:
        served = {
            name: server.served
            for name, server in self._agent.namespaces.dhcp.servers.items()
            if server.desired
            and server.served
            and server.is_serving
            and self._works(server.desired.server.id)
        }
        return self._clients.of(served)

    def _works(self, port_id: str) -> bool:
        return not self._agent.verdicts([port_id]).get(port_id, BEING_WIRED).reason

    def floating_ip_states(self) -> Iterable[tuple[str, Mapping[str, bool]]]:
        agent = self._agent
        states = agent.namespaces.l3.floating_ip_states(agent.ports.committed)
        return [each for each in states if each[0] not in agent.view.changed.routers]

    def ha_states(self) -> Mapping[str, HaReport]:
        return self._agent.namespaces.l3.ha_states()
