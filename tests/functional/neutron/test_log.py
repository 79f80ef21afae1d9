"""Security-group logging and the monitor under a real Neutron with its log plugin."""

import pytest

from dpagent.lab.cloud import PROJECT
from tests.functional.extensions.base import WithExtensions
from tests.functional.extensions.test_log import await_line, lines_with
from tests.functional.frames import udp
from tests.functional.monitoring import Monitor, send
from tests.functional.neutron.base import CloudScenario


class TestLog(WithExtensions, CloudScenario):
    def create_log(self, **fields):
        log = {"project_id": PROJECT, "resource_type": "security_group", **fields}
        return self.cloud.api("POST", "/log/logs", {"log": log})["log"]["id"]

    def await_meters(self, host, count):
        self.eventually(f"{count} meters", lambda: len(self.switch_state(host)["br-int"]["meters"]) == count)
        self.converge()

    def logging_a_group(self):
        """a is in the default group, and b in one that takes UDP port 53."""
        host = self.add_host(dhcp=False, start=False, tunnels=True)
        path = host.folder / "packets.log"
        host.agent.options["network_log"] = {"local_output_log_base": path}
        self.switch_on(host, "log")
        group = self.neutron.create_security_group(name="dns")
        self.neutron.create_security_group_rule(
            security_group_id=group.id,
            direction="ingress",
            protocol="udp",
            port_range_min=53,
            port_range_max=53,
        )
        of_group = self.create_log(resource_id=group.id)
        host.agent.start()
        self.await_connection(host)
        network = self.add_network()
        a = self.add_server("a", network, host)
        b = self.add_server("b", network, host, security_group_ids=[group.id])
        self.neutron.update_port(self.ports["b"], name="resolver")
        self.await_meters(host, 2)
        return host, path, group, of_group, a, b

    def test_a_groups_log_is_written_until_it_is_disabled(self):
        host, path, group, of_group, a, b = self.logging_a_group()
        a_id, b_id = (self.ports[name].id for name in "ab")

        assert [self.receivers(a, udp(a, b, port)) for port in (53, 54)] == [["b"], []]
        whose = f"project_id={PROJECT} log_resource_ids=['{of_group}'] vm_port={b_id}"
        await_line(path, f"action=ACCEPT {whose}", "destination_port=53 ")
        await_line(path, f"action=DROP {whose}", "destination_port=54 ")
        assert lines_with(path, a_id) == []

        monitor = Monitor(host, b.address, "--json")
        send(a, udp(a, b, 55))
        assert (
            group.id in monitor.await_report(port=b_id, port_name="resolver", destination_port=55)["reason"]
        )
        monitor.kill()
        self.neutron.update_port(
            self.ports["b"], security_group_ids=[group.id, *self.ports["a"].security_group_ids]
        )
        self.eventually("the default group", lambda: self.receivers(a, udp(a, b, 58)) == ["b"])
        monitor = Monitor(host, "resolver", "--json", "--allowed")
        send(a, udp(a, b, 59))
        [default] = (allowed := monitor.await_report(destination_port=59))["security_groups"]
        assert allowed["reason"].endswith(f"remote_group: {default}}}")
        monitor.kill()
        assert lines_with(path, "destination_port=59 ") == []

        self.cloud.api("PUT", f"/log/logs/{of_group}", {"log": {"enabled": False}})
        self.await_meters(host, 0)

    @pytest.mark.long
    def test_the_logs_of_ports_and_projects_go_on_offline(self):
        host, path, _, of_group, a, b = self.logging_a_group()
        a_id, b_id = (self.ports[name].id for name in "ab")
        self.cloud.api("DELETE", f"/log/logs/{of_group}")
        self.await_meters(host, 0)
        foreign = self.create_log(project_id="f" * 32)
        of_port = self.create_log(target_id=a_id, event="ACCEPT")
        self.await_meters(host, 1)
        of_project = self.create_log(event="DROP")
        self.await_meters(host, 3)
        send(a, udp(a, b, 56))
        await_line(path, "ACCEPT", f"['{of_port}'] vm_port={a_id}", "destination_port=56 ")
        await_line(path, "DROP", f"['{of_project}'] vm_port={b_id}", "destination_port=56 ")

        host.ip("link set management down")
        host.agent.stop()
        host.agent.start()
        self.cloud.api("DELETE", f"/log/logs/{of_port}")
        self.await_connection(host, connected=False)
        self.await_extension(host, "log", "active")
        send(a, udp(a, b, 57))
        await_line(path, f"['{of_port}']", "destination_port=57 ")
        assert host.agent.status()["flow_mods_sent"] == 0
        host.ip("link set management up")
        self.await_meters(host, 2)
        for log in (of_project, foreign):
            self.cloud.api("DELETE", f"/log/logs/{log}")
        self.await_meters(host, 0)
