"""Agents and ports that exist only as messages. As a program, it sends those on its input."""

import json
import sys
import time
from collections.abc import Iterable
from datetime import UTC, datetime
from typing import Any

from dpagent.lab.cloud import TRANSPORT_URL, Cloud

_Report = dict[str, Any]


def l2_agent(host: str, *physnets: str, start_flag: bool = True) -> _Report:
    return {
        "agent_type": "Open vSwitch agent",
        "topic": "N/A",
        "host": host,
        "start_flag": start_flag,
        "configurations": {"bridge_mappings": {physnet: f"br-{physnet}" for physnet in physnets}},
    }


def tunnel_agent(host: str, address: str) -> _Report:
    return l2_agent(host) | {"configurations": {"tunnel_types": ["vxlan"], "tunneling_ip": address}}


def dhcp_agent(host: str, zone: str = "nova") -> _Report:
    return {"agent_type": "DHCP agent", "topic": "dhcp_agent", "host": host, "availability_zone": zone}


def report(cloud: Cloud, agents: Iterable[_Report]) -> None:
    """They report once, in this order, and then count as alive for a day."""
    states = ({"agent_state": agent | {"binary": "simulated"}} for agent in agents)
    _call(cloud, "q-reports-plugin", "report_state", [{"agent_state": state} for state in states])
    cloud.sql(
        "update agents set heartbeat_timestamp = utc_timestamp() + interval 1 day "
        "where `binary` = 'simulated' and heartbeat_timestamp > utc_timestamp() - interval 1 hour"
    )


def silence(cloud: Cloud, agent_id: str) -> None:
    cloud.sql(
        f"update agents set heartbeat_timestamp = utc_timestamp() - interval 1 day where id = '{agent_id}'"
    )


def resync(cloud: Cloud, host: str) -> None:
    """Ask for a host's networks, as a DHCP agent does when it starts."""
    _call(cloud, "q-plugin", "get_active_networks_info", [{"host": host}])


def pull_port(cloud: Cloud, port_id: str, version: str) -> _Report:
    """As the server would push it."""
    arguments = {"resource_type": "Port", "version": version, "filter_kwargs": {"id": [port_id]}}
    port: _Report = _send(cloud, [{"topic": "q-plugin", "method": "bulk_pull", "call": arguments}])[0][0]
    return port


def push(cloud: Cloud, ports: Iterable[_Report], per_second: float) -> None:
    """To every agent, as the server does after a change."""
    messages = [
        {
            "topic": f"neutron-vo-Port-{port['versioned_object.version']}",
            "method": "push",
            "cast": {"resource_list": [port], "event_type": "updated"},
            "at": number / per_second,
        }
        for number, port in enumerate(ports)
    ]
    _send(cloud, messages)


def _call(cloud: Cloud, topic: str, method: str, calls: list[_Report]) -> None:
    _send(cloud, [{"topic": topic, "method": method, "call": each, "is_dated": True} for each in calls])


def _send(cloud: Cloud, messages: list[_Report]) -> list[Any]:
    return list(json.loads(cloud.run(sys.executable, __file__, feed=json.dumps(messages))))


def _main() -> None:
    import oslo_messaging
    from oslo_config import cfg

    transport = oslo_messaging.get_rpc_transport(cfg.ConfigOpts(), TRANSPORT_URL)
    context, replies, started = {"is_admin": True, "roles": ["admin"]}, [], time.monotonic()
    for message in json.load(sys.stdin):
        target = oslo_messaging.Target("neutron", message["topic"], fanout="cast" in message)
        client = oslo_messaging.get_rpc_client(transport, target)
        if "cast" in message:
            time.sleep(max(started + message["at"] - time.monotonic(), 0))
            client.cast(context, message["method"], **message["cast"])
        else:
            date = (
                {"time": datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%f")} if "is_dated" in message else {}
            )
            replies.append(client.call(context, message["method"], **message["call"], **date))
    json.dump(replies, sys.stdout)


if __name__ == "__main__":
    _main()
