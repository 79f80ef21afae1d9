"""Checking that a host has what the agent needs. It changes nothing, and needs no running agent."""

import multiprocessing
import os
import pwd
import re
import shlex
import shutil
import subprocess
from collections.abc import Callable, Iterator
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import TypeVar

from dpagent.agent.components.underlay import device_with, underlay_warnings
from dpagent.agent.config.files import Configuration
from dpagent.agent.config.settings import Settings
from dpagent.agent.findings import FAILED, OK, WARNING, Finding
from dpagent.agent.ovsdb_listener import reachable_connection
from dpagent.agent.takeover import preflight
from dpagent.common.errors import Failure, explain
from dpagent.common.programs import SEARCH_PATH
from dpagent.extensions.registry import model_parser
from dpagent.model.locality import Locality, Uplink
from dpagent.model.resources import Model
from dpagent.model.store import difference
from dpagent.model.view import HostView
from dpagent.ovs import appctl
from dpagent.ovs.inventory import Inventory
from dpagent.ovs.ovsdb import read_once
from dpagent.ovs.wiring import Wiring
from dpagent.privileged import ha
from dpagent.sources.model_files import load_model

_OLDEST = {"Open vSwitch": (3, 0), "dnsmasq": (2, 86), "Linux": (5, 5)}
_SECONDS = 10
_T = TypeVar("_T")


def examine(config: Configuration, settings: Settings) -> Iterator[Finding]:
    yield from _programs(settings)
    yield from _privileges(config, settings)
    inventory, remote = Inventory(settings.switch.integration_bridge), reachable_connection(settings.switch)
    try:
        inventory.apply(_in_time(lambda: read_once(remote)[1]))
    except Failure as error:
        yield Finding("ovsdb-server", FAILED, str(error))
    else:
        yield Finding("ovsdb-server", OK, f"it answers at {remote}")
        yield from _switch(settings)
        yield from _mappings(settings, inventory)
    yield from _model_and_mtus(settings, inventory)
    yield from preflight.examine(config, settings, inventory)


def _in_time(ask: Callable[[], _T]) -> _T:
    """python-ovs would wait for ever for a frozen daemon."""
    try:
        return ThreadPool(1).apply_async(ask).get(_SECONDS)
    except multiprocessing.TimeoutError:
        raise Failure(f"it has not answered for {_SECONDS} seconds, so it is frozen or overloaded") from None


def _version(check: str, name: str, text: str) -> Finding:
    found = re.search(r"(\d+)\.(\d+)\S*", text)
    if not found:
        return Finding(check, WARNING, f"its version can't be read from {text[:60]!r}")
    if (int(found[1]), int(found[2])) < _OLDEST[name]:
        return Finding(
            check, FAILED, "{} {} is too old; install {}.{} or newer".format(name, found[0], *_OLDEST[name])
        )
    return Finding(check, OK, f"{name} {found[0]}")


def _programs(settings: Settings) -> Iterator[Finding]:
    needs = [("ovs-ofctl", "openvswitch-common", WARNING)]
    needs += (
        [("dnsmasq", "dnsmasq-base", FAILED), ("setpriv", "util-linux", FAILED)]
        if settings.serves_dhcp
        else []
    )
    needs += [("nft", "nftables", FAILED), ("radvd", "radvd", WARNING)] if settings.routing else []
    needs += [(name, name, WARNING) for name in ha.PROGRAM_NAMES if settings.routing]
    if settings.neutron and settings.neutron.asks_for_hybrid_plugs:
        needs.append(("iptables", "iptables", FAILED))
    for name, package, severity in needs:
        if not (path := shutil.which(name, path=SEARCH_PATH)):
            yield Finding(name, severity, f"it is not installed; install the package {package}")
        elif name in _OLDEST:
            yield _version(
                name,
                name,
                subprocess.run([path, "--version"], capture_output=True, text=True, check=False).stdout,
            )
        else:
            yield Finding(name, OK, path)
    if settings.routing:
        yield _version("kernel", "Linux", os.uname().release)


