"""The edge-sites resource. Neutron's controller finds these methods by their names."""

from collections.abc import Mapping, Set

import sqlalchemy as sa
from neutron import policy
from neutron.db import models_v2
from neutron_lib import exceptions
from neutron_lib.api.validators.availability_zone import convert_az_list_to_string
from neutron_lib.context import Context
from neutron_lib.db import api as db_api
from neutron_lib.db import model_query
from oslo_db.exception import DBReferenceError
from oslo_utils.uuidutils import generate_uuid

from dpagent.server import errors, hosts
from dpagent.server.edge import aggregates
from dpagent.server.hosts import Record
from dpagent.server.tables import EdgeNetwork, EdgeSite, RetiredEdgeSite

_GIVEN = ("project_id", "name", "description", "physical_network", "availability_zone")


def find(context: Context, site_id: str, *, lock: bool = False) -> EdgeSite:
    site: EdgeSite | None = context.session.get(EdgeSite, site_id, with_for_update=lock or None)
    if site is None:
        raise errors.EdgeSiteNotFound(id=site_id)
    return site


def stored_hints(zone: str | None) -> str | None:
    """A zone as a network's availability_zone_hints are stored."""
    hints: str | None = convert_az_list_to_string([zone]) if zone else None
    if hints and len(hints) > models_v2.Network.availability_zone_hints.type.length:
        raise exceptions.InvalidInput(
            error_message=f"availability_zone {zone!r} is too long for a network's hints"
        )
    return hints


def _as_dict(site: EdgeSite, by_physnet: Mapping[str, Set[str]], fields: list[str] | None = None) -> Record:
    whole = {key: site[key] for key in ("id", *_GIVEN)} | {"hosts": sorted(by_physnet[site.physical_network])}
    return {key: value for key, value in whole.items() if not fields or key in fields}


class EdgeSites:
    """A site is the whole cloud's, whichever project made it. Policy alone decides who sees it."""

    @db_api.retry_if_session_inactive()
    def create_edge_site(self, context: Context, edge_site: Record) -> Record:
        fields = {key: edge_site["edge_site"][key] for key in _GIVEN}
        stored_hints(fields["availability_zone"])
        physnet = fields["physical_network"]
        with db_api.CONTEXT_WRITER.using(context):
            # Should two race, the unique key makes one of them start over.
            if other := context.session.scalar(sa.select(EdgeSite.id).filter_by(physical_network=physnet)):
                raise errors.PhysicalNetworkHasEdgeSite(physical_network=physnet, id=other)
            site = EdgeSite(id=generate_uuid(), **fields)
            context.session.add(site)
            created = _as_dict(site, hosts.by_physnet(context))
        aggregates.reconcile_soon(site_id=created["id"])
        return created

    @db_api.retry_if_session_inactive()
    def get_edge_site(self, context: Context, site_id: str, fields: list[str] | None = None) -> Record:
        with db_api.CONTEXT_READER.using(context):
            return _as_dict(find(context, site_id), hosts.by_physnet(context), fields)

    @db_api.retry_if_session_inactive()
    def get_edge_sites(
        self,
        context: Context,
        filters: Record | None = None,
        fields: list[str] | None = None,
        sorts: list[tuple[str, bool]] | None = None,
        limit: int | None = None,
        marker: str | None = None,
        page_reverse: bool = False,
    ) -> list[Record]:
        # Neutron would answer with an empty list, as if there were no sites.
        policy.enforce(context, "get_edge_site", {"project_id": context.project_id})
        context = context.elevated()
        with db_api.CONTEXT_READER.using(context):
            last_seen = find(context, marker) if marker and limit else None
            by_physnet = hosts.by_physnet(context)
            query = model_query.get_collection_query(
                context, EdgeSite, filters, sorts, limit, last_seen, page_reverse
            )
            sites = [_as_dict(site, by_physnet, fields) for site in query]
        return sites[::-1] if limit and page_reverse else sites

    @db_api.retry_if_session_inactive()
    def update_edge_site(self, context: Context, site_id: str, edge_site: Record) -> Record:
        with db_api.CONTEXT_WRITER.using(context):
            site = find(context, site_id, lock=True)
            old_zone = site.availability_zone
            site.update(edge_site["edge_site"])
            if site.availability_zone != old_zone:
                hints = stored_hints(site.availability_zone)
                networks = (
                    sa.select(models_v2.Network).join(EdgeNetwork).where(EdgeNetwork.edge_site_id == site_id)
                )
                for network in context.session.scalars(networks).unique():
                    network.availability_zone_hints = hints
            return _as_dict(site, hosts.by_physnet(context))

    @db_api.retry_if_session_inactive()
    def delete_edge_site(self, context: Context, site_id: str) -> None:
        try:
            with db_api.CONTEXT_WRITER.using(context):
                site = find(context, site_id, lock=True)
                context.session.add(RetiredEdgeSite(id=site.id))
                context.session.delete(site)
        except DBReferenceError:
            raise errors.EdgeSiteInUse(id=site_id) from None
        aggregates.reconcile_soon(site_id=site_id)
