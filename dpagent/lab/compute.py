"""libvirt and nova-compute on a lab host, and the guests that they run under QEMU."""

import os
import shlex
import signal
import subprocess
import uuid
from typing import Any

from dpagent.common.errors import Failure
from dpagent.common.programs import SEARCH_PATH
from dpagent.lab.daemon import write_ini
from dpagent.lab.host import Host
from dpagent.lab.nova_cloud import FLAVOR, MEMORY_MIB, NOVA_OPTIONS, NovaCloud
from dpagent.lab.plugin_cloud import Options, merged
from dpagent.lab.waiting import wait_for

_SECONDS = 240
# Nova needs one path on every host, and each host has a /run of its own.
_STATE = "/run/nova"
_LIBVIRT_SETTINGS = 'listen_tls = 0\nlisten_tcp = 1\nauth_tcp = "none"\n'
_QEMU_SETTINGS = """\
user = "root"
group = "root"
security_driver = "none"
stdio_handler = "file"
cgroup_controllers = []
namespaces = []
"""
# Before 9.0, an emulating QEMU loses a migrating guest's writes if its memory is a multiple of 256 KiB.
# libvirt allows only whole MiB, so this adds 8 KiB behind its back.
_MEMORY = MEMORY_MIB << 20
_QEMU = f"""\
#!/bin/bash
# It also crashes when a vhost-user card signals by MSI-X.
[[ $* != *vhost-user* ]] || set -- "$@" -global virtio-net-pci.vectors=0
exec /usr/bin/qemu-system-x86_64 "${{@/:{_MEMORY}/:{_MEMORY + 8192}}}" -m {_MEMORY + 8192}B
"""
# The userspace switch makes a new tap promiscuous with stale flags, which can undo libvirt's "up".
_RAISING_TAPS = r"""ip -oneline monitor link |
sed -un 's/^[0-9]*: \(tap[^:@]*\): <BROADCAST,MULTICAST,PROMISC>.*/link set \1 up/p' | ip -force -batch -"""
# Neutron has os-vif make the tap only on the kernel's datapath. This has it do so on any.
_CREATING_TAPS = """\
from nova.cmd import compute
from nova.network import os_vif_util
convert = os_vif_util.nova_to_osvif_vif
def convert_with_a_tap(vif):
    vif["details"]["ovs_create_tap"] = not vif.is_hybrid_plug_enabled()
    return convert(vif)
os_vif_util.nova_to_osvif_vif = convert_with_a_tap
compute.main()
"""


class Libvirt:
    def __init__(self, host: Host) -> None:
        self.host = host
        self._processes: dict[str, subprocess.Popen[str]] = {}
        # Under the userspace datapath, the host's own stack hears each tap too.
        host.sysctl("ipv6/conf/default/disable_ipv6", 1)
        host.sysctl("ipv4/conf/default/arp_ignore", 1)
        self._launch("taps", "sh", "-c", _RAISING_TAPS)
        self._start_libvirt()

    def _launch(self, name: str, *command: object) -> None:
        with (self.host.folder / f"{name}.log").open("a") as log:
            self._processes[name] = self.host.spawn(*command, output=log)

    def log(self, name: str = "nova-compute") -> str:
        return (self.host.folder / f"{name}.log").read_text()

    def _start_libvirt(self) -> None:
        host, etc = self.host, self.host.folder / "etc"
        files = {
            "passwd": "root:x:0:0::/:/bin/sh\nlibvirt-qemu:x:64055:64055::/:/bin/false\n",
            "group": "root:x:0:\nlibvirt-qemu:x:64055:\n",
            "hosts": f"{host.management_address} {host.name}\n",
            "libvirt/qemu-system-x86_64": _QEMU,
            "libvirt/qemu.conf": _QEMU_SETTINGS,
            "libvirt/libvirtd.conf": f'{_LIBVIRT_SETTINGS}host_uuid = "{uuid.uuid4()}"\n',
        }
        (etc / "libvirt").mkdir(parents=True)
        for name, text in files.items():
            (etc / name).write_text(text)
        (etc / "libvirt/qemu-system-x86_64").chmod(0o755)
        script = [
            shlex.join(["hostname", host.name]),
            *(f"mount -t tmpfs tmpfs /var/{name}" for name in ("cache", "lib", "log")),
            shlex.join(["mount", "--bind", str(etc), "/etc"]),
            # The shell stays, to reap each QEMU that libvirtd has probed.
            "{ PATH=/etc/libvirt:$PATH libvirtd --listen & wait; }",
        ]
        namespaces = ("--mount", "--uts", "--pid", "--fork", "--mount-proc", "--kill-child")
        self._launch("libvirtd", "unshare", *namespaces, "sh", "-c", " && ".join(script))

    def stop(self, *names: str) -> None:
        """Each was started in a process group of its own."""
        for name in names or list(self._processes):
            process = self._processes.pop(name)
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()


