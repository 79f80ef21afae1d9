"""The agent's state at one moment. Status, metrics and systemd are told of nothing else."""

from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any, NamedTuple

from dpagent.agent.health.rows import Row
from dpagent.agent.loop import Phase
from dpagent.model.locality import Locality, Plug
from dpagent.model.resources import Network
from dpagent.model.share import BEING_WIRED, HaReport, LocalPort, LocalSegment, PortState, Verdict


class SourceState(NamedTuple):
    kind: str
    has_model: bool
    is_idle: bool
    is_connected: bool
    error: str | None
    age_seconds: float | None
    lag_seconds: float
    digest: str | None


class DhcpState(NamedTuple):
    # Why guests get no answer, and what the server has had to leave out.
    trouble: str | None
    problems: Sequence[str]
    reloads: int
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
    dhcp: Mapping[str, DhcpState]
    routers: Mapping[str, Verdict]
    placements: Mapping[str, Mapping[str, list[str]]]
    ha: Mapping[str, HaReport]
    # For each router whose gateway asks DHCP for its address.
    gateway_leases: Mapping[str, dict[str, Any] | None]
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
