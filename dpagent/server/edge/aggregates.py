"""Each site is a Placement aggregate, with the site's id, of its compute hosts and its networks' segments."""

import contextlib
import functools
import logging
from collections import defaultdict
from collections.abc import Collection, Mapping, Set
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import sqlalchemy as sa
from keystoneauth1.exceptions import ClientException
from neutron.db.models.segment import NetworkSegment
from neutron.services.segments import plugin as segments_plugin
from neutron_lib.context import get_admin_context
from neutron_lib.db import api as db_api
from neutron_lib.exceptions import NeutronException
from neutron_lib.exceptions.placement import PlacementResourceProviderNotFound
from neutron_lib.plugins import directory
from oslo_config import cfg

from dpagent.server import hosts
from dpagent.server.edge.placement import Placement
from dpagent.server.tables import EdgeNetwork, EdgeSite, RetiredEdgeSite

LOG = logging.getLogger(__name__)

_SEGMENT_PREFIX = segments_plugin.SEGMENT_NAME_STUB % ""

# No request waits for Placement. The thread starts with its first task, which is after the workers fork.
_background = ThreadPoolExecutor(max_workers=1, thread_name_prefix="dpagent-placement")


class _Members(NamedTuple):
    hosts: Set[str] = frozenset()
    segment_ids: Set[str] = frozenset()


@functools.cache
def _placement() -> Placement:
    return Placement(cfg.CONF)


def reconcile_soon(site_id: str | None = None, physnets: Collection[str] = ()) -> None:
    """For one site, or those of some physnets."""

    def run() -> None:
        try:
            _reconcile([site_id] if site_id else _site_ids(EdgeSite, EdgeSite.physical_network.in_(physnets)))
        except Exception:
            LOG.exception("Placement is left to the next periodic round")

    _background.submit(run)


def reconcile() -> None:
    _reconcile(_site_ids(EdgeSite) + _site_ids(RetiredEdgeSite))


def _site_ids(table: type[EdgeSite | RetiredEdgeSite], *conditions: object) -> list[str]:
    context = get_admin_context()
    with db_api.CONTEXT_READER.using(context):
        return list(context.session.scalars(sa.select(table.id).where(*conditions)))


def _reconcile(site_ids: list[str]) -> None:
    # Placement is read before the database, so that what another worker has just added is never a stray.
    try:
        present = {site_id: _placement().providers(member_of=site_id) for site_id in site_ids}
    except (ClientException, NeutronException) as error:
        LOG.warning("Edge sites are not in step with Placement, which does not answer: %s", error)
        return
    wanted = _wanted(site_ids) if site_ids else {}
    for site_id, members in present.items():
        try:
            _mend(site_id, members, wanted.get(site_id, _Members()))
        except (ClientException, NeutronException) as error:
            LOG.warning("Edge site %s is not in step with Placement: %s", site_id, error)
        if site_id not in wanted and not members:
            context = get_admin_context()
            with db_api.CONTEXT_WRITER.using(context):
                context.session.execute(sa.delete(RetiredEdgeSite.__table__).filter_by(id=site_id))


def _wanted(site_ids: list[str]) -> dict[str, _Members]:
    context = get_admin_context()
    sites = sa.select(EdgeSite.id, EdgeSite.physical_network).where(EdgeSite.id.in_(site_ids))
    segments = (
        sa.select(EdgeNetwork.edge_site_id, NetworkSegment.id)
        .join(NetworkSegment, NetworkSegment.network_id == EdgeNetwork.network_id)
        .where(EdgeNetwork.edge_site_id.in_(site_ids), ~NetworkSegment.is_dynamic)
    )
    with db_api.CONTEXT_READER.using(context):
        by_physnet, by_site = hosts.by_physnet(context), defaultdict(set)
        for site_id, segment_id in context.session.execute(segments):
            by_site[site_id].add(segment_id)
        return {
            site_id: _Members(by_physnet[physnet], by_site[site_id])
            for site_id, physnet in context.session.execute(sites)
        }


def _mend(site_id: str, present: Mapping[str, str], wanted: _Members) -> None:
    placement = _placement()
    segment_ids = {provider for name, provider in present.items() if name == _SEGMENT_PREFIX + provider}
    leavers = [each for name, each in present.items() if each not in segment_ids and name not in wanted.hosts]
    if leavers:
        # Nova accepts a host in any of a segment's aggregates, and the segments plugin never tries twice.
        attached = {site_id}.union(*map(placement.aggregates, segment_ids))
        for provider in leavers:
            placement.change_aggregates(provider, leave=attached)
    for host in sorted(wanted.hosts - present.keys()):
        # A host that runs no nova-compute has no provider.
        for provider in placement.providers(name=host).values():
            placement.change_aggregates(provider, join=[site_id])
    for segment_id in sorted(wanted.segment_ids - segment_ids):
        placement.create_resource_provider({"uuid": segment_id, "name": _SEGMENT_PREFIX + segment_id})
        placement.change_aggregates(segment_id, join=[site_id])
    for segment_id in sorted(segment_ids - wanted.segment_ids):
        _delete_provider(site_id, segment_id)


def _delete_provider(site_id: str, segment_id: str) -> None:
    if _placement().aggregates(segment_id) <= {site_id}:
        with contextlib.suppress(PlacementResourceProviderNotFound):
            _placement().delete_resource_provider(segment_id)
    else:
        # The provider is the only trace of Nova's aggregate, which the segments plugin deletes along with it.
        updater = directory.get_plugin("segments").nova_updater
        updater.batch_notifier.queue_event(segments_plugin.Event(updater._delete_nova_inventory, segment_id))
