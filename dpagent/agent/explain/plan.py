"""What another model would change. Both models are compiled from scratch, off the loop, and compared."""

import asyncio
import dataclasses
import itertools
import json
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from dpagent.agent.config.settings import Settings
from dpagent.agent.loop import Agent
from dpagent.common.errors import Failure
from dpagent.dhcp.render import render
from dpagent.extensions.registry import model_parser
from dpagent.l3 import render as l3
from dpagent.model.locality import Locality, Plug
from dpagent.model.resources import Model, is_derived
from dpagent.model.routers import resolve
from dpagent.model.share import DhcpSegment, Kind, Verdict
from dpagent.model.store import difference
from dpagent.model.view import HostView
from dpagent.ovs.flow import Role
from dpagent.ovs.flow_table import FlowTable, Rejected
from dpagent.ovs.pipeline.compiler import compile_changes


class _Host(NamedTuple):
    settings: Settings
    locality: Locality
    plugs: Mapping[str, Plug]
    # The ports whose devices the agent makes.
    own_ports: frozenset[str]
    vlans: Mapping[str, int]
    first_free_ofport: int


class _Outcome(NamedTuple):
    ports: Mapping[str, Verdict]
    segments: Mapping[str, object]
    dhcp: Mapping[str, object]
    routers: Mapping[str, object]
    tables: Mapping[Role, FlowTable]


async def answer(agent: Agent, model: dict[str, Any]) -> dict[str, Any]:
    """`model` is in canonical form."""
    inventory, settings = agent.inventory, agent.settings
    rows = (row for row in inventory.interfaces.values() if row.bridge == settings.switch.integration_bridge)
    host = _Host(
        settings,
        agent.view.locality,
        {name: plug for name in inventory.plugged_ids() if (plug := inventory.plug(name))},
        frozenset(agent.dhcp.devices() | agent.l3.devices()),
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
    sections = (
        {
            name: section.canonical
            for name, section in model.extensions.items()
            if name in host.settings.extensions
        }
        for model in (old, new)
    )
    states = [{name: verdict.state for name, verdict in side.ports.items()} for side in (before, after)]
    changes = [
        {
            "kind": "port",
            "id": name,
            "change": change,
            "state": states[1].get(name),
            "reason": after.ports[name].reason if name in after.ports else None,
        }
        for name, change in _changes(*states)
    ]
    for kind, sides in (
        ("segment", (before.segments, after.segments)),
        ("DHCP server", (before.dhcp, after.dhcp)),
        ("router", (before.routers, after.routers)),
        ("extension", sections),
    ):
        changes += [{"kind": kind, "id": name, "change": change} for name, change in _changes(*sides)]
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
    view.vlans.restore(host.vlans)
    view.apply(difference(Model(), model))
    view.refresh()
    servers = {key.id: value for key, value in view.values.items() if isinstance(value, DhcpSegment)}
    routers = {
        name: resolve(
            router,
            model.ports,
            model.networks,
            lambda port: view.locality.serves(model.networks[port.network], port),
        )
        for name, router in model.routers.items()
        if router.host == settings.host and settings.routing and not router.problem
    }
    own = {server.server.id for server in servers.values()} | {
        port.id for router in routers.values() for port in router.ports
    }
    ofports = itertools.count(host.first_free_ofport)
    for name in sorted((host.plugs.keys() - host.own_ports) | own):
        view.set_plug(name, host.plugs.get(name) or Plug(name, next(ofports)))
    view.refresh()
    view.confirm_vlans(view.vlans.allocations)
    view.refresh()

    tables = {Role.INTEGRATION: FlowTable(), Role.TUNNEL: FlowTable()}
    compile_changes(
        view.values, tables, settings.switch.underlay_version, counts_drops=bool(settings.metrics)
    )
    try:
        for table in tables.values():
            table.merge()
    except Rejected as rejection:
        raise Failure(f"the model's flows can't be installed: {rejection}") from None
    return _Outcome(
        {name: verdict for name, verdict in view.verdicts.items() if not is_derived(name)},
        {key.id: True for key in view.values if key.kind is Kind.SEGMENT},
        {name: render(server, settings.dns_domain, settings.metadata) for name, server in servers.items()},
        {
            name: l3.render(each, settings.routing or l3.RouterSettings(), {}, is_held=False)
            for name, each in routers.items()
        },
        tables,
    )