class Compute(Libvirt):
    def __init__(
        self, host: Host, cloud: NovaCloud, *, creates_taps: bool = False, options: Options | None = None
    ) -> None:
        """`options` go into nova.conf, over the lab's own."""
        super().__init__(host)
        self._cloud = cloud
        self._creates_taps = creates_taps
        self._options = options or {}
        host.run("mkdir", "-p", f"{_STATE}/instances")
        self.start_nova()

    def start_nova(self) -> None:
        host, venv = self.host, self._cloud.nova_venv
        config, helper = host.folder / "nova.conf", {"helper_command": venv / "bin/privsep-helper"}
        own: Options = {
            "DEFAULT": {
                "host": host.name,
                "my_ip": host.management_address,
                "state_path": _STATE,
                "compute_driver": "libvirt.LibvirtDriver",
                "shutdown_timeout": 1,
                "vif_plugging_timeout": 60,
                "reserved_host_memory_mb": 0,
                "initial_disk_allocation_ratio": 100,
            },
            "libvirt": {
                "virt_type": "qemu",
                "cpu_mode": "none",
                "connection_uri": f"qemu+tcp://{host.management_address}/system",
                "live_migration_scheme": "tcp",
                "live_migration_inbound_addr": host.management_address,
            },
            "oslo_concurrency": {"lock_path": f"{_STATE}/locks"},
            "nova_sys_admin": helper,
            "vif_plug_ovs_privileged": helper,
        }
        write_ini(config, merged(NOVA_OPTIONS, own, self._options))
        program = ["-c", _CREATING_TAPS] if self._creates_taps else [venv / "bin/nova-compute"]
        python = ("env", f"PATH={venv}/bin:{SEARCH_PATH}", venv / "bin/python")
        self._launch("nova-compute", *python, *program, "--config-file", config)

    def await_registration(self) -> None:
        def has_resources() -> bool:
            for name, process in self._processes.items():
                if process.poll() is not None:
                    raise Failure(f"{name} on {self.host.name} ended:\n{self.log(name)[-3000:]}")
            found = self._cloud.placement(
                "GET", f"/resource_providers?name={self.host.name}&resources=VCPU:1"
            )
            return bool(found.body["resource_providers"])

        wait_for(f"nova-compute on {self.host.name}", has_resources, _SECONDS, pause=0.5)


def register(cloud: NovaCloud, *computes: Compute) -> None:
    for compute in computes:
        compute.await_registration()
    cloud.manage_nova("cell_v2", "discover_hosts")


class Server:
    """One of Nova's. Each method returns once Nova has finished."""

    def __init__(self, cloud: NovaCloud, name: str, port_id: str, host: Host | None = None) -> None:
        self.name = name
        self._cloud = cloud
        fields = {
            "name": name,
            "imageRef": cloud.image_id,
            "flavorRef": FLAVOR,
            "networks": [{"port": port_id}],
        }
        created = cloud.nova("POST", "/servers", {"server": fields | ({"host": host.name} if host else {})})
        self.id: str = created["server"]["id"]
        self._await("ACTIVE")

    def _fields(self) -> dict[str, Any]:
        fields: dict[str, Any] = self._cloud.nova("GET", f"/servers/{self.id}")["server"]
        return fields

    @property
    def host_name(self) -> str:
        return str(self._fields()["OS-EXT-SRV-ATTR:host"])

    def _await(self, status: str) -> None:
        def is_settled() -> bool:
            fields = self._fields()
            if fields["status"] == "ERROR":
                raise Failure(f"server {self.name} is in ERROR: {fields.get('fault', {}).get('message')}")
            return fields["status"] == status and not fields["OS-EXT-STS:task_state"]

        wait_for(f"server {self.name} to be {status}", is_settled, _SECONDS, pause=0.5)

    def act(self, action: str, status: str = "ACTIVE", **arguments: object) -> None:
        self._cloud.nova("POST", f"/servers/{self.id}/action", {action: arguments or None})
        self._await(status)

    def migrate(self, target: Host) -> bool:
        """Says whether it got there: a migration that fails leaves it ACTIVE where it was."""
        self.act("os-migrateLive", host=target.name, block_migration=True)

        def has_ended() -> bool:
            migrations = self._cloud.nova("GET", f"/os-migrations?instance_uuid={self.id}")["migrations"]
            return all(each["status"] in ("completed", "error", "failed") for each in migrations)

        wait_for(f"the migration of {self.name}", has_ended, _SECONDS, pause=0.5)
        return self.host_name == target.name

    def attach(self, port_id: str) -> None:
        self._cloud.nova(
            "POST", f"/servers/{self.id}/os-interface", {"interfaceAttachment": {"port_id": port_id}}
        )

    def detach(self, port_id: str) -> None:
        self._cloud.nova("DELETE", f"/servers/{self.id}/os-interface/{port_id}")
        wait_for(
            f"port {port_id} to be free",
            lambda: not self._cloud.api("GET", f"/ports/{port_id}")["port"]["device_id"],
            _SECONDS,
            pause=0.5,
        )

    def delete(self) -> None:
        self._cloud.nova("DELETE", f"/servers/{self.id}")
        wait_for(
            f"server {self.name} to go",
            lambda: all(each["id"] != self.id for each in self._cloud.nova("GET", "/servers")["servers"]),
            _SECONDS,
            pause=0.5,
        )
