"""Finding another agent that runs this host. Two would undo each other's work."""

import contextlib
import fcntl
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from dpagent.agent.config.settings import Settings
from dpagent.agent.findings import FAILED, Finding
from dpagent.common.errors import Failure
from dpagent.common.files import opened
from dpagent.common.names import DHCP_BINARY, L3_BINARY, OVS_BINARY
from dpagent.ovs.endpoints import Endpoint, endpoint_of, is_listening
from dpagent.ovs.settings import SwitchSettings
from dpagent.privileged.takeover import running_programs

if TYPE_CHECKING:
    from dpagent.ovs.inventory import Inventory
    from dpagent.ovs.rows import ControllerRow


def replaced_binaries(settings: Settings) -> list[str]:
    jobs = ((OVS_BINARY, True), (DHCP_BINARY, settings.serves_dhcp), (L3_BINARY, settings.routing))
    return [binary for binary, is_ours in jobs if is_ours]


def live_agent(binary: str, evidence: str) -> Finding:
    return Finding(binary, FAILED, f"it {evidence}; stop {binary}, and disable it")


def stock_processes(settings: Settings) -> Iterator[Finding]:
    binaries = replaced_binaries(settings)
    for name, pid in running_programs():
        if name in binaries:
            binaries.remove(name)
            yield live_agent(name, f"is running, as process {pid}")


def controllers(switch: SwitchSettings, inventory: "Inventory") -> Iterator["ControllerRow"]:
    for name in (switch.integration_bridge, switch.tunnel_bridge, *switch.bridge_mappings.values()):
        if bridge := inventory.bridges.get(name):
            yield from bridge.controllers


def controller_endpoints(switch: SwitchSettings, inventory: "Inventory") -> set[Endpoint]:
    endpoints = set()
    for controller in controllers(switch, inventory):
        with contextlib.suppress(ValueError):
            endpoints.add(endpoint_of(controller.target))
    return endpoints


def listening_controllers(settings: Settings, inventory: "Inventory") -> Iterator[Finding]:
    """Blocks. It finds Neutron's OVS agent in another container too. A takeover displaces any controller."""
    for endpoint in controller_endpoints(settings.switch, inventory):
        if (settings.takeover or endpoint == settings.switch.stock_controller) and is_listening(endpoint):
            yield live_agent(OVS_BINARY, "still listens for the switch at {}:{}".format(*endpoint))


def _switch_is_taken(rundir: Path) -> str:
    return f"another dpagent is already running on the switch in {str(rundir)!r}; stop it first"


def other_dpagent(rundir: Path) -> Iterator[Finding]:
    with contextlib.suppress(OSError), opened(rundir, os.O_RDONLY) as folder:
        try:
            fcntl.flock(folder, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            yield Finding("dpagent", FAILED, _switch_is_taken(rundir))


class SwitchLock:
    """A lock on the switch's run folder, which every agent of that switch sees, from any container."""

    def __init__(self, rundir: Path) -> None:
        self._rundir = rundir
        self._descriptor: int | None = None
        # A forked helper would keep the lock for a moment after our end.
        os.register_at_fork(after_in_child=self._close)

    def take(self) -> None:
        """Call it again whenever the switch has started, since that may make the folder anew."""
        try:
            descriptor = os.open(self._rundir, os.O_RDONLY)
        except OSError:
            return
        if self._descriptor is not None and os.path.sameopenfile(descriptor, self._descriptor):
            os.close(descriptor)
            return
        self._close()
        self._descriptor = descriptor
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise Failure(_switch_is_taken(self._rundir)) from None

    def _close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None
