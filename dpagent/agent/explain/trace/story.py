"""One trace on this host: its steps so far, and the ways in which it ends."""

from collections.abc import Mapping
from enum import StrEnum
from functools import cached_property
from typing import NamedTuple

from dpagent.agent.agent import Agent
from dpagent.agent.explain.naming import AmbiguousPort, UnknownPort, find_port, label
from dpagent.agent.explain.trace.question import Question
from dpagent.features.base import TraceStep
from dpagent.model.packet import Packet
from dpagent.model.share import PortState
from dpagent.ovs.links import LinkFault, nics_of


class Outcome(StrEnum):
    FORWARDED = "forwarded"
    DROPPED = "dropped"
    UNKNOWN = "unknown"


class Onward(NamedTuple):
    # None if this host can't tell which.
    host: str | None
    question: Question


class End(Exception):
    """Raised with the last step, wherever the trace finds it."""

    def __init__(self, outcome: Outcome, step: TraceStep, onward: Onward | None = None) -> None:
        self.outcome = outcome
        self.step = step
        self.onward = onward


def forwarded(stage: str, text: str) -> End:
    return End(Outcome.FORWARDED, TraceStep(stage, text))


def dropped(stage: str, text: str, remedy: str | None = None) -> End:
    return End(Outcome.DROPPED, TraceStep(stage, text, True, remedy))


def unknown(stage: str, text: str, onward: Onward | None = None) -> End:
    return End(Outcome.UNKNOWN, TraceStep(stage, text), onward)


class Story:
    def __init__(self, agent: Agent, question: Question, link_faults: Mapping[str, LinkFault]) -> None:
        self.agent = agent
        self.question = question
        self.view = agent.view
        self.store = agent.view.store
        self.host = agent.settings.host
        # Under Neutron, a host knows only the routers, ports and groups that it needs.
        self.has_whole_model = agent.settings.neutron is None
        # As it is when this host first has it.
        self.packet: Packet | None = None
        self.steps: list[TraceStep] = []
        self._snapshot = agent.snapshot()
        self._link_faults = link_faults

    @cached_property
    def via(self) -> str | None:
        """The port that `--via` names. It may be meant for another host, which knows other ports."""
        try:
            return find_port(self.view, self.question.via) if self.question.via else None
        except (UnknownPort, AmbiguousPort):
            return None

    def tell(self, stage: str, text: str) -> None:
        self.steps.append(TraceStep(stage, text))

    def port(self, port_id: str) -> str:
        return f"port {label(self.view, port_id)}"

    def obstacle(self, port_id: str) -> str | None:
        """Why a port passes no traffic on this host."""
        if port_id not in self._snapshot.ports:
            return f"{self.port(port_id)} has no interface on this host"
        state, reason = self._snapshot.verdict(port_id)
        if state is not PortState.ACTIVE:
            port = self.store.ports.get(port_id)
            router = self._snapshot.routers.get(port.device_id) if port else None
            if port and router and router.state is not PortState.ACTIVE:
                return f"router {port.device_id} is {router.state}: {router.reason}"
            return f"{self.port(port_id)} is {state}: {reason}"
        plug = self.view.plug_of(port_id)
        if plug and not plug.ofport:
            return f"interface {plug.name} of {self.port(port_id)} has no device yet"
        if plug and (fault := self._link_faults.get(plug.name)):
            return f"interface {plug.name} of {self.port(port_id)} {fault}"
        return None

    def outage(self, physnet: str | None) -> str | None:
        """Why nothing passes between this host and a physnet."""
        bridge = self.agent.settings.switch.bridge_mappings.get(physnet or "")
        names = [nic.name for nic in nics_of(self.agent.inventory, bridge)] if bridge else []
        if not names or not all(name in self._link_faults for name in names):
            return None
        return f"physnet {physnet} is cut off: " + ", ".join(
            f"{name} {self._link_faults[name]}" for name in names
        )
