"""What another model would change. Both models are compiled from scratch, off the loop, and compared."""

import asyncio
import dataclasses
import itertools
import json
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from dpagent.agent.agent import Agent, feature_settings
from dpagent.agent.config.settings import Settings
from dpagent.common.errors import Failure
from dpagent.extensions.registry import model_parser
from dpagent.features.base import Outline
from dpagent.features.compute import Features
from dpagent.model.locality import Locality, Plug
from dpagent.model.resources import Model, is_derived
from dpagent.model.share import Kind
from dpagent.model.store import difference
from dpagent.model.view import HostView
from dpagent.ovs.flow import Role
from dpagent.ovs.flow_table import FlowTable, Rejected

_PORT = "port"


class _Host(NamedTuple):
    settings: Settings
    locality: Locality
    plugs: Mapping[str, Plug]
    # The ports whose devices the agent makes.
    own_ports: frozenset[str]
    vlans: Mapping[str, int]
    first_free_ofport: int


class _Outcome(NamedTuple):
    # By the noun for their kind, and by id.
    outlines: Mapping[str, Mapping[str, Outline]]
    tables: Mapping[Role, FlowTable]


async def answer(agent: Agent, model: dict[str, Any]) -> dict[str, Any]:
    """`model` is in canonical form."""
    inventory, settings = agent.inventory, agent.settings
    rows = (row for row in inventory.interfaces.values() if row.bridge == settings.switch.integration_bridge)
    host = _Host(
        settings,
        agent.view.locality,
        dict(agent.view.plugs),
        frozenset(agent.namespaces.devices()),
        dict(agent.view.vlans.allocations),
        # Those of extensions' ports are far above what OVS hands out.
        1 + max((row.valid_ofport or 0 for row in rows if (row.valid_ofport or 0) < 1 << 15), default=0),
    )
    return await asyncio.to_thread(_plan, host, agent.view.store.snapshot(), model)


def _plan(host: _Host, old: Model, canonical: dict[str, Any]) -> dict[str, Any]:
    parse = model_parser(under_neutron=host.settings.neutron is not None)
    new = parse([("the model", json.dumps(canonical, ensure_ascii=False).encode())]).model
    if host.settings.neutron:
        new = dataclasses.replace(old, extensions=new.extensions)
    before, after = _outcome(host, old), _outcome(host, new)
    changes = []
    for noun, outlines in after.outlines.items():
        states = (
            {name: (spec, verdict and verdict.state) for name, (spec, verdict, _) in side.items()}
            for side in (before.outlines[noun], outlines)
        )
        for name, change in _changes(*states):
            _, verdict, facts = outlines.get(name, Outline())
            state, reason = verdict or (None, None)
            outcome = {"state": state, "reason": reason} if state or noun == _PORT else {}
            changes.append({"kind": noun, "id": name, "change": change, **outcome, **facts})
    by_resource: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for role, table in after.tables.items():
        earlier = before.tables[role]
        for identity, change in _changes(earlier.wanted, table.wanted):
            keys = set(table.keys_of(identity)) ^ set(earlier.keys_of(identity))
            by_resource[str(min(keys or table.keys_of(identity)))][change] += 1
    total = sum(by_resource.values(), Counter[str]())
    return {
        "changes": changes,
        "flows": {change: total[change] for change in ("add", "modify", "remove")},
        "flows_by_resource": {name: dict(counts) for name, counts in sorted(by_resource.items())},
    }


def _changes(old: Mapping[Any, object], new: Mapping[Any, object]) -> Iterator[tuple[Any, str]]:
    for name in sorted({*old, *new}):
        if name not in old or name not in new:
            yield name, "add" if name in new else "remove"
        elif old[name] != new[name]:
            yield name, "modify"


def _outcome(host: _Host, model: Model) -> _Outcome:
    settings, view = host.settings, HostView(host.locality)
    features = Features(view, feature_settings(settings))
    view.vlans.restore(host.vlans)
    view.apply(difference(Model(), model))
    changes = features.compute()
    # Do as the host would: plug the agent's own devices, and then store the VLANs.
    own = {
        port_id for key, value in changes.items() for port_id in features.by_kind[key.kind].own_ports(value)
    }
    ofports = itertools.count(host.first_free_ofport)
    for name in sorted((host.plugs.keys() - host.own_ports) | own):
        view.set_plug(name, host.plugs.get(name) or Plug(name, next(ofports)))
    changes |= features.compute()
    view.confirm_vlans(view.vlans.allocations)
    changes |= features.compute()

    tables = {Role.INTEGRATION: FlowTable(), Role.TUNNEL: FlowTable()}
    features.compile(changes, tables)
    try:
        for table in tables.values():
            table.merge()
    except Rejected as rejection:
        raise Failure(f"the model's flows can't be installed: {rejection}") from None
    outlines = {
        _PORT: {name: Outline(None, each) for name, each in view.verdicts.items() if not is_derived(name)}
    }
    # Segments are listed ahead of what runs on them.
    for feature in sorted(features.by_kind.values(), key=lambda feature: feature.kind is not Kind.SEGMENT):
        if feature.noun:
            outlines[feature.noun] = {name: feature.outline(value) for name, value in feature.values.items()}
    sections = model.extensions.items()
    outlines["extension"] = {
        name: Outline(each.canonical) for name, each in sections if name in settings.extensions
    }
    return _Outcome(outlines, tables)
