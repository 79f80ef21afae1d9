"""The lab's cloud with the server plugin, the periodic workers, Placement and, on request, Keystone."""

import contextlib
import http.client
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from dpagent.lab.cloud import ADDRESS, API_PORT, PROJECT, Cloud
from dpagent.lab.daemon import write_ini
from dpagent.lab.lab import Lab
from dpagent.lab.sandbox import Sandbox

Options = Mapping[str, Mapping[str, object]]

KEYSTONE_PORT, NOVA_PORT, PLACEMENT_PORT, SECOND_API_PORT = 5000, 8774, 8778, 9697
PASSWORD = "lab-only"
AGENT_DOWN_SECONDS = 12
VLAN_RANGES = "p1,rack1,rack2,rack3,edge1:100:199,edge2:200:299"
PLUGIN: Options = {
    "DEFAULT": {
        "service_plugins": "router,segments,dpagent",
        "network_scheduler_driver": "dpagent.server.scheduler.SegmentScheduler",
    }
}


class Reply(NamedTuple):
    status: int
    body: Any


def url(port: int) -> str:
    return f"http://{ADDRESS}:{port}"


# Every service uses this one account.
ACCOUNT = {
    "auth_type": "password",
    "auth_url": f"{url(KEYSTONE_PORT)}/v3",
    "username": "admin",
    "password": PASSWORD,
    "project_name": "admin",
    "user_domain_id": "default",
    "project_domain_id": "default",
}


def merged(*layers: Options) -> dict[str, dict[str, object]]:
    options: dict[str, dict[str, object]] = {}
    for layer in layers:
        for section, settings in layer.items():
            options.setdefault(section, {}).update(settings)
    return options


