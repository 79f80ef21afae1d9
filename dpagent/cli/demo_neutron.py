"""The same demo, with the example's resources made through a real Neutron's API."""

from collections.abc import Iterator
from typing import Any

from dpagent.cli.demo_script import OPEN_PORT, Check, Demo
from dpagent.common.errors import Failure
from dpagent.lab.cloud import API_PORT, Cloud
from dpagent.lab.guest import Guest
from dpagent.lab.waiting import wait_for

_SECONDS_FOR_NEUTRON = 120


class NeutronDemo(Demo):
    _cloud: Cloud
    _port_ids: dict[str, str]

    def run(self) -> Iterator[Check]:
        with self._step("start MariaDB, RabbitMQ and Neutron"):
            self._cloud = self._lab.add_cloud()
        yield from super().run()
        with self._step("kill the broker, and restart an agent without it"):
            self._cloud.kill("broker")
            web1 = self._guests["web-1"]
            source = web1.host.agent.kill_and_restart()["source"]
            works = bool(web1.try_lease()) and web1.connects(self._guests["web-2"], OPEN_PORT)
            state = "connected" if source["connected"] else "offline"
            outcome = f"{state}, and traffic {'passes' if works else 'stops'}"
            yield Check(
                "compute-1's agent restarts with no broker", outcome, works and not source["connected"]
            )
        with self._step("start the broker again"):
            self._cloud.start_broker()
            self._await_connections()

    def _await_connections(self) -> None:
        agents = [host.agent for host in self._lab.hosts.values()]
        wait_for(
            "the agents",
            lambda: all(agent.status()["source"]["connected"] for agent in agents),
            _SECONDS_FOR_NEUTRON,
        )

    def _build_hosts(self) -> None:
        self._start_hosts()
        # An offline agent counts as converged, and Neutron binds no port to a host that it has not heard of.
        self._await_connections()
        networks = {name: self._create_network(name, each) for name, each in self._model["networks"].items()}
        self._port_ids = {
            name: self._cloud.create(
                "port",
                name=name,
                network_id=networks[port["network"]],
                mac_address=port["mac_address"],
                fixed_ips=[{"ip_address": address} for address in port["fixed_ips"]],
                device_owner="compute:demo",
                **{"binding:host_id": port["host"]},
            )["id"]
            for name, port in self._model["ports"].items()
        }

    def _create_network(self, name: str, network: dict[str, Any]) -> str:
        (first_name, first), *others = network["segments"].items()
        network_id: str = self._cloud.create(
            "network", name=name, **{f"provider:{k}": v for k, v in first.items()}
        )["id"]
        segments = {
            first_name: self._cloud.api("GET", f"/segments?network_id={network_id}")["segments"][0]["id"]
        }
        for segment_name, fields in others:
            body = {"segment": {"network_id": network_id, **fields}}
            segments[segment_name] = self._cloud.api("POST", "/segments", body)["segment"]["id"]
        for subnet in network["subnets"].values():
            fields = {"cidr": subnet["cidr"], "gateway_ip": subnet["gateway_ip"], "ip_version": 4}
            self._cloud.create(
                "subnet", network_id=network_id, segment_id=segments.get(subnet.get("segment")), **fields
            )
        return network_id

    def _plug(self, guest: Guest) -> None:
        port_id = self._port_ids[guest.name]
        guest.host.plug(guest.tap, port_id)

        def is_active() -> bool:
            return bool(self._cloud.api("GET", f"/ports/{port_id}")["port"]["status"] == "ACTIVE")

        try:
            wait_for(f"{guest.name} to be ACTIVE", is_active, _SECONDS_FOR_NEUTRON, pause=0.2)
        except Failure as error:
            binding = self._cloud.api("GET", f"/ports/{port_id}")["port"]["binding:vif_type"]
            statuses = (host.agent.command("status").stdout for host in self._lab.hosts.values())
            raise Failure("\n".join([f"{error}; its binding is {binding}", *statuses])) from None

    def _add_group(self, members: list[str]) -> None:
        group = self._cloud.create("security_group", name="web")["id"]
        ports = {"protocol": "tcp", "port_range_min": OPEN_PORT, "port_range_max": OPEN_PORT}
        self._cloud.create(
            "security_group_rule",
            security_group_id=group,
            direction="ingress",
            remote_group_id=group,
            **ports,
        )
        for name in members:
            self._cloud.api("PUT", f"/ports/{self._port_ids[name]}", {"port": {"security_groups": [group]}})
        # The changes are pushed after the API has answered.
        sender, receiver = (self._guests[name] for name in members)
        wait_for(
            "the old group to go",
            lambda: not (sender.reaches(receiver, seconds=0) or receiver.reaches(sender, seconds=0)),
            _SECONDS_FOR_NEUTRON,
        )
        wait_for(
            "the new group", lambda: sender.connects(receiver, OPEN_PORT, seconds=1), _SECONDS_FOR_NEUTRON
        )

    def _how_to_change(self) -> str:
        entrance = self._lab.folder / "on-cloud"
        self._cloud.write_entrance(entrance)
        return f"sudo {entrance} busybox wget -qO- http://127.0.0.1:{API_PORT}/v2.0/agents"
