"""A site's networks: one segment on its physnet, which all their subnets are on."""

from typing import Any

import sqlalchemy as sa
from neutron.db import models_v2
from neutron.db.models.segment import NetworkSegment
from neutron.services.segments.db import FOR_NET_DELETE
from neutron_lib import constants, exceptions
from neutron_lib.api.validators import is_attr_set
from neutron_lib.callbacks import events, priority_group, registry, resources
from neutron_lib.context import Context
from neutron_lib.db import api as db_api
from neutron_lib.db import model_query, resource_extend
from neutron_lib.plugins import directory

from dpagent.server import errors
from dpagent.server.edge import aggregates, sites
from dpagent.server.hosts import Record
from dpagent.server.tables import EdgeNetwork

_TYPE, _PHYSNET, _HINTS = "provider:network_type", "provider:physical_network", "availability_zone_hints"
_BEFORE_NEUTRONS_OWN = priority_group.PRIORITY_DEFAULT - 1


def _filter_by_site(query: Any, filters: Record) -> Any:
    if not (site_ids := filters.get("edge_site_id")):
        return query
    return query.filter(models_v2.Network.dpagent_edge.has(EdgeNetwork.edge_site_id.in_(site_ids)))


def _segment_of(context: Context, network_id: str) -> str | None:
    """None unless the network is a site's."""
    query = (
        sa.select(NetworkSegment.id)
        .join(EdgeNetwork, EdgeNetwork.network_id == NetworkSegment.network_id)
        .where(EdgeNetwork.network_id == network_id, ~NetworkSegment.is_dynamic)
    )
    with db_api.CONTEXT_READER.using(context):
        segment_id: str | None = context.session.scalar(query)
    return segment_id


def _usual_type(physnet: str) -> str:
    vlan = directory.get_plugin().type_manager.drivers.get(constants.TYPE_VLAN)
    has_range = vlan and vlan.obj.get_network_segment_ranges().get(physnet)
    return str(constants.TYPE_VLAN if has_range else constants.TYPE_FLAT)


def _refuse_other_than(request: Record, name: str, *allowed: object) -> None:
    if is_attr_set(value := request.get(name)) and value != [] and value not in allowed:
        remedy = f"leave it out, or give {' or '.join(map(repr, allowed))}" if allowed else "leave it out"
        raise exceptions.InvalidInput(error_message=f"{name} {value!r} does not fit the edge site; {remedy}")


@resource_extend.has_resource_extenders
@registry.has_registry_receivers
class EdgeNetworks:
    def __init__(self) -> None:
        model_query.register_hook(models_v2.Network, "dpagent_edge", None, None, _filter_by_site)

    @staticmethod
    @resource_extend.extends(["networks"])
    def _show_site(network: Record, row: Any) -> None:
        network["edge_site_id"] = row.dpagent_edge.edge_site_id if row.dpagent_edge else None

    @registry.receives(resources.NETWORK, [events.BEFORE_CREATE])
    def _put_on_physnet(self, resource: str, event: str, trigger: object, payload: Any) -> None:
        request = payload.desired_state
        if not request.get("edge_site_id"):
            return
        with db_api.CONTEXT_READER.using(payload.context):
            site = sites.find(payload.context, request["edge_site_id"])
            physnet, zone = site.physical_network, site.availability_zone
        _refuse_other_than(request, "segments")
        _refuse_other_than(request, _PHYSNET, physnet)
        _refuse_other_than(request, _TYPE, constants.TYPE_VLAN, constants.TYPE_FLAT)
        if zone:
            _refuse_other_than(request, _HINTS, [zone])
            # They are set later: Neutron refuses a zone that has no DHCP agent yet.
            request[_HINTS] = []
        request[_PHYSNET] = physnet
        if not is_attr_set(request.get(_TYPE)):
            request[_TYPE] = _usual_type(physnet)

    @registry.receives(resources.NETWORK, [events.PRECOMMIT_CREATE])
    def _record_site(self, resource: str, event: str, trigger: object, payload: Any) -> None:
        if not (site_id := payload.request_body.get("edge_site_id")):
            return
        session = payload.context.session
        site = sites.find(payload.context, site_id, lock=True)
        network = session.get(models_v2.Network, payload.resource_id)
        session.add(EdgeNetwork(network=network, edge_site_id=site.id))
        if site.availability_zone:
            network.availability_zone_hints = sites.stored_hints(site.availability_zone)

    @registry.receives(resources.NETWORK, [events.AFTER_CREATE, events.AFTER_DELETE])
    def _tell_placement(self, resource: str, event: str, trigger: object, payload: Any) -> None:
        if site_id := payload.latest_state.get("edge_site_id"):
            aggregates.reconcile_soon(site_id=site_id)

    @registry.receives(resources.SUBNET, [events.BEFORE_CREATE], _BEFORE_NEUTRONS_OWN)
    def _put_on_segment(self, resource: str, event: str, trigger: object, payload: Any) -> None:
        subnet = payload.latest_state
        if segment_id := _segment_of(payload.context, subnet["network_id"]):
            _refuse_other_than(subnet, "segment_id", segment_id)
            subnet["segment_id"] = segment_id

    @registry.receives(resources.SUBNET, [events.BEFORE_UPDATE])
    def _keep_on_segment(self, resource: str, event: str, trigger: object, payload: Any) -> None:
        old, wanted = payload.states[0], payload.latest_state
        is_moved = wanted.get("segment_id", old["segment_id"]) != old["segment_id"]
        if is_moved and _segment_of(payload.context, old["network_id"]):
            raise errors.EdgeNetworkHasOneSegment(network_id=old["network_id"])

    @registry.receives(resources.SEGMENT, [events.PRECOMMIT_CREATE, events.BEFORE_DELETE])
    def _keep_one_segment(self, resource: str, event: str, trigger: object, payload: Any) -> None:
        segment = payload.latest_state
        if payload.metadata.get(FOR_NET_DELETE) or not (
            own := _segment_of(payload.context, segment["network_id"])
        ):
            return
        # A mechanism driver's dynamic segments come and go below ours.
        if segment["id"] == own if event == events.BEFORE_DELETE else not segment["is_dynamic"]:
            raise errors.EdgeNetworkHasOneSegment(network_id=segment["network_id"])
