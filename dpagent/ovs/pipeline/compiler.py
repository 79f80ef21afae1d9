"""Which stages each value of the host's view appears in."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import chain

from dpagent.model.share import (
    Key,
    Kind,
    LocalGroup,
    LocalPort,
    LocalSegment,
    Members,
    Peer,
    RemotePort,
    Value,
)
from dpagent.ovs.flow import Flow, Role
from dpagent.ovs.flow_table import FlowTable
from dpagent.ovs.pipeline import classify, drops, firewall, forwarding, rules, spoofing, tunnels

BASE = Key(Kind.BASE, "pipeline")


def base_flows(
    role: Role, permitted_ethertypes: Collection[int], *, has_firewall: bool = True
) -> Iterator[Flow]:
    if role is Role.INTEGRATION:
        return chain(
            classify.base(),
            spoofing.base(has_firewall),
            firewall.base(permitted_ethertypes),
            forwarding.base(),
        )
    if role is Role.EXTENSION:
        return iter(())
    return tunnels.base() if role is Role.TUNNEL else forwarding.physnet_bridge()


def _flows_of(value: Value | None, underlay_version: int) -> Iterable[Flow]:
    match value:
        case LocalPort():
            stages = classify.admit, spoofing.own_addresses, firewall.policy, forwarding.locate
            return chain.from_iterable(stage(value) for stage in stages)
        case LocalSegment():
            return chain(
                classify.admit_uplink(value),
                forwarding.segment(value),
                tunnels.segment(value, underlay_version),
            )
        case RemotePort():
            return tunnels.remote_port(value)
        case Peer():
            return tunnels.peer(value)
        case LocalGroup():
            return rules.group(value)
        case Members():
            return rules.members(value)
    return ()


def compile_changes(
    changes: Mapping[Key, Value | None],
    tables: Mapping[Role, FlowTable],
    underlay_version: int,
    *,
    counts_drops: bool = False,
) -> None:
    for key, value in changes.items():
        flows = list(_flows_of(value, underlay_version))
        if counts_drops and isinstance(value, LocalPort):
            flows += drops.counters(value)
        for role, table in tables.items():
            table.set(key, [flow for flow in flows if flow.table.bridge is role])
