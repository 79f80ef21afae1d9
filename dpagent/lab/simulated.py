"""Agents that exist only as reports to neutron-server. As a program, it makes the calls on its input."""

import json
import sys
from collections.abc import Iterable
from datetime import UTC, datetime
from typing import Any

from dpagent.lab.cloud import TRANSPORT_URL
from dpagent.lab.plugin_cloud import PluginCloud

_Report = dict[str, Any]


def l2_agent(host: str, *physnets: str, start_flag: bool = True) -> _Report:
    return {
        "agent_type": "Open vSwitch agent",
        "topic": "N/A",
        "host": host,
        "start_flag": start_flag,
        "configurations": {"bridge_mappings": {physnet: f"br-{physnet}" for physnet in physnets}},
    }


def dhcp_agent(host: str, zone: str = "nova") -> _Report:
    return {"agent_type": "DHCP agent", "topic": "dhcp_agent", "host": host, "availability_zone": zone}


def report(cloud: PluginCloud, agents: Iterable[_Report]) -> None:
    """They report once, in this order, and then count as alive for a day."""
    states = ({"agent_state": agent | {"binary": "simulated"}} for agent in agents)
    _call(cloud, "q-reports-plugin", "report_state", [{"agent_state": state} for state in states])
    cloud.sql(
        "update agents set heartbeat_timestamp = utc_timestamp() + interval 1 day "
        "where `binary` = 'simulated' and heartbeat_timestamp > utc_timestamp() - interval 1 hour"
    )


def silence(cloud: PluginCloud, agent_id: str) -> None:
    cloud.sql(
        f"update agents set heartbeat_timestamp = utc_timestamp() - interval 1 day where id = '{agent_id}'"
    )


def resync(cloud: PluginCloud, host: str) -> None:
    """Ask for a host's networks, as a DHCP agent does when it starts."""
    _call(cloud, "q-plugin", "get_active_networks_info", [{"host": host}])


def _call(cloud: PluginCloud, topic: str, method: str, calls: list[_Report]) -> None:
    cloud.run(sys.executable, "-m", "dpagent.lab.simulated", topic, method, feed=json.dumps(calls))


def _main(topic: str, method: str) -> None:
    import oslo_messaging
    from oslo_config import cfg

    transport = oslo_messaging.get_rpc_transport(cfg.ConfigOpts(), TRANSPORT_URL)
    client = oslo_messaging.get_rpc_client(transport, oslo_messaging.Target("neutron", topic))
    for arguments in json.load(sys.stdin):
        now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%f")
        client.call({"is_admin": True, "roles": ["admin"]}, method, time=now, **arguments)


if __name__ == "__main__":
    _main(*sys.argv[1:])
