"""Removing all that the agent made, and nothing else."""

import asyncio
import contextlib
import shutil
from collections.abc import Iterator

from dpagent.agent import control, state
from dpagent.agent.config.files import Configuration
from dpagent.agent.config.settings import read_switch_settings
from dpagent.common.errors import Failure, explain
from dpagent.dhcp.dnsmasq import Dnsmasq, segments_on_host
from dpagent.extensions.agent_api import STATE_FOLDER
from dpagent.l3.namespace import Namespace, routers_on_host
from dpagent.l3.render import RouterSettings
from dpagent.ovs import conntrack, messages
from dpagent.ovs.bridge import Bridge
from dpagent.ovs.flow import Role
from dpagent.ovs.inventory import Inventory
from dpagent.ovs.ovsdb import read_once
from dpagent.ovs.pipeline.compiler import BASE, base_flows
from dpagent.ovs.rows import DeleteBridge, DeletePort
from dpagent.ovs.wiring import SwitchSettings, Wiring, allows_openflow
from dpagent.privileged import context, router
from dpagent.privileged.dhcp import FOLDER, namespace_name
from dpagent.sources.cache import cache_path, cloud_cache_path, extensions_cache_path


def cleanup(config: Configuration) -> list[str]:
    """Returns what was removed."""
    switch = read_switch_settings(config)
    config.raise_if_wrong()
    state_path = config.state_path
    state.lock(state_path)
    context.start_helper(config.raw("agent", "root_helper"), config.arguments)
    removed = list(_clean_switch(switch))
    for segment_id in sorted(segments_on_host(state_path)):
        Dnsmasq(segment_id, state_path).remove()
        removed.append(f"namespace {namespace_name(segment_id)}")
    for router_id in sorted(routers_on_host(state_path)):
        Namespace(router_id, state_path, RouterSettings()).remove()
        removed.append(f"namespace {router.namespace_name(router_id)}")
    for folder in (FOLDER, router.FOLDER):
        with contextlib.suppress(OSError):
            (state_path / folder).rmdir()
    if (state_path / STATE_FOLDER).is_dir():
        shutil.rmtree(state_path / STATE_FOLDER)
        removed.append(f"extensions' state {state_path / STATE_FOLDER}")
    paths = (path_in(state_path) for path_in in (cache_path, cloud_cache_path, extensions_cache_path))
    caches = [path for path in paths if path.exists()]
    removed += [f"saved model {path}" for path in caches]
    for path in (*caches, control.socket_path(state_path), state.lock_path(state_path)):
        path.unlink(missing_ok=True)
    return removed


def _clean_switch(switch: SwitchSettings) -> Iterator[str]:
    ovsdb, rows = read_once(switch.ovsdb_connection)
    inventory = Inventory(switch.integration_bridge)
    inventory.apply(rows)
    zones = set(inventory.zone_owners())

    in_other_use = set()
    wiring = Wiring(switch, inventory)
    for name, role in ({switch.tunnel_bridge: Role.TUNNEL} | wiring.bridges_to_program()).items():
        if name in inventory.bridges and (role is not Role.PHYSICAL or _is_patched(name, inventory)):
            bridge = asyncio.run(_empty(name, role, switch, zones if role is Role.INTEGRATION else set()))
            if bridge.flow_mods_sent:
                yield f"{bridge.flow_mods_sent} flows of {name}"
            if bridge.foreign:
                in_other_use.add(name)
    writes = wiring.plan_removal(in_other_use)
    ovsdb.write(writes)
    yield from (f"port {write.interface.name}" for write in writes if isinstance(write, DeletePort))
    yield from (f"bridge {write.bridge.name}" for write in writes if isinstance(write, DeleteBridge))


def _is_patched(bridge: str, inventory: Inventory) -> bool:
    has_patch = any(inventory.interfaces[name].bridge == bridge for name in inventory.made_by_us)
    return has_patch and allows_openflow(inventory.bridges[bridge])


async def _empty(name: str, role: Role, switch: SwitchSettings, zones: set[int]) -> Bridge:
    bridge = Bridge(name, role, switch.rundir, wake=lambda seconds: None)
    undoing = messages.HIDE_FIRST_FRAGMENTS if role is Role.INTEGRATION else b""
    if role is Role.PHYSICAL:
        # It may carry the host's own traffic.
        bridge.flows.set(BASE, base_flows(role, ()))
    try:
        await bridge.sync(undoing + b"".join(map(messages.flush_zone, zones)))
        if zones:
            # If they could not be set, there are none to remove.
            with contextlib.suppress(Failure, OSError):
                pid = (await bridge.connect()).switch_pid
                conntrack.set_limits(switch.rundir, pid, switch.datapath_type, 0, set(), zones)
    except ConnectionError as error:
        raise Failure(f"bridge {name}: {explain(error)}; start ovs-vswitchd and try again") from None
    finally:
        bridge.close()
    return bridge
