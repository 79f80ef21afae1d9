"""The lab's cloud with real Nova: Keystone, Glance, and Nova's API, metadata API, conductor and scheduler."""

import http.client
import os
import re
import sys
from pathlib import Path
from typing import Any

from dpagent.common.errors import Failure
from dpagent.lab.cloud import ADDRESS, TRANSPORT_URL
from dpagent.lab.daemon import write_ini
from dpagent.lab.lab import Lab
from dpagent.lab.plugin_cloud import (
    ACCOUNT,
    NOVA_PORT,
    PLACEMENT_PORT,
    PLUGIN,
    Options,
    PluginCloud,
    merged,
    url,
)
from dpagent.lab.sandbox import Sandbox

GLANCE_PORT, METADATA_PORT = 9292, 8775
METADATA_SECRET = "lab-only"
FLAVOR = "tiny"
MEMORY_MIB = 160
# What an agent needs to serve this cloud's metadata.
METADATA_OPTIONS = {"nova_metadata_host": ADDRESS, "metadata_proxy_shared_secret": METADATA_SECRET}

_NEUTRON: Options = {
    "DEFAULT": {
        "service_plugins": f"{PLUGIN['DEFAULT']['service_plugins']},placement",
        "notify_nova_on_port_status_changes": True,
        "notify_nova_on_port_data_changes": True,
        "agent_down_time": 75,
    },
}
# For Nova's services on every machine.
NOVA_OPTIONS: Options = {
    "DEFAULT": {"transport_url": TRANSPORT_URL, "use_stderr": True},
    "keystone_authtoken": ACCOUNT,
    "service_user": ACCOUNT | {"send_service_user_token": True},
    "neutron": ACCOUNT | {"service_metadata_proxy": True, "metadata_proxy_shared_secret": METADATA_SECRET},
    "placement": {"auth_type": "admin_token", "token": "admin", "endpoint": url(PLACEMENT_PORT)},
    "vnc": {"enabled": False},
    # A kernel looks to Nova like a broken disk.
    "workarounds": {"disable_deep_image_inspection": True},
}


def nova_venv() -> Path:
    venv = Path(os.environ.get("DPAGENT_NOVA_VENV") or f"{sys.prefix}-nova")
    if not (venv / "bin/nova-compute").exists() or not (venv / "guest/kernel").exists():
        raise Failure(
            f"the lab needs libvirt, and Nova and a guest in {str(venv)!r} (or $DPAGENT_NOVA_VENV); "
            "'sudo tools/demo --nova' installs them"
        )
    return venv


