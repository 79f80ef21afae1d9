"""The interface of a feature. docs/adding-a-feature.md has an example."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import ClassVar, Generic, NamedTuple, TypeVar

from dpagent.host.metadata_settings import MetadataSettings
from dpagent.l3.settings import RouterSettings
from dpagent.model.packet import Packet
from dpagent.model.resources import Port
from dpagent.model.share import Key, Verdict
from dpagent.model.view import Changed, HostView
from dpagent.ovs.flow import Flow, Table
from dpagent.ovs.settings import Snooping
from dpagent.ovs.trace import Hit

V = TypeVar("V")


class FeatureSettings(NamedTuple):
    underlay_version: int = 4
    permitted_ethertypes: Collection[int] = ()
    has_firewall: bool = True
    counts_drops_by_cause: bool = False
    dns_domain: str = ""
    metadata: MetadataSettings | None = None
    # None if this host serves no router.
    routing: RouterSettings | None = None
    answers_arp: bool = True
    snooping: Snooping | None = None


class Visit(NamedTuple):
    """A flow of the integration bridge that a traced packet met."""

    hit: Hit
    is_drop: bool
    # Those that want the flow.
    keys: Sequence[Key]
    # The port that the packet is from, and later the one that it is for.
    port: Port
    packet: Packet


class TraceStep(NamedTuple):
    stage: str
    text: str
    is_drop: bool = False
    remedy: str | None = None
    is_an_extensions: bool = False


class Outline(NamedTuple):
    """What `plan` compares of a value, besides its flows."""

    spec: object = None
    verdict: Verdict | None = None
    # Shown with a change, and not compared.
    facts: Mapping[str, object] = MappingProxyType({})


class Feature(ABC, Generic[V]):
    """Owns the keys of one kind. It does no I/O, and reads the values of earlier features only."""

    kind: ClassVar[str]
    tables: ClassVar[Sequence[Table]] = ()
    # What `plan` calls its values, if it lists them.
    noun: ClassVar[str | None] = None

    def __init__(self, view: HostView, settings: FeatureSettings) -> None:
        self.view = view
        self.settings = settings
        self.values: dict[str, V] = view.values[self.kind]

    @abstractmethod
    def stale(self, changed: Changed) -> Iterable[str]:
        """The ids whose values may have changed. Called once in each computation, before `value`."""

    @abstractmethod
    def value(self, name: str) -> V | None:
        """What this host needs for an id, or None if it needs nothing."""

    def require_segment(self, name: str, segment_id: str) -> int | None:
        """For `value`: give a segment its flows, port or no port. Returns its local VLAN.

        While that is None, `value` must do without, and is called again when there is one.
        """
        return self.view.vlans.require(Key(self.kind, name), segment_id)

    def base_flows(self) -> Iterable[Flow]:
        """Those that depend on no value."""
        return ()

    def flows(self, value: V) -> Iterable[Flow]:
        return ()

    def amendment(self, old: V, new: V) -> tuple[Iterable[Flow], Iterable[Flow]] | None:
        """For a value that may be large: the flows that go and those that come, if that is easy to tell."""
        return None

    def own_ports(self, value: V) -> Iterable[str]:
        """The ports whose devices the agent makes and plugs for this value."""
        return ()

    def outline(self, value: V) -> Outline:
        return Outline()

    def culprits(self, name: str) -> Iterable[Key]:
        """The keys to do without when the switch refuses this one's flows."""
        return [Key(self.kind, name)]

    def describe(self, visit: Visit) -> TraceStep | None:
        """Words for `trace`, if the flow is this feature's to explain."""
        return None
