"""Answering a source's questions about the host. It asks after each step, so most answers are kept."""

from collections.abc import Iterable, Mapping, Sequence, Set
from typing import TYPE_CHECKING

from dpagent.agent.loop import Phase
from dpagent.model.locality import Locality
from dpagent.model.resources import Port
from dpagent.model.share import BEING_WIRED, HaReport, PortState

if TYPE_CHECKING:
    from dpagent.agent.agent import Agent


class HostReporter:
    def __init__(self, agent: "Agent") -> None:
        self._agent = agent
        self._states: Mapping[str, bool] = {}
        # The loop's version when the states were last checked, and all that they rest on.
        self._version: int | None = None
        self._basis: object = None
        # Each working DHCP server's clients, and all of those by id.
        self._served: Sequence[Sequence[Port]] = []
        self._clients: Mapping[str, Port] = {}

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
        verdicts, pending = dict(agent.view.verdicts), set(ports.pending)
        basis = verdicts, agent.held_ports, dict(ports.committed), pending, may_fail, outage
        if basis != self._basis:
            states = {
                name: verdict.state is PortState.ACTIVE
                for name, verdict in ({} if outage else agent.verdicts(verdicts.keys() - pending)).items()
                if verdict is not BEING_WIRED and (may_fail or verdict.state is PortState.ACTIVE)
            }
            self._states = self._states if states == self._states else states
        self._version, self._basis = agent.loop.version, basis
        return self._states

    def dhcp_clients(self) -> Mapping[str, Port]:
        served = [
            server.served.clients
            for server in self._agent.namespaces.dhcp.servers.values()
            if server.desired
            and server.served
            and server.is_serving
            and self._works(server.desired.server.id)
        ]
        if served != self._served:
            self._served, self._clients = served, {port.id: port for clients in served for port in clients}
        return self._clients

    def _works(self, port_id: str) -> bool:
        return not self._agent.verdicts([port_id]).get(port_id, BEING_WIRED).reason

    def floating_ip_states(self) -> Iterable[tuple[str, Mapping[str, bool]]]:
        agent = self._agent
        states = agent.namespaces.l3.floating_ip_states(agent.ports.committed)
        return [each for each in states if each[0] not in agent.view.changed.routers]

    def ha_states(self) -> Mapping[str, HaReport]:
        return self._agent.namespaces.l3.ha_states()