class NovaCloud(PluginCloud):
    def __init__(self, sandbox: Sandbox, folder: Path) -> None:
        self.nova_venv = nova_venv()
        super().__init__(sandbox, folder, merged(PLUGIN, _NEUTRON))
        self.environment |= {"OS_GLANCE_CONFIG_DIR": str(folder), "OS_NOVA_CONFIG_DIR": str(folder)}

    def _neutron_options(self) -> Options:
        options = merged(super()._neutron_options())
        options["nova"] = dict(ACCOUNT)
        return options

    def boot(self) -> None:
        super().boot()
        self.add_keystone()
        [admin] = self._keystone("GET", "/users?name=admin")["users"]
        [role] = self._keystone("GET", "/roles?name=service")["roles"]
        [project] = self._keystone("GET", "/projects?name=admin")["projects"]
        self._keystone("PUT", f"/projects/{project['id']}/users/{admin['id']}/roles/{role['id']}")
        self._add_endpoint("image", url(GLANCE_PORT))
        self._add_endpoint("compute", f"{url(NOVA_PORT)}/v2.1")
        self._log_in()
        self._boot_glance()
        self._boot_nova()

    def _serve_from_novas_venv(self, service: str, module: str, port: int) -> None:
        self._serve(service, module, port, "--virtualenv", str(self.nova_venv), "--enable-threads")

    def _boot_glance(self) -> None:
        config = self.folder / "glance-api.conf"
        write_ini(
            config,
            {
                "DEFAULT": {"enabled_backends": "files:file"},
                "database": self._new_database("glance"),
                "keystone_authtoken": ACCOUNT,
                "paste_deploy": {
                    "flavor": "keystone",
                    "config_file": self.nova_venv / "etc/glance/glance-api-paste.ini",
                },
                "glance_store": {"default_backend": "files"},
                "files": {"filesystem_store_datadir": self.folder / "images"},
                "os_glance_staging_store": {"filesystem_store_datadir": self.folder / "staging"},
                "os_glance_tasks_store": {"filesystem_store_datadir": self.folder / "tasks"},
            },
        )
        self.run(self.nova_venv / "bin/glance-manage", "--config-file", config, "db_sync")
        self._serve_from_novas_venv("glance", "glance.wsgi.api", GLANCE_PORT)
        guest = self.nova_venv / "guest"
        self.image_id = self._upload(
            bytes(1 << 20),
            "raw",
            kernel_id=self._upload((guest / "kernel").read_bytes(), "aki"),
            ramdisk_id=self._upload((guest / "initramfs").read_bytes(), "ari"),
            # On a busy host, the emulated timer fails the kernel's check.
            os_command_line="console=ttyS0 quiet no_timer_check",
        )

    def _upload(self, content: bytes, kind: str, **properties: str) -> str:
        fields = {"disk_format": kind, "container_format": "bare" if kind == "raw" else kind, **properties}
        image_id: str = self._checked(GLANCE_PORT, "POST", "/v2/images", fields)["id"]
        binary = {"Content-Type": "application/octet-stream"}
        self._checked(GLANCE_PORT, "PUT", f"/v2/images/{image_id}/file", content, binary)
        return image_id

    def _boot_nova(self) -> None:
        config, programs = self.folder / "nova.conf", self.nova_venv / "bin"
        own: Options = {
            "DEFAULT": {"state_path": self.folder},
            "api_database": self._new_database("nova_api"),
            "database": self._new_database("nova"),
            "conductor": {"workers": 1},
            "scheduler": {"workers": 1, "query_placement_for_routed_network_aggregates": True},
            "oslo_concurrency": {"lock_path": self.folder / "locks"},
            "quota": {"driver": "nova.quota.NoopQuotaDriver"},
        }
        write_ini(config, merged(NOVA_OPTIONS, own))
        (self.folder / "api-paste.ini").symlink_to(self.nova_venv / "etc/nova/api-paste.ini")
        cell0 = self._new_database("nova_cell0")["connection"]
        self.manage_nova("api_db", "sync")
        self.manage_nova("cell_v2", "map_cell0", "--database_connection", cell0)
        self.manage_nova("cell_v2", "create_cell")
        self.manage_nova("db", "sync")
        for service in ("nova-conductor", "nova-scheduler"):
            self._launch(service, programs / service, "--config-file", config)
        self._serve_from_novas_venv("nova-api", "nova.wsgi.osapi_compute", NOVA_PORT)
        self._serve_from_novas_venv("nova-metadata", "nova.wsgi.metadata", METADATA_PORT)
        flavor = {"id": FLAVOR, "name": FLAVOR, "ram": MEMORY_MIB, "vcpus": 1, "disk": 1}
        self.nova("POST", "/flavors", {"flavor": flavor})

    def manage_nova(self, *arguments: str) -> None:
        self.run(self.nova_venv / "bin/nova-manage", "--config-file", self.folder / "nova.conf", *arguments)

    def _checked(
        self, port: int, method: str, path: str, body: object, headers: dict[str, str] | None = None
    ) -> Any:
        status, reply = self.request(port, method, path, body, self._token | (headers or {}))
        if status >= http.client.BAD_REQUEST:
            raise Failure(f"{method} {path}: {status} {reply}")
        return reply

    def nova(self, method: str, path: str, body: object = None) -> Any:
        return self._checked(
            NOVA_PORT, method, f"/v2.1{path}", body, {"OpenStack-API-Version": "compute 2.79"}
        )

    def events(self, port_id: str) -> list[str]:
        """All that Neutron has told Nova of a port's wiring, as `plugged` and `unplugged`."""
        return re.findall(rf"Creating event network-vif-((?:un)?plugged):{port_id}", self.log("nova-api"))


class NovaLab(Lab):
    def add_nova_cloud(self) -> NovaCloud:
        cloud = self.cloud = NovaCloud(self._sandbox, self.folder / "cloud")
        self._join_management(cloud, 0)
        cloud.boot()
        return cloud
