"""An agent that gets more news than it can read, misses some, or must choose among brokers over TLS."""

import contextlib
import itertools
import select
import socket
import ssl
import subprocess
import threading

import pytest

from dpagent.lab.cloud import ADDRESS, BROKER_PORT
from dpagent.lab.lab import MANAGEMENT_DEVICE
from dpagent.lab.waiting import wait_for
from tests.functional.neutron.base import CloudScenario
from tests.lab import simulated

pytestmark = pytest.mark.long
METRICS_PORT, TLS_PORT, CLOSED_PORT = 9100, 5671, 5670
SLOW_WAY = "read the slow way"


def in_background(function, *arguments):
    def run():
        with contextlib.suppress(OSError):
            function(*arguments)

    threading.Thread(target=run, daemon=True).start()


class TestLargeCloud(CloudScenario):
    def build(self, host):
        self.host, self.network = host, self.add_network()
        self.group = self.neutron.create_security_group(name="open")
        self.rule = self.neutron.create_security_group_rule(
            security_group_id=self.group.id, direction="ingress"
        )
        self.a = self.add_server("a", self.network, host)
        self.b = self.add_server("b", self.network, host, security_group_ids=[self.group.id])

    def lag_in_metrics(self):
        with self.host.open_socket(socket.AF_INET, socket.SOCK_STREAM) as client:
            client.connect(("127.0.0.1", METRICS_PORT))
            client.sendall(b"GET /metrics HTTP/1.0\r\n\r\n")
            [line] = (each for each in client.makefile() if each.startswith("dpagent_source_lag_seconds"))
        return float(line.split()[1])

    def test_an_agent_that_falls_behind_says_so_serves_its_own_ports_and_loses_nothing(self):
        host = self.add_host(start=False, dhcp=False, tunnels=True)
        host.agent.options["metrics"] = {"listen_port": METRICS_PORT}
        host.agent.start()
        self.await_connection(host)
        self.build(host)
        template, serial = simulated.pull_port(self.cloud, self.ports["a"].id, "1.10"), itertools.count(1)

        def behind(read_lag):
            """Each try that finds no lag adds more than a minute's reading."""
            if not (lag := read_lag()):
                numbers = itertools.islice(serial, 4000)
                ports = (simulated.new_port(template, each, "far", is_related=False) for each in numbers)
                simulated.pushing(self.cloud, ports, 10**6)()
            return lag

        qdisc = "tc", "qdisc"
        self.cloud.run(*qdisc, "add", "dev", MANAGEMENT_DEVICE, "root", "handle", "1:", "htb", "default", 1)
        try:
            self.cloud.run(
                "tc",
                "class",
                "add",
                "dev",
                MANAGEMENT_DEVICE,
                "parent",
                "1:",
                "classid",
                "1:1",
                "htb",
                "rate",
                "2mbit",
            )
            wait_for(
                "a lag in status", lambda: behind(lambda: host.agent.status()["source"]["lag_seconds"]), 300
            )
            wait_for("a lag in the metrics", lambda: behind(self.lag_in_metrics), 300)
            self.neutron.update_port(self.ports["a"], is_admin_state_up=False)
            self.neutron.delete_security_group_rule(self.rule)
            self.add_port("c", self.network, host)
            self.plug("c", host)
            self.eventually("the new port", lambda: self.local_state(host, "c") == "active")
            self.eventually("the change", lambda: self.local_state(host, "a") != "active")
            self.eventually("the backlog to go", lambda: "the backlog is dropped" in host.agent.log())
        finally:
            self.cloud.run(*qdisc, "del", "dev", MANAGEMENT_DEVICE, "root")
        assert "the agent is behind" in host.agent.log()
        self.neutron.update_port(self.ports["a"], is_admin_state_up=True)
        self.eventually("pushes to resume", lambda: self.local_state(host, "a") == "active")
        self.eventually("no warning", lambda: not host.agent.converge()["warnings"])
        assert not self.a.reaches(self.b, seconds=1)

    def test_every_change_of_an_outage_is_found_without_pulling_all(self):
        host, other = (self.add_host(dhcp=False, tunnels=True) for _ in range(2))
        self.build(host)
        far = self.add_network(cidr="203.0.113.0/24")
        self.neutron.create_security_group_rule(
            security_group_id=self.group.id, direction="ingress", remote_group_id=self.group.id
        )
        for name, network in (("goes", self.network), ("moves", self.network), ("joins", far)):
            self.add_port(name, network, other)
        self.cloud.sql("update standardattributes set updated_at = updated_at - interval 1 day")
        self.neutron.update_port(self.ports["b"], name="newest")
        self.eventually(
            "the name", lambda: any(each["name"] == "newest" for each in host.agent.status()["ports"])
        )

        host.ip(f"link set {MANAGEMENT_DEVICE} down")
        self.cloud.kill("broker")
        self.cloud.start_broker()
        self.await_connection(host, False)
        self.await_connection(other)
        self.neutron.delete_port(self.ports["goes"])
        self.neutron.update_port(self.ports["moves"], binding_host_id=host.name)
        self.neutron.update_port(self.ports["joins"], security_group_ids=[self.group.id])
        self.add_port("comes", self.network, other)
        self.neutron.delete_security_group_rule(self.rule)
        host.ip(f"link set {MANAGEMENT_DEVICE} up")
        self.await_connection(host)
        self.converge()
        flows = "\n".join(host.switch.flows("br-int") + host.switch.flows("br-tun"))
        macs = {name: self.ports[name].mac_address in flows for name in ("goes", "comes")}
        assert macs == {"goes": False, "comes": True}
        assert self.ports["joins"].fixed_ips[0]["ip_address"] in flows
        assert self.local_state(host, "moves") == "waiting"
        assert not self.a.reaches(self.b, seconds=1)
        assert host.agent.kill_and_restart()["flow_mods_sent"] == 0

    def serve_tls(self, listener, context):
        def relay(client):
            secure = context.wrap_socket(client, server_side=True)
            broker = self.cloud.open_socket(socket.AF_INET, socket.SOCK_STREAM)
            broker.connect(("127.0.0.1", BROKER_PORT))
            with secure, broker:
                other = {secure: broker, broker: secure}
                while ready := select.select(list(other), [], [])[0]:
                    if not (data := ready[0].recv(65536)):
                        return
                    other[ready[0]].sendall(data)

        while True:
            in_background(relay, listener.accept()[0])

    def test_ports_are_read_over_tls_from_the_broker_that_answers(self, tmp_path):
        key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
        request = f"req -x509 -newkey rsa:2048 -nodes -subj /CN=lab -addext subjectAltName=IP:{ADDRESS}"
        subprocess.run(["openssl", *request.split(), "-keyout", key, "-out", certificate], check=True)
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=certificate)
        context.load_cert_chain(certificate, key)
        context.verify_mode = ssl.CERT_REQUIRED
        with self.cloud.open_socket(socket.AF_INET, socket.SOCK_STREAM) as listener:
            listener.bind((ADDRESS, TLS_PORT))
            listener.listen(64)
            in_background(self.serve_tls, listener, context)
            host = self.add_host(start=False, dhcp=False, tunnels=True)
            brokers = ",".join(f"guest:guest@{ADDRESS}:{port}" for port in (CLOSED_PORT, TLS_PORT))
            host.agent.options["DEFAULT"]["transport_url"] = f"rabbit://{brokers}/?ssl=1"
            host.agent.options["oslo_messaging_rabbit"] = {
                "ssl_ca_file": certificate,
                "ssl_cert_file": certificate,
                "ssl_key_file": key,
            }
            host.agent.start()
            self.await_connection(host)
            self.add_port("a", self.add_network(), host)
            self.eventually("the push", lambda: self.local_state(host, "a") == "waiting")
            assert SLOW_WAY not in host.agent.log()
