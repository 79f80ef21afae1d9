"""Agents and ports that exist only as messages. As a program, it sends them."""

import json
import sys
import time
import uuid
from collections.abc import Callable, Iterable
from datetime import UTC, datetime
from ipaddress import IPv4Address
from pathlib import Path
from typing import Any

from dpagent.lab.cloud import TRANSPORT_URL, Cloud

_Report = dict[str, Any]
_DATA = "versioned_object.data"
# About as long as the context of the request that a real push carries.
_CONTEXT: _Report = {f"_context_field_{number}": "0123456789abcdef" for number in range(30)}


def l2_agent(host: str, *physnets: str, start_flag: bool = True) -> _Report:
    return {
        "agent_type": "Open vSwitch agent",
        "topic": "N/A",
        "host": host,
        "start_flag": start_flag,
        "configurations": {"bridge_mappings": {physnet: f"br-{physnet}" for physnet in physnets}},
    }


def tunnel_hosts(cloud: Cloud, count: int) -> None:
    """The L2 agents of simulated-0 and so on, written as rows, since so many reports would take minutes."""
    host, address = "concat('simulated-', seq)", "inet_ntoa(inet_aton('198.19.128.1') + seq)"
    cloud.sql(f"""
        insert into agents (id, agent_type, `binary`, topic, host, created_at, started_at,
                            heartbeat_timestamp, configurations)
        select uuid(), 'Open vSwitch agent', 'simulated', 'N/A', {host}, utc_timestamp(), utc_timestamp(),
            utc_timestamp() + interval 1 day,
            json_object('tunnel_types', json_array('vxlan'), 'tunneling_ip', {address})
        from seq_0_to_{count - 1};
        insert into ml2_vxlan_endpoints (ip_address, udp_port, host)
        select {address}, 4789, {host} from seq_0_to_{count - 1}""")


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


def new_port(template: _Report, number: int, host: str, *, is_related: bool) -> _Report:
    """Made up: in the template's network and groups, or in ones that no host has."""

    def changed(item: _Report, **fields: object) -> _Report:
        return item | {_DATA: item[_DATA] | fields}

    old, name = template[_DATA], str(uuid.UUID(int=number))
    return changed(
        template,
        id=name,
        mac_address="02:00:00:" + number.to_bytes(3).hex(":"),
        fixed_ips=[
            changed(old["fixed_ips"][0], ip_address=str(IPv4Address("198.18.128.0") + number % 2**15))
        ],
        **{key: [changed(each, host=host) for each in old[key]] for key in ("bindings", "binding_levels")},
        **({} if is_related else {"network_id": name, "security_group_ids": [name]}),
    )


def pushing(cloud: Cloud, ports: Iterable[_Report], per_second: float) -> Callable[[], object]:
    """Returns what sends these to every agent, as the server does after a change."""
    path = cloud.folder / f"pushes-{uuid.uuid4().hex}"
    with path.open("w") as file:
        for port in ports:
            message = _CONTEXT | {"method": "push", "version": "1.1", "_unique_id": uuid.uuid4().hex}
            message["args"] = {"resource_list": [port], "event_type": "updated"}
            body = json.dumps({"oslo.version": "2.0", "oslo.message": json.dumps(message)})
            print(f"neutron-vo-Port-{port['versioned_object.version']}_fanout", body, file=file)
    return lambda: cloud.run(sys.executable, __file__, path, per_second)


def _call(cloud: Cloud, topic: str, method: str, calls: list[_Report]) -> None:
    _send(cloud, [{"topic": topic, "method": method, "call": each, "is_dated": True} for each in calls])


def _send(cloud: Cloud, messages: list[_Report]) -> list[Any]:
    return list(json.loads(cloud.run(sys.executable, __file__, feed=json.dumps(messages))))


def _publish(path: Path, per_second: float) -> None:
    """oslo.messaging could not send a large cloud's pushes from one process."""
    import kombu

    with kombu.Connection(TRANSPORT_URL.replace("rabbit", "amqp")) as connection, path.open("rb") as file:
        producer, started = connection.Producer(), time.monotonic()
        for number, line in enumerate(file):
            exchange, _, body = line.partition(b" ")
            time.sleep(max(started + number / per_second - time.monotonic(), 0))
            producer.publish(
                body, exchange=exchange.decode(), content_type="application/json", content_encoding="utf-8"
            )
    path.unlink()


def _make_calls() -> None:
    import oslo_messaging
    from oslo_config import cfg

    transport = oslo_messaging.get_rpc_transport(cfg.ConfigOpts(), TRANSPORT_URL)
    context, replies = {"is_admin": True, "roles": ["admin"]}, []
    for message in json.load(sys.stdin):
        client = oslo_messaging.get_rpc_client(transport, oslo_messaging.Target("neutron", message["topic"]))
        date = {"time": datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%f")} if "is_dated" in message else {}
        replies.append(client.call(context, message["method"], **message["call"], **date))
    json.dump(replies, sys.stdout)


if __name__ == "__main__":
    _publish(Path(sys.argv[1]), float(sys.argv[2])) if sys.argv[1:] else _make_calls()