def _privileges(config: Configuration, settings: Settings) -> Iterator[Finding]:
    name = config.raw("DEFAULT", "daemon_user")
    try:
        is_root = pwd.getpwnam(name).pw_uid == 0
        yield Finding(
            "daemon_user", FAILED if is_root else OK, f"{name!r} is root; name another" if is_root else name
        )
    except KeyError:
        yield Finding(
            "daemon_user", FAILED, f"{name!r} does not exist; create that user, or run 'dpagent install'"
        )
    nearest = next(path for path in (settings.state_path, *settings.state_path.parents) if path.exists())
    is_usable = nearest.is_dir() and os.access(nearest, os.W_OK)
    yield Finding(
        "state_path",
        OK if is_usable else FAILED,
        str(settings.state_path) if is_usable else f"this user can't write to {nearest}",
    )
    if os.geteuid() == 0:
        yield Finding("privileges", OK, "root needs no helper set-up")
        return
    helper = shlex.split(config.raw("agent", "root_helper"))
    if not helper or not shutil.which(helper[0]):
        yield Finding(
            "privileges",
            FAILED,
            f"root_helper {shlex.join(helper)!r} is not a command; run 'dpagent install'",
        )
    elif Path(helper[0]).name == "sudo":
        allowed = subprocess.run(
            [helper[0], "-n", "-l"], capture_output=True, text=True, timeout=_SECONDS, check=False
        ).stdout
        is_allowed = "dpagent-rootwrap" in allowed or "NOPASSWD: ALL" in allowed
        detail = (
            "sudo allows the helper"
            if is_allowed
            else "sudo does not let this user start the helper; run 'dpagent install'"
        )
        yield Finding("privileges", OK if is_allowed else FAILED, detail)


def _switch(settings: Settings) -> Iterator[Finding]:
    switch = settings.switch

    def ask_version() -> str:
        with appctl.connected(switch.rundir, None) as run:
            return run("version")

    try:
        yield _version("ovs-vswitchd", "Open vSwitch", _in_time(ask_version))
    except (Failure, OSError) as error:
        yield Finding("ovs-vswitchd", FAILED, f"{explain(error)}; start it")
    if switch.datapath_type == "system":
        is_loaded = Path("/sys/module/openvswitch").exists()
        detail = (
            "the kernel's"
            if is_loaded
            else (
                "the openvswitch module is not loaded; run 'modprobe openvswitch', "
                "or use datapath_type = netdev"
            )
        )
        yield Finding("datapath", OK if is_loaded else FAILED, detail)


def _mappings(settings: Settings, inventory: Inventory) -> Iterator[Finding]:
    wiring = Wiring(settings.switch, inventory)
    for physnet, uplink in wiring.physnets().items():
        bridge = settings.switch.bridge_mappings[physnet]
        if uplink.problem:
            yield Finding(
                f"physnet {physnet}", FAILED, f"{uplink.problem}; mend the bridge or bridge_mappings"
            )
        elif nics := _nics(inventory, bridge):
            yield Finding(f"physnet {physnet}", OK, f"bridge {bridge} has {', '.join(nics)}")
        else:
            yield Finding(
                f"physnet {physnet}",
                WARNING,
                f"bridge {bridge} has no NIC; add one with 'ovs-vsctl add-port'",
            )
    for kind, uplink in wiring.tunnels().items():
        if uplink.problem:
            yield Finding(f"tunnel {kind}", FAILED, uplink.problem)


def _nics(inventory: Inventory, bridge: str) -> list[str]:
    rows = (row for row in inventory.interfaces.values() if row.bridge == bridge and row.valid_ofport)
    return sorted(row.name for row in rows if row.type not in ("patch", "internal"))


def _model_and_mtus(settings: Settings, inventory: Inventory) -> Iterator[Finding]:
    switch, model = settings.switch, Model()
    if switch.tunnel_types and switch.local_ip:
        device = device_with(switch.local_ip)
        detail = (
            "{} is on {}, whose MTU is {}".format(switch.local_ip, *device)
            if device
            else f"{switch.local_ip} is on no device; add it, or mend local_ip"
        )
        yield Finding("local_ip", OK if device else FAILED, detail)
    if settings.model_file:
        try:
            model = load_model(
                settings.model_file, model_parser(under_neutron=settings.neutron is not None)
            ).model
            yield Finding("model", OK, str(settings.model_file))
        except Failure as error:
            yield Finding(
                "model", FAILED, f"{str(error).splitlines()[0]} ('dpagent check' lists every fault)"
            )
    view = HostView(
        Locality(settings.host, switch.local_ip, tunnels=dict.fromkeys(switch.tunnel_types, Uplink()))
    )
    view.apply(difference(Model(), model))
    yield from (Finding("underlay", FAILED, text) for text in underlay_warnings(view, reports_absence=False))
    for network in model.networks.values():
        bridges = (switch.bridge_mappings.get(segment.physical_network or "") for segment in network.segments)
        for nic in (nic for bridge in filter(None, bridges) for nic in _nics(inventory, bridge)):
            if (path := Path("/sys/class/net", nic, "mtu")).exists() and (
                mtu := int(path.read_text())
            ) < network.mtu:
                yield Finding(
                    "MTU",
                    FAILED,
                    f"network {network.id} has the mtu {network.mtu}, "
                    f"but {nic} has {mtu}; lower the one or raise the other",
                )
