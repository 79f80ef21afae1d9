"""The `network_scheduler_driver`."""

from neutron_lib.context import Context
from oslo_config import cfg

from dpagent.server.dhcp import scheduling
from dpagent.server.hosts import Record

_PLUGIN_NAMES = {"dpagent", "dpagent.server.plugin.Plugin"}


class SegmentScheduler:
    def __init__(self) -> None:
        if _PLUGIN_NAMES.isdisjoint(cfg.CONF.service_plugins):
            raise cfg.Error(
                f"SegmentScheduler needs its service plugin; add 'dpagent' to service_plugins, "
                f"which is {','.join(cfg.CONF.service_plugins)!r}"
            )
        # Neutron reads this option right after making us. Its own failover would move whole networks.
        self.watch = scheduling.Watch(fails_over=cfg.CONF.allow_automatic_dhcp_failover)
        cfg.CONF.set_override("allow_automatic_dhcp_failover", False)

    def schedule(self, plugin: object, context: Context, network: Record) -> list[Record]:
        """Returns the agents that Neutron has yet to tell, which is none."""
        scheduling.reconcile([network["id"]])
        return []

    def auto_schedule_networks(self, plugin: object, context: Context, host: str) -> None:
        scheduling.reconcile()