class PluginCloud(Cloud):
    """Nothing listens on Nova's port, unless a test puts something there."""

    def __init__(self, sandbox: Sandbox, folder: Path, options: Options) -> None:
        self._options = options
        super().__init__(sandbox, folder)
        self.environment |= {
            "OS_PLACEMENT_CONFIG_DIR": str(folder),
            "OS_KEYSTONE_CONFIG_DIR": str(folder),
        }

    def _neutron_options(self) -> Options:
        ours: Options = {
            "DEFAULT": {"agent_down_time": AGENT_DOWN_SECONDS, "send_events_interval": 1},
            "nova": {"endpoint": f"{url(NOVA_PORT)}/v2.1"},
            "placement": {"endpoint": url(PLACEMENT_PORT), "token": "admin"},
            "ml2_type_vlan": {"network_vlan_ranges": VLAN_RANGES},
            "oslo_messaging_notifications": {"driver": "log"},
        }
        layers = (super()._neutron_options(), ours, self._options)
        options = merged(*layers)
        plugins = ",".join(str(layer["DEFAULT"]["service_plugins"]) for layer in (layers[0], layers[-1]))
        options["DEFAULT"]["service_plugins"] = ",".join(dict.fromkeys(plugins.split(",")))
        return options

    def boot(self) -> None:
        super().boot()
        self.start_periodic_workers()
        config = self.folder / "placement.conf"
        write_ini(
            config,
            {"api": {"auth_strategy": "noauth2"}, "placement_database": self._new_database("placement")},
        )
        self.run("placement-manage", "--config-file", config, "db", "sync")
        self.start_placement()

    def start_periodic_workers(self) -> None:
        self._launch("periodic", "neutron-periodic-workers", "--config-file", self.folder / "neutron.conf")

    def start_placement(self) -> None:
        self._serve("placement", "placement.wsgi.api", PLACEMENT_PORT)

    def add_keystone(self) -> None:
        """Keystone, and a second Neutron API that asks for its tokens."""
        config = self.folder / "keystone.conf"
        keys = {"key_repository": self.folder / "fernet-keys"}
        write_ini(
            config,
            {
                "database": self._new_database("keystone"),
                "fernet_tokens": keys,
                "fernet_receipts": keys,
                "identity": {"password_hash_rounds": 4},
                "token": {"expiration": 86400},
            },
        )
        manage = ("keystone-manage", "--config-file", config)
        self.run(*manage, "db_sync")
        self.run(*manage, "fernet_setup", "--keystone-user=root", "--keystone-group=root")
        endpoints = (f"--bootstrap-{kind}-url={ACCOUNT['auth_url']}" for kind in ("public", "internal"))
        self.run(
            *manage, "bootstrap", f"--bootstrap-password={PASSWORD}", "--bootstrap-region-id=lab", *endpoints
        )
        # The account's project becomes the one that the API without tokens is told of.
        self.sql(
            "use keystone; set foreign_key_checks = 0;"
            "set @old = (select id from project where name = 'admin');"
            f"update project set id = '{PROJECT}' where id = @old;"
            f"update assignment set target_id = '{PROJECT}' where target_id = @old;"
        )
        write_ini(
            self.folder / "with-keystone.conf",
            {"DEFAULT": {"auth_strategy": "keystone"}, "keystone_authtoken": ACCOUNT},
        )
        self._serve("keystone", "keystone.wsgi.api", KEYSTONE_PORT)
        files = "OS_NEUTRON_CONFIG_FILES=neutron.conf;with-keystone.conf"
        self._serve("second-api", "neutron.wsgi.api", SECOND_API_PORT, "--env", files)

        self._log_in()
        self._add_endpoint("network", url(SECOND_API_PORT))
        # Neutron loads its policy for the first request that needs it, and refuses those that come meanwhile.
        self.request(SECOND_API_PORT, "GET", "/v2.0/edge-sites", None, self._token)

    @property
    def _token(self) -> dict[str, str]:
        return {"X-Auth-Token": self.admin_token}

    def _log_in(self) -> None:
        user = {"name": "admin", "password": PASSWORD, "domain": {"id": "default"}}
        scope = {"project": {"id": PROJECT}}
        login = {"auth": {"identity": {"methods": ["password"], "password": {"user": user}}, "scope": scope}}
        with self._exchange(KEYSTONE_PORT, "POST", "/v3/auth/tokens", login, {}) as response:
            self.admin_token = response.headers["X-Subject-Token"]

    def _keystone(self, method: str, path: str, body: object = None) -> Any:
        return self.request(KEYSTONE_PORT, method, f"/v3{path}", body, self._token).body

    def _add_endpoint(self, kind: str, address: str) -> None:
        service = self._keystone("POST", "/services", {"service": {"type": kind}})["service"]
        endpoint = {"interface": "public", "region_id": "lab", "url": address, "service_id": service["id"]}
        self._keystone("POST", "/endpoints", {"endpoint": endpoint})

    def _new_database(self, name: str) -> dict[str, str]:
        self.sql(f"create database {name}")
        return {"connection": f"mysql+pymysql://root@localhost/{name}?unix_socket={self.folder}/db.sock"}

    def _serve(self, service: str, module: str, port: int, *options: str) -> None:
        application = ("--module", f"{module}:application", "--http-socket", f":{port}")
        common = ("--threads", 4, "--need-app", "--buffer-size", 16384, "--add-header", "Connection: close")
        self._launch(service, "uwsgi", *application, *common, *options)
        self._await(service, lambda: self._accepts(port) and self._answers(port))

    def _answers(self, port: int) -> bool:
        with self._exchange(port, "GET", "/", None, {}) as response:
            return bool(response.status)

    @contextlib.contextmanager
    def _exchange(
        self, port: int, method: str, path: str, body: object, headers: Mapping[str, str]
    ) -> Iterator[http.client.HTTPResponse]:
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=120)) as connection:
            with self.entered():
                connection.connect()
            kinds = {"Content-Type": "application/json", "Accept": "application/json"}
            content = body if body is None or isinstance(body, bytes) else json.dumps(body)
            connection.request(method, path, content, {**kinds, **headers})
            yield connection.getresponse()

    def request(
        self, port: int, method: str, path: str, body: object = None, headers: Mapping[str, str] = {}
    ) -> Reply:
        with self._exchange(port, method, path, body, headers) as response:
            return Reply(response.status, json.loads(response.read() or "null"))

    def neutron(self, method: str, path: str, body: object = None, headers: Mapping[str, str] = {}) -> Reply:
        """As `api`, but an error is a reply like any other."""
        return self.request(API_PORT, method, f"/v2.0{path}", body, headers)

    def placement(self, method: str, path: str, body: object = None) -> Reply:
        headers = {"X-Auth-Token": "admin", "OpenStack-API-Version": "placement 1.36"}
        return self.request(PLACEMENT_PORT, method, path, body, headers)


class PluginLab(Lab):
    def add_plugin_cloud(self, options: Options = PLUGIN) -> PluginCloud:
        """`options` go into neutron.conf, over the lab's own, but for service_plugins, which are added."""
        cloud = self.cloud = PluginCloud(self._sandbox, self.folder / "cloud", options)
        self._join_management(cloud, 0)
        cloud.boot()
        return cloud
