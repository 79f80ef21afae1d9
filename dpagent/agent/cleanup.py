"""Removing all that the agent made, and nothing else."""

import asyncio
import contextlib
import queue
from collections.abc import Iterator

from dpagent.agent import control, state
from dpagent.agent.config.files import Configuration
from dpagent.agent.config.settings import read_switch_settings
from dpagent.common.errors import Failure, explain
from dpagent.dhcp.dnsmasq import Dnsmasq, segments_on_host
from dpagent.ovs import conntrack, messages
from dpagent.ovs.bridge import Bridge
from dpagent.ovs.flow import Role
from dpagent.ovs.inventory import Inventory
from dpagent.ovs.ovsdb import Ovsdb
from dpagent.ovs.rows import DeleteBridge, DeletePort, Update
from dpagent.ovs.wiring import SwitchSettings, Wiring
from dpagent.privileged import context
from dpagent.privileged.dhcp import FOLDER, namespace_name
from dpagent.sources.cache import cache_path, cloud_cache_path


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
    with contextlib.suppress(OSError):
        (state_path / FOLDER).rmdir()
    caches = [path for path in (cache_path(state_path), cloud_cache_path(state_path)) if path.exists()]
    removed += [f"saved model {path}" for path in caches]
    for path in (*caches, control.socket_path(state_path), state.lock_path(state_path)):
        path.unlink(missing_ok=True)
    return removed


def _clean_switch(switch: SwitchSettings) -> Iterator[str]:
    updates: queue.SimpleQueue[Update | None] = queue.SimpleQueue()
    ovsdb = Ovsdb(switch.ovsdb_connection, updates.put)
    inventory = Inventory(switch.integration_bridge)
    inventory.apply(next(filter(None, iter(updates.get, False))))
    zones = set(inventory.zone_owners())

    in_other_use = set()
    for name in (switch.integration_bridge, switch.tunnel_bridge):
        if name in inventory.bridges:
            bridge = asyncio.run(_empty(name, switch, zones if name == switch.integration_bridge else set()))
            if bridge.flow_mods_sent:
                yield f"{bridge.flow_mods_sent} flows of {name}"
            if bridge.foreign:
                in_other_use.add(name)
    writes = Wiring(switch, inventory).plan_removal(in_other_use)
    ovsdb.write(writes)
    yield from (f"port {write.interface.name}" for write in writes if isinstance(write, DeletePort))
    yield from (f"bridge {write.bridge.name}" for write in writes if isinstance(write, DeleteBridge))


async def _empty(name: str, switch: SwitchSettings, zones: set[int]) -> Bridge:
    bridge = Bridge(name, Role.TUNNEL, switch.rundir, wake=lambda seconds: None)
    try:
        await bridge.sync(messages.HIDE_FIRST_FRAGMENTS + b"".join(map(messages.flush_zone, zones)))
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
