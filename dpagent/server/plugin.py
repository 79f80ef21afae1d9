"""The service plugin: it ties Neutron's events and periodic workers to the scheduler and the edge sites."""

import logging
from collections.abc import Callable
from typing import Any

from neutron.api.extensions import append_api_extensions_path
from neutron.services.segments import db as segments_db
from neutron.worker import PeriodicWorker
from neutron_lib import constants
from neutron_lib.agent.constants import AGENT_NEW
from neutron_lib.callbacks import events, priority_group, registry, resources
from neutron_lib.context import get_admin_context
from neutron_lib.plugins import directory
from neutron_lib.services.base import ServicePluginBase
from oslo_config import cfg

from dpagent.server import api, hosts, overrides
from dpagent.server.dhcp import scheduling
from dpagent.server.edge import aggregates
from dpagent.server.edge.networks import EdgeNetworks
from dpagent.server.edge.sites import EdgeSites
from dpagent.server.scheduler import SegmentScheduler

LOG = logging.getLogger(__name__)

_AFTER_NEUTRONS_OWN = priority_group.PRIORITY_DEFAULT + 1


@registry.has_registry_receivers
class Plugin(EdgeSites, ServicePluginBase):
    supported_extension_aliases = ("dhcp-segment-scheduler", "edge-sites")
    required_service_plugins = ("segments",)
    # Neutron looks these two up by their mangled names.
    __native_pagination_support = True
    __native_sorting_support = True

    def __init__(self) -> None:
        core = directory.get_plugin()
        if not segments_db.check_user_configured_segment_plugin():
            raise cfg.Error("the dpagent plugin needs 'segments' in service_plugins; add it")
        if not isinstance(getattr(core, "network_scheduler", None), SegmentScheduler):
            raise cfg.Error(
                "the dpagent plugin needs ML2 with RPC workers, enable_traditional_dhcp, and "
                "network_scheduler_driver = dpagent.server.scheduler.SegmentScheduler"
            )
        append_api_extensions_path(list(api.__path__))
        # Without a limit, one request that hangs would end the mending of Placement for good.
        cfg.CONF.set_default("timeout", 30, group="placement")
        overrides.install(core, directory.get_plugin("segments"))
        self._edge_networks = EdgeNetworks()
        self._repeat(
            "DHCP scheduling",
            lambda: hosts.mend_mappings(get_admin_context()),
            core.network_scheduler.watch.round,
        )
        self._repeat("edge sites in Placement", aggregates.reconcile)

    @classmethod
    def get_plugin_type(cls) -> str:
        return "dpagent"

    def get_plugin_description(self) -> str:
        return "DHCP scheduling by segment, and edge sites"

    def _repeat(self, what: str, *steps: Callable[[], None]) -> None:
        def run() -> None:
            for step in steps:
                try:
                    step()
                except Exception:
                    # An exception would end the worker for good.
                    LOG.exception("This round of %s failed", what)

        seconds = max(cfg.CONF.agent_down_time // 2, 1)
        self.add_worker(PeriodicWorker(run, seconds, seconds))

    @registry.receives(resources.SUBNET, [events.AFTER_CREATE, events.AFTER_UPDATE, events.AFTER_DELETE])
    @registry.receives(resources.SEGMENT, [events.AFTER_DELETE])
    def _network_changed(self, resource: str, event: str, trigger: object, payload: Any) -> None:
        if not payload.metadata.get(segments_db.FOR_NET_DELETE):
            scheduling.reconcile([payload.latest_state["network_id"]])

    @registry.receives(resources.AGENT, [events.AFTER_CREATE, events.AFTER_UPDATE], _AFTER_NEUTRONS_OWN)
    def _agent_reported(self, resource: str, event: str, trigger: object, payload: Any) -> None:
        report, previous = payload.desired_state, payload.states[1]
        now, before = report.get("configurations", {}), previous["configurations"] if previous else {}
        if payload.metadata["status"] == AGENT_NEW or hosts.reach(now) != hosts.reach(before):
            self._host_changed(report, hosts.physnets(now) ^ hosts.physnets(before))

    @registry.receives(resources.AGENT, [events.AFTER_DELETE])
    def _agent_deleted(self, resource: str, event: str, trigger: object, payload: Any) -> None:
        agent = payload.latest_state
        self._host_changed(agent, hosts.physnets(agent["configurations"]))

    def _host_changed(self, agent: hosts.Record, physnets: set[str]) -> None:
        if physnets:
            aggregates.reconcile_soon(physnets=physnets)
        if agent["agent_type"] == constants.AGENT_TYPE_OVS:
            hosts.mend_mappings(get_admin_context(), agent["host"])
        if agent["agent_type"] in (constants.AGENT_TYPE_OVS, constants.AGENT_TYPE_DHCP):
            scheduling.reconcile()
