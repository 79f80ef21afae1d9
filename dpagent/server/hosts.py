"""What each host reaches, by its agents' own reports."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import sqlalchemy as sa
from neutron.db.models.segment import NetworkSegment, SegmentHostMapping
from neutron.services.segments import db as segments_db
from neutron_lib import constants
from neutron_lib.context import Context
from neutron_lib.db import api as db_api
from neutron_lib.plugins import directory

Record = dict[str, Any]

_MAPPINGS = ("bridge_mappings", "interface_mappings", "device_mappings")


def physnets(configurations: Mapping[str, Any]) -> set[str]:
    return {physnet for key in _MAPPINGS for physnet in configurations.get(key) or ()}


def reach(configurations: Mapping[str, Any]) -> set[tuple[str, str | None]]:
    """The network types, each with its physnet, that an Open vSwitch agent can wire."""
    return {
        (constants.TYPE_LOCAL, None),
        *((kind, None) for kind in configurations.get("tunnel_types") or ()),
        *(
            (kind, physnet)
            for physnet in physnets(configurations)
            for kind in (constants.TYPE_FLAT, constants.TYPE_VLAN)
        ),
    }


def by_physnet(context: Context) -> defaultdict[str, set[str]]:
    hosts = defaultdict(set)
    for agent in directory.get_plugin().get_agents(context):
        for physnet in physnets(agent["configurations"]):
            hosts[physnet].add(agent["host"])
    return hosts


def mend_mappings(context: Context, host: str | None = None) -> None:
    """Bring Neutron's segment-to-host table in line, for one host or all that have an Open vSwitch agent.

    Neutron misses a change that comes without a restart, the loss of the last physnet, and a deleted agent.
    """
    with db_api.CONTEXT_READER.using(context):
        wrong = list(_wrong_mappings(context, host))
    for each in wrong:
        _mend_host(context, each)


@db_api.retry_db_errors
@db_api.CONTEXT_WRITER
def _mend_host(context: Context, host: str) -> None:
    # Read again in this transaction, or the mapping of a segment that was made meanwhile would be deleted.
    if (segment_ids := _wrong_mappings(context, host).get(host)) is not None:
        segments_db.update_segment_host_mapping(context, host, segment_ids)


def _wrong_mappings(context: Context, only_host: str | None) -> dict[str, set[str]]:
    core = directory.get_plugin()
    agents = core.get_agents(context, filters={"host": [only_host]} if only_host else None)
    hosts = {agent["host"] for agent in agents if agent["agent_type"] == constants.AGENT_TYPE_OVS}
    wanted: dict[str, set[str]] = {host: set() for host in ([only_host] if only_host else hosts)}

    segments = defaultdict(list)
    query = sa.select(NetworkSegment.__table__).where(NetworkSegment.physical_network.is_not(None))
    for segment in context.session.execute(query).mappings():
        segments[segment["physical_network"]].append(segment)
    for agent in (agent for agent in agents if agent["host"] in wanted):
        for physnet in physnets(agent["configurations"]):
            wanted[agent["host"]].update(
                each["id"] for each in segments[physnet] if core.check_segment_for_agent(each, agent)
            )

    mapped = defaultdict(set)
    query = sa.select(SegmentHostMapping.host, SegmentHostMapping.segment_id)
    for host, segment_id in context.session.execute(query.where(SegmentHostMapping.host.in_(wanted))):
        mapped[host].add(segment_id)
    return {host: segment_ids for host, segment_ids in wanted.items() if segment_ids != mapped[host]}
