"""Every place where the plugin replaces a part of the running server, because Neutron has no hook there."""

import functools
from typing import Any

from neutron.api.rpc.handlers.dhcp_rpc import DhcpRpcCallback
from neutron.services.segments import db as segments_db
from neutron_lib.callbacks import events, registry, resources
from neutron_lib.context import Context
from oslo_config import cfg

from dpagent.server.dhcp import agents, routes
from dpagent.server.edge import aggregates
from dpagent.server.edge.placement import SegmentsView
from dpagent.server.hosts import Record


def install(core: Any, segments: Any) -> None:
    # The stock routes would bind whole networks, and forget a removal.
    core.add_network_to_dhcp_agent = routes.add_network
    core.remove_network_from_dhcp_agent = routes.remove_network
    # This one schedules inside the transaction that writes the mapping. The plugin does so after it.
    registry.unsubscribe(
        core.auto_schedule_new_network_segments, resources.SEGMENT_HOST_MAPPING, events.AFTER_CREATE
    )
    _narrow_network_info()
    segments.nova_updater.p_client = SegmentsView(cfg.CONF, aggregates.reconcile_soon)
    # Or the first deletion of a network makes a second segments plugin, and each request is sent twice.
    segments_db.segments_plugin = segments


def _narrow_network_info() -> None:
    describe = DhcpRpcCallback.get_network_info

    @functools.wraps(describe)
    def get_network_info(callback: DhcpRpcCallback, context: Context, **arguments: Any) -> Record | None:
        info: Record | None = describe(callback, context, **arguments)
        # Only a routed network is described with its segments.
        if info and "segments" in info and (host := arguments.get("host")):
            return agents.narrow(info, routes.segments_on_host(context, info["id"], host))
        return info

    DhcpRpcCallback.get_network_info = get_network_info
