"""Placement, as the plugin uses it and as Neutron's segments plugin is shown it."""

import contextlib
from collections.abc import Callable, Iterable, Set

import sqlalchemy as sa
from neutron.db.models.segment import NetworkSegment
from neutron_lib.context import get_admin_context
from neutron_lib.db import api as db_api
from neutron_lib.exceptions import placement as errors
from neutron_lib.placement.client import PlacementAPIClient

from dpagent.server.hosts import Record
from dpagent.server.tables import EdgeNetwork, EdgeSite, RetiredEdgeSite

_ATTEMPTS = 10


class Placement(PlacementAPIClient):
    """Nova and other workers write to the same providers, so each write allows for theirs."""

    def create_resource_provider(self, resource_provider: Record) -> None:
        try:
            super().create_resource_provider(resource_provider)
        except errors.PlacementClientError:
            if not self.providers(uuid=resource_provider["uuid"]):
                raise

    def providers(self, **filters: str) -> dict[str, str]:
        """Their ids by their names."""
        found = self.list_resource_providers(**filters)["resource_providers"]
        return {provider["name"]: provider["uuid"] for provider in found}

    def aggregates(self, provider_id: str) -> set[str]:
        with contextlib.suppress(errors.PlacementAggregateNotFound):
            return set(super().list_aggregates(provider_id)["aggregates"])
        return set()

    def change_aggregates(
        self, provider_id: str, *, join: Iterable[str] = (), leave: Set[str] = frozenset()
    ) -> None:
        for attempts_left in reversed(range(_ATTEMPTS)):
            current = super().list_aggregates(provider_id)
            wanted = sorted({*current["aggregates"], *join} - leave)
            try:
                super().associate_aggregates(provider_id, current | {"aggregates": wanted})
                return
            except errors.PlacementClientError as error:
                if not attempts_left or "placement.concurrent_update" not in str(error):
                    raise


class SegmentsView(Placement):
    """The segments plugin takes a segment's provider for its own, with one aggregate, which is Nova's.

    Through this client it sees no site's aggregate, and can't take one away.
    """

    def __init__(self, conf: object, mend_site: Callable[[str], None]) -> None:
        super().__init__(conf)
        self._mend_site = mend_site

    def get_inventory(self, provider_id: str, resource_class: str) -> Record:
        try:
            return dict(super().get_inventory(provider_id, resource_class))
        except errors.PlacementInventoryNotFound:
            if _site_of(provider_id) and not self._novas_aggregates(provider_id):
                # Only we have been here. This answer has it make the Nova aggregate and the inventory.
                raise errors.PlacementResourceProviderNotFound(resource_provider=provider_id) from None
            raise

    def list_aggregates(self, provider_id: str) -> Record:
        if not (found := self._novas_aggregates(provider_id)):
            raise errors.PlacementAggregateNotFound(resource_provider=provider_id)
        return {"aggregates": found}

    def associate_aggregates(self, provider_id: str, aggregates: list[str]) -> None:
        self.change_aggregates(provider_id, join=aggregates)

    def delete_resource_provider(self, provider_id: str) -> None:
        """It does this when the last IPv4 subnet goes, though the network may stay."""
        super().delete_resource_provider(provider_id)
        if site_id := _site_of(provider_id):
            self._mend_site(site_id)

    def _novas_aggregates(self, provider_id: str) -> list[str]:
        found = self.aggregates(provider_id)
        ours = sa.union(
            *(sa.select(each.id).where(each.id.in_(found)) for each in (EdgeSite, RetiredEdgeSite))
        )
        return sorted(found.difference(_values(ours)))


def _site_of(segment_id: str) -> str | None:
    query = (
        sa.select(EdgeNetwork.edge_site_id)
        .join(NetworkSegment, NetworkSegment.network_id == EdgeNetwork.network_id)
        .where(NetworkSegment.id == segment_id)
    )
    return next(iter(_values(query)), None)


def _values(query: object) -> list[str]:
    context = get_admin_context()
    with db_api.CONTEXT_READER.using(context):
        return list(context.session.scalars(query))
