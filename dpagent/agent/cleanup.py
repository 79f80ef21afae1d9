"""Removing all that the agent made, and nothing else."""

import asyncio
import contextlib
import shutil
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from dpagent.agent import control, state
from dpagent.agent.config.files import Configuration
from dpagent.agent.config.settings import FirewallDriver, read_firewall_driver, read_switch_settings
from dpagent.agent.ovsdb_listener import reachable_connection
from dpagent.agent.takeover.other_agents import SwitchLock
from dpagent.common.errors import Failure, explain
from dpagent.extensions.agent_api import STATE_FOLDER
from dpagent.features.compute import BASE
from dpagent.host.namespace import Namespace, ids_on_host
from dpagent.ovs import conntrack, direct, messages, queues
from dpagent.ovs.bridge import Bridge
from dpagent.ovs.flow import Role
from dpagent.ovs.inventory import Inventory
from dpagent.ovs.ovsdb import read_once
from dpagent.ovs.pipeline import forwarding
from dpagent.ovs.rows import DeleteBridge, DeletePort
from dpagent.ovs.settings import SwitchSettings
from dpagent.ovs.wiring import Wiring, allows_openflow
from dpagent.privileged import context, hybrid, namespaces
from dpagent.sources import cache

# keepalived takes a second to stop.
_NAMESPACES_AT_ONCE = 8


def cleanup(config: Configuration) -> list[str]:
    """Returns what was removed."""
    switch, driver = read_switch_settings(config), read_firewall_driver(config)
    config.raise_if_wrong()
    state_path = config.state_path
    SwitchLock(switch.rundir).take()
    state.lock(state_path)
    context.start_helper(config.raw("agent", "root_helper"), config.arguments)
    removed = list(_clean_switch(switch, driver, is_under_neutron=config.messaging_ini() is not None))
    for kind in namespaces.KINDS:
        found = [Namespace(kind, name, state_path) for name in sorted(ids_on_host(kind, state_path))]
        with ThreadPoolExecutor(_NAMESPACES_AT_ONCE) as pool:
            list(pool.map(Namespace.remove, found))
        removed += [f"namespace {each.name}" for each in found]
        with contextlib.suppress(OSError):
            (state_path / kind.folder).rmdir()
    if (state_path / STATE_FOLDER).is_dir():
        shutil.rmtree(state_path / STATE_FOLDER)
        removed.append(f"extensions' state {state_path / STATE_FOLDER}")
    copies = (
        path_in(state_path)
        for path_in in (cache.cache_path, cache.cloud_cache_path, cache.extensions_cache_path)
    )
    caches = [path for copy in copies for path in (copy, cache.changes_path(copy)) if path.exists()]
    removed += [f"saved model {path}" for path in caches]
    for folder in (cache.messaging_lock_path(state_path), state.history_path(state_path)):
        shutil.rmtree(folder, ignore_errors=True)
    for path in (
        *caches,
        cache.lease_reports_path(state_path),
        control.socket_path(state_path),
        state.lock_path(state_path),
        state.memberships_path(state_path),
    ):
        path.unlink(missing_ok=True)
    return removed


def _clean_switch(
    switch: SwitchSettings, driver: FirewallDriver | None, *, is_under_neutron: bool
) -> Iterator[str]:
    remote = reachable_connection(switch)
    ovsdb, rows = read_once(remote)
    inventory = Inventory(switch.integration_bridge)
    inventory.apply(rows)
    zones = set(inventory.zone_owners())

    if is_under_neutron:
        # Neutron's agent starts with plain switching, and filters each port only later.
        direct.park_ports(remote, guests := sorted(_guests_ports(inventory)))
        if driver is FirewallDriver.HYBRID and (devices := list(filter(hybrid.DEVICE.fullmatch, guests))):
            hybrid.close_ports(devices)
    in_other_use = set()
    wiring = Wiring(switch, inventory)
    for name, role in ({switch.tunnel_bridge: Role.TUNNEL} | wiring.bridges_to_program()).items():
        if name in inventory.bridges and (role is not Role.PHYSICAL or _is_patched(name, inventory)):
            bridge = asyncio.run(_empty(name, role, switch, zones if role is Role.INTEGRATION else set()))
            if bridge.flow_mods_sent:
                yield f"{bridge.flow_mods_sent} flows of {name}"
            if bridge.foreign:
                in_other_use.add(name)
    queues.set_queues(remote, {})
    writes = wiring.plan_removal(in_other_use)
    ovsdb.write(writes)
    yield from (f"port {write.interface.name}" for write in writes if isinstance(write, DeletePort))
    yield from (f"bridge {write.bridge.name}" for write in writes if isinstance(write, DeleteBridge))
    if switch.ovsdb_listener:
        # Not over the listener itself, which may go before it has answered.
        yield from (f"listener {target}" for target in direct.remove_listeners(switch.local_connection))


def _guests_ports(inventory: Inventory) -> set[str]:
    """None unless the agent has wired this host, or a cleanup beside Neutron's agent would cut them off."""
    if not inventory.stored_vlans:
        return set()
    plugged = {name for port_id in inventory.plugged_ids() for name in inventory.carriers(port_id)}
    return plugged - inventory.made_by_us - inventory.on_trunks


def _is_patched(bridge: str, inventory: Inventory) -> bool:
    has_patch = any(inventory.interfaces[name].bridge == bridge for name in inventory.made_by_us)
    return has_patch and allows_openflow(inventory.bridges[bridge])


async def _empty(name: str, role: Role, switch: SwitchSettings, zones: set[int]) -> Bridge:
    bridge = Bridge(name, role, switch.rundir, wake=lambda seconds: None)
    undoing = messages.HIDE_FIRST_FRAGMENTS if role is Role.INTEGRATION else b""
    if role is Role.PHYSICAL:
        # It may carry the host's own traffic.
        bridge.flows.set(BASE, forwarding.physnet_bridge())
    try:
        await bridge.sync(undoing + b"".join(map(messages.flush_zone, zones)))
        if zones:
            # If they could not be set, there are none to remove.
            with contextlib.suppress(Failure, OSError):
                pid = (await bridge.connect()).switch_pid
                conntrack.set_limits(switch.rundir, pid, switch.datapath_type, {}, zones)
    except ConnectionError as error:
        raise Failure(f"bridge {name}: {explain(error)}; start ovs-vswitchd and try again") from None
    finally:
        bridge.close()
    return bridge
