"""A real control plane in the lab: MariaDB, RabbitMQ, and Neutron's API and RPC server."""

import http.client
import json
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from dpagent.common.errors import Failure
from dpagent.common.programs import SEARCH_PATH
from dpagent.lab.daemon import write_ini
from dpagent.lab.sandbox import Node, Sandbox
from dpagent.lab.waiting import wait_for

ADDRESS = "198.19.255.1"
# The lab never uses the real ones.
METADATA_ADDRESS, METADATA_ADDRESS_V6 = "192.0.2.254", "fe80::c000:2fe"
API_PORT, BROKER_PORT = 9696, 5672
TRANSPORT_URL = f"rabbit://guest:guest@{ADDRESS}:{BROKER_PORT}/"
PROJECT = "0123456789abcdef0123456789abcdef"
PHYSNETS = ("p1", "p2", "rack1", "rack2")

_RABBITMQ = Path("/usr/lib/rabbitmq/bin/rabbitmq-server")
# These need the service role, which nobody has without Keystone.
_NOVAS_RULES = (
    "create_port_binding",
    "delete_port_binding",
    "activate",
    "create_port:binding:profile",
    "update_port:binding:profile",
)
_FIREWALL_DRIVER = "neutron_fwaas.services.firewall.service_drivers.agents.agents.FirewallAgentDriver"
_SERVICE_PLUGINS = "router,segments,qos,port_forwarding,firewall_v2,conntrack_helper,trunk,log"
_SECONDS_TO_START = 240


def neutron_venv() -> Path:
    """Neutron has a venv of its own, so that nothing of ours can come to lean on it."""
    venv = Path(os.environ.get("DPAGENT_CLOUD_VENV") or f"{sys.prefix}-cloud")
    if not (venv / "bin/neutron-rpc-server").exists() or not _RABBITMQ.exists():
        raise Failure(
            f"the lab's cloud needs MariaDB, RabbitMQ and Neutron in {str(venv)!r} (or $DPAGENT_CLOUD_VENV); "
            "'sudo tools/demo --neutron' installs them"
        )
    return venv


