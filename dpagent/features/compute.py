"""Running the features. The loop and `plan` both come through here."""

from collections.abc import Mapping
from pkgutil import resolve_name
from typing import Any

from dpagent.features.base import Feature, FeatureSettings
from dpagent.model.share import Changes, Key, Kind
from dpagent.model.store import Change
from dpagent.model.view import Changed, HostView
from dpagent.ovs.flow import Flow, Role
from dpagent.ovs.flow_table import FlowTable
from dpagent.ovs.pipeline import drops

# A feature that requires a segment comes before Segments, and one that reads another's values after it.
_IN_ORDER = (
    "ports:Ports",
    "dhcp:DhcpServers",
    "routers:Routers",
    "segments:Segments",
    "tunnels:RemotePorts",
    "tunnels:Peers",
    "replicated:ReplicatedPorts",
    "distributed:DistributedSegments",
    "distributed:RoutedNeighbours",
    "distributed:RoutingPeers",
    "steering:Steering",
    "symptoms:Symptoms",
    "firewall:Profiles",
    "firewall:SecurityGroups",
    "firewall:GroupMembers",
    "firewall:AddressGroupMembers",
)
FEATURES: list[type[Feature[Any]]] = [resolve_name(f"dpagent.features.{name}") for name in _IN_ORDER]
BASE = Key(Kind.BASE, "pipeline")


def _on(role: Role, flows: list[Flow]) -> list[Flow]:
    return [flow for flow in flows if flow.table.bridge is role]


class Features:
    def __init__(self, view: HostView, settings: FeatureSettings) -> None:
        self.by_kind = {each.kind: each(view, settings) for each in FEATURES}
        self._view = view
        # What the tables' flows were made from.
        self._compiled: Changes = {}
        base = [flow for feature in self.by_kind.values() for flow in feature.base_flows()]
        self._base = list(drops.counting(base))

    def compute(self) -> Changes:
        """Bring the view's values up to date with its inputs, and return those that changed."""
        view, changes = self._view, {}
        changed, view.changed = view.changed, Changed()
        for kind, feature in self.by_kind.items():
            for name in sorted({*feature.stale(changed), *changed.keys[kind]}):
                key = Key(kind, name)
                view.vlans.forget(key)
                view.over_limit.pop(key, None)
                old, new = feature.values.get(name), feature.value(name)
                if key in view.blocked:
                    new = None
                if new == old:
                    continue
                changes[key] = new
                changed.values[kind].append(Change(name, old, new))
                if new is None:
                    del feature.values[name]
                else:
                    feature.values[name] = new
        return changes

    def base_flows(self, role: Role) -> list[Flow]:
        return _on(role, self._base)

    def compile(self, changes: Changes, tables: Mapping[Role, FlowTable]) -> None:
        """Replace the flows of the keys that changed."""
        for key, value in changes.items():
            feature, old = self.by_kind[key.kind], self._compiled.pop(key, None)
            if value is not None:
                self._compiled[key] = value
            if old is not None and value is not None and (amendment := feature.amendment(old, value)):
                gone, came = map(list, amendment)
                for role, table in tables.items():
                    table.amend(key, _on(role, gone), _on(role, came))
            else:
                flows = [] if value is None else list(feature.flows(value))
                for role, table in tables.items():
                    table.set(key, _on(role, flows))

    def refused(self, key: Key, why: str) -> None:
        """Call when the switch has refused a key's flows."""
        for culprit in self.by_kind[key.kind].culprits(key.id):
            self._view.block(culprit, f"the flows of {key} can't be installed: {why}")
