"""The agent's state at one moment. Status, metrics, systemd and Neutron are told of nothing else."""

from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any, NamedTuple

from dpagent.agent.health.rows import Row
from dpagent.agent.loop import Loop, Phase
from dpagent.model.locality import Locality, Plug
from dpagent.model.resources import Network, Port
from dpagent.model.share import BEING_WIRED, HaReport, LocalPort, LocalSegment, PortState, Verdict
from dpagent.model.view import HostView


class SourceState(NamedTuple):
    kind: str
    has_model: bool
    is_idle: bool
    is_connected: bool
    error: str | None
    age_seconds: float | None
    digest: str | None


class DhcpState(NamedTuple):
    # Why guests get no answer, and what the server has had to leave out.
    trouble: str | None
    problems: Sequence[str]
    reloads: int
    # The clients that a working server has been told of, as they were then.
    clients: Sequence[Port]
    # This host's share of the pools, and what it has leased of them.
    pools: Sequence[dict[str, Any]]
    leases: Sequence[dict[str, Any]]


@dataclass(frozen=True, slots=True, kw_only=True)
class Snapshot:
    phase: Phase
    is_converged: bool
    # Why the host can't be called ready.
    obstacle: str | None
    warnings: Sequence[str]
    source: SourceState
    bridges: Sequence[str]
    has_bridges: bool
    flow_mods_sent: int
    locality: Locality
    networks: Mapping[str, Network]
    segments: Mapping[str, LocalSegment]
    plugs: Mapping[str, Plug]
    # For each port that is bound or plugged here, and those of them that belong to DHCP servers and routers.
    ports: Mapping[str, Verdict]
    own_ports: Set[str]
    # Of those that have one.
    port_names: Mapping[str, str]
    wired: Mapping[str, LocalPort]
    # Without the ports for which it is not settled.
    passes_traffic: Mapping[str, bool]
    dhcp: Mapping[str, DhcpState]
    routers: Mapping[str, Verdict]
    placements: Mapping[str, Mapping[str, list[str]]]
    ha: Mapping[str, HaReport]
    # For each router whose gateway asks DHCP for its address.
    gateway_leases: Mapping[str, dict[str, Any] | None]
    floating_ips: Mapping[str, Mapping[str, bool]]
    extensions: Sequence[dict[str, Any]]
    health: Sequence[Row]

    def verdict(self, port_id: str) -> Verdict:
        return self.ports.get(port_id, BEING_WIRED)


def final_verdict(verdict: Verdict, *, is_wired: bool, outage: str | None) -> Verdict:
    """A port that should be active is so only if its flows are known to be in the switch."""
    if verdict.state is not PortState.ACTIVE:
        return verdict
    if outage:
        return Verdict(PortState.WAITING, outage)
    return verdict if is_wired else BEING_WIRED


class HostReporter:
    """Answers a source's questions, from one snapshot for as long as nothing changes."""

    def __init__(self, loop: Loop, view: HostView, take: Callable[[], Snapshot]) -> None:
        self._loop = loop
        self._view = view
        self._take = take
        self._taken: tuple[int, Snapshot] | None = None

    def _snapshot(self) -> Snapshot:
        if not self._taken or self._taken[0] != self._loop.version:
            self._taken = self._loop.version, self._take()
        return self._taken[1]

    def locality(self) -> Locality:
        return self._view.locality

    def plugged_ids(self) -> Set[str]:
        return self._view.plugs.keys()

    def passes_traffic(self, port_id: str) -> bool | None:
        return self._snapshot().passes_traffic.get(port_id)

    def port_states(self) -> Mapping[str, bool]:
        return self._snapshot().passes_traffic

    def dhcp_clients(self) -> Mapping[str, Port]:
        return {client.id: client for server in self._snapshot().dhcp.values() for client in server.clients}

    def floating_ip_states(self) -> Iterable[tuple[str, Mapping[str, bool]]]:
        return self._snapshot().floating_ips.items()

    def ha_states(self) -> Mapping[str, HaReport]:
        return self._snapshot().ha