class Cloud(Node):
    def __init__(self, sandbox: Sandbox, folder: Path) -> None:
        self.venv = neutron_venv()
        super().__init__(sandbox, "cloud", machine=True)
        folder.mkdir()
        self.folder = folder
        self.api_port = API_PORT
        self.processes: dict[str, subprocess.Popen[str]] = {}
        self.environment |= {
            "PATH": f"{self.venv}/bin:{SEARCH_PATH}",
            "HOME": str(folder),
            # Neutron elects its first API worker by a file there, named after a process id.
            "TMPDIR": str(folder),
            "RABBITMQ_NODENAME": "rabbit@localhost",
            "RABBITMQ_MNESIA_BASE": str(folder / "rabbitmq"),
            "RABBITMQ_LOG_BASE": str(folder / "rabbitmq-log"),
            "RABBITMQ_CONFIG_FILE": str(folder / "rabbitmq.conf"),
            "RABBITMQ_ENABLED_PLUGINS_FILE": str(folder / "rabbitmq-plugins"),
            "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS": "+S 1 +sbwt none +sbwtdcpu none +sbwtdio none",
            "OS_NEUTRON_CONFIG_DIR": str(folder),
            "OS_NEUTRON_CONFIG_FILES": "neutron.conf",
        }
        (folder / "rabbitmq.conf").write_text("loopback_users = none\n")
        (folder / "rabbitmq-plugins").write_text("[].\n")
        (folder / "policy.yaml").write_text("".join(f'"{rule}": "@"\n' for rule in _NOVAS_RULES))
        write_ini(folder / "neutron.conf", self._neutron_options())

    def _neutron_options(self) -> Mapping[str, Mapping[str, object]]:
        # Nova and Placement are absent: their address is a closed port of this node.
        absent = {"auth_type": "admin_token", "token": "none", "endpoint": "http://127.0.0.1:1"}
        return {
            "DEFAULT": {
                "core_plugin": "ml2",
                "service_plugins": _SERVICE_PLUGINS,
                "auth_strategy": "noauth",
                "api_paste_config": self.venv / "etc/neutron/api-paste.ini",
                "transport_url": TRANSPORT_URL,
                "state_path": self.folder,
                "rpc_workers": 1,
                "rpc_state_report_workers": 0,
                "notify_nova_on_port_status_changes": False,
                "notify_nova_on_port_data_changes": False,
            },
            "database": {
                "connection": f"mysql+pymysql://root@localhost/neutron?unix_socket={self.folder}/db.sock"
            },
            "oslo_concurrency": {"lock_path": self.folder / "locks"},
            "oslo_policy": {"policy_file": self.folder / "policy.yaml"},
            "quotas": {"quota_driver": "neutron.db.quota.driver_null.DbQuotaDriverNull"},
            "nova": absent,
            "placement": absent,
            "ml2": {
                "mechanism_drivers": "openvswitch,l2population",
                "project_network_types": "vxlan",
                "tenant_network_types": "vxlan",
                "extension_drivers": "port_security,qos,dns",
            },
            "service_providers": {"service_provider": f"FIREWALL_V2:agents:{_FIREWALL_DRIVER}:default"},
            "ml2_type_vxlan": {"vni_ranges": "1:1000"},
            "ml2_type_vlan": {"network_vlan_ranges": ",".join(PHYSNETS)},
        }

    def boot(self) -> None:
        self._launch("broker", _RABBITMQ)
        data, path = f"--datadir={self.folder}/db", self.folder / "db.sock"
        # A starting server deletes the temporary tables that it finds, whoever made them.
        common = [
            "--user=root",
            f"--tmpdir={self.folder}",
            "--innodb-flush-log-at-trx-commit=0",
            "--innodb-flush-method=nosync",
        ]
        self.run("mariadb-install-db", "--no-defaults", data, "--skip-test-db", *common)
        self._launch(
            "database", "mariadbd", "--no-defaults", data, "--skip-networking", f"--socket={path}", *common
        )
        self._await("database", path.exists)
        self.run("mariadb", "--no-defaults", f"--socket={path}", "--execute=create database neutron")
        self.run("neutron-db-manage", "--config-file", self.folder / "neutron.conf", "upgrade", "heads")
        self._await("broker", lambda: self._accepts(BROKER_PORT))
        self.start_neutron()

    def start_neutron(self, suffix: str = "", port: int = API_PORT, *more_files: str) -> None:
        """With arguments, a further API and RPC server on the same database. `api` then talks to that."""
        self.api_port = port
        self._launch(
            f"api{suffix}",
            "uwsgi",
            *("--module", "neutron.wsgi.api:application", "--http-socket", f":{port}"),
            *("--set", f"start-time={int(time.time())}"),
            *("--env", f"OS_NEUTRON_CONFIG_FILES={';'.join(['neutron.conf', *more_files])}"),
            *("--enable-threads", "--threads", 4, "--need-app", "--add-header", "Connection: close"),
        )
        self.start_rpc_server(suffix, *more_files)
        self._await(f"api{suffix}", lambda: self._accepts(port) and self.api("GET", "/networks"))

    def start_rpc_server(self, suffix: str = "", *more_files: str) -> None:
        files = (f"--config-file={self.folder / name}" for name in ("neutron.conf", *more_files))
        self._launch(f"rpc{suffix}", "neutron-rpc-server", *files)

    def define_in_broker(self, definitions: Path) -> None:
        """Adds the virtual hosts, users and policies of a file in RabbitMQ's own format."""
        self.run(_RABBITMQ.with_name("rabbitmqctl"), "import_definitions", definitions)

    def start_broker(self) -> None:
        self._launch("broker", _RABBITMQ)
        self._await("broker", lambda: self._accepts(BROKER_PORT))

    def kill(self, service: str) -> None:
        """Each service was started in a process group of its own."""
        os.killpg(self.processes[service].pid, signal.SIGKILL)
        self.processes[service].wait()
        if service == "broker":
            wait_for("the broker to end", lambda: not self._accepts(BROKER_PORT))

    def _launch(self, service: str, *command: object) -> None:
        with (self.folder / f"{service}.log").open("a") as log:
            self.processes[service] = self.spawn(*command, output=log)

    def _await(self, service: str, is_up: Callable[[], object]) -> None:
        def check() -> bool:
            if self.processes[service].poll() is not None:
                raise Failure(f"the lab's {service} ended:\n{self.log(service)[-3000:]}")
            return bool(is_up())

        wait_for(f"the lab's {service}", check, _SECONDS_TO_START, pause=0.1)

    def log(self, service: str) -> str:
        return (self.folder / f"{service}.log").read_text()

    def sql(self, statement: str) -> str:
        path = f"--socket={self.folder}/db.sock"
        return self.run("mariadb", "--no-defaults", path, "--skip-column-names", "neutron", feed=statement)

    def _accepts(self, port: int) -> bool:
        with self.open_socket(socket.AF_INET, socket.SOCK_STREAM) as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    def api(self, method: str, path: str, body: object = None) -> Any:
        connection = http.client.HTTPConnection("127.0.0.1", self.api_port, timeout=600)
        try:
            with self.entered():
                connection.connect()
            connection.request(
                method,
                f"/v2.0{path}",
                json.dumps(body) if body else None,
                {"Content-Type": "application/json"},
            )
            response = connection.getresponse()
            text = response.read().decode()
        finally:
            connection.close()
        if response.status >= http.client.BAD_REQUEST:
            raise Failure(f"{method} {path}: {response.status} {text}")
        return text and json.loads(text)

    def create(self, kind: str, **fields: object) -> dict[str, Any]:
        created: dict[str, Any] = self.api(
            "POST", f"/{kind.replace('_', '-')}s", {kind: {"project_id": PROJECT, **fields}}
        )[kind]
        return created

    def await_agents(self, host: str, count: int) -> None:
        def alive() -> bool:
            return sum(agent["alive"] for agent in self.api("GET", f"/agents?host={host}")["agents"]) >= count

        wait_for(f"the agents of {host}", alive, _SECONDS_TO_START, pause=0.2)
