"""Carrier: of the physnets' NICs, of the device under the tunnels, and of the guests' taps."""

import asyncio
import fcntl
import socket
import struct
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from dpagent.agent.agent import Agent
from dpagent.agent.components.underlay import device_with
from dpagent.agent.health.base import Ages, Checker
from dpagent.agent.health.rows import Check, Result, Row
from dpagent.agent.loop import Phase
from dpagent.model.resources import Address
from dpagent.model.share import LocalPort
from dpagent.ovs import links, trunks
from dpagent.ovs.links import LinkFault, LinkStates
from dpagent.ovs.rows import InterfaceRow

# A tap may be plugged some time before its guest opens it.
_SECONDS_FOR_A_GUEST = 10
_GET_FLAGS, _UP, _LOOPBACK, _RUNNING = 0x8913, 0x1, 0x8, 0x40
_FLAGS_REQUEST = struct.Struct("16sH22x")


class _Plugged(NamedTuple):
    # By bridge.
    nics: dict[str, list[InterfaceRow]]
    has_taps: bool
    # In a hybrid plug, the switch has only a veth that leads to the tap's bridge.
    hybrid_veths: list[str]


def _has_own_tap(local: LocalPort) -> bool:
    """A subport has its parent's, and a migrating guest has a working one on only one host."""
    return not (local.port.device_owner or local.parent_id or local.port.other_hosts)


def _flags(control: socket.socket, device: str) -> int | None:
    try:
        reply = fcntl.ioctl(control, _GET_FLAGS, _FLAGS_REQUEST.pack(device.encode(), 0))
    except OSError:
        return None
    return int(_FLAGS_REQUEST.unpack(reply)[1])


def _fault_of(flags: int | None) -> LinkFault | None:
    if flags is None:
        return LinkFault.MISSING
    if not flags & _UP:
        return LinkFault.SET_DOWN
    return None if flags & _RUNNING else LinkFault.NO_CARRIER


def _is_ours(address: Address) -> bool:
    """Far cheaper than listing all devices."""
    try:
        with socket.socket(socket.AF_INET if address.version == 4 else socket.AF_INET6) as probe:
            probe.bind((str(address), 0))
    except OSError:
        return False
    return True


def carrier(nics: Sequence[InterfaceRow], faults: Mapping[str, LinkFault]) -> tuple[Result, str]:
    """A bond that still has a member is only a warning."""
    if not (down := [nic for nic in nics if nic.name in faults]):
        return Result.OK, f"there is carrier on {', '.join(nic.name for nic in nics)}"
    working = {nic.port_uuid for nic in nics if nic.name not in faults}
    words = ", ".join(f"{nic.name} {faults[nic.name]}" for nic in down)
    if all(nic.port_uuid in working for nic in down):
        return Result.WARNING, f"{words}, and the rest of the bond carries the traffic"
    return Result.FAILED, words


class Links(Checker):
    subject = "links"

    def __init__(self, agent: Agent) -> None:
        super().__init__(agent)
        self._underlay_device: str | None = None
        self._down_taps = Ages[str]()
        self._plugged = self.cached(self._read_inventory)

    async def look(self) -> list[Row]:
        agent = self.agent
        self.require_switch()
        if agent.loop.phase is Phase.AWAITING_SWITCH:
            return []
        device = await self._find_underlay()
        # Gathered before the question, so that nothing newer than the answer is taken to be up.
        plugged, states = self._plugged(), LinkStates({}, {})
        underlay_nics = plugged.nics.get(device, [])
        physnets = {
            name: plugged.nics.get(bridge, []) for name, bridge in agent.wiring.physnet_bridges().items()
        }
        if physnets or plugged.has_taps or underlay_nics:
            names = [nic.name for nics in physnets.values() for nic in nics]
            states = await asyncio.to_thread(links.read, agent.settings.switch.ovsdb_connection, names)
        with socket.socket(type=socket.SOCK_DGRAM) as control:
            return [
                *self._underlay(control, underlay_nics, states),
                *self._physnets(physnets, states),
                *self._taps(control, plugged, states),
            ]

    def _read_inventory(self) -> _Plugged:
        agent, switch = self.agent, self.agent.settings.switch
        bridges = (
            name
            for name in agent.inventory.bridges
            if name != switch.integration_bridge and not name.startswith(trunks.BRIDGE_PREFIX)
        )
        return _Plugged(
            {name: links.nics_of(agent.inventory, name) for name in bridges},
            any(map(_has_own_tap, self.guests())),
            [name for name in agent.inventory.interfaces if name.startswith("qvo")],
        )

    def _guest_on(self, device: str) -> str | None:
        agent = self.agent
        port_id = agent.inventory.port_id(agent.inventory.interfaces.get(device)) or ""
        local, plug = agent.ports.committed.get(port_id), agent.view.plugs.get(port_id)
        return port_id if local and _has_own_tap(local) and plug and plug.name == device else None

    @property
    def _local_ip(self) -> Address | None:
        switch = self.agent.settings.switch
        return switch.local_ip if switch.tunnel_types else None

    async def _find_underlay(self) -> str:
        """The device with `local_ip`, or nothing."""
        if not ((address := self._local_ip) and _is_ours(address)):
            self._underlay_device = None
        elif not self._underlay_device:
            found = await asyncio.to_thread(device_with, address)
            # A label such as eth0:1 is no device.
            self._underlay_device = found[0].partition(":")[0] if found else None
        return self._underlay_device or ""

    def _underlay(
        self, control: socket.socket, nics: list[InterfaceRow], states: LinkStates
    ) -> Iterator[Row]:
        if not (address := self._local_ip):
            return
        if not (device := self._underlay_device):
            result, words = Result.FAILED, f"local_ip {address} is on no device"
        elif fault := _fault_of(flags := _flags(control, device)):
            result, words = Result.FAILED, f"{device} {fault}"
            # The address may be about to move.
            self._underlay_device = None
        elif nics:
            result, words = carrier(nics, states.faults)
        elif (flags or 0) & _LOOPBACK or device in self.agent.inventory.interfaces:
            # It is always up, whatever becomes of the cables.
            return
        else:
            result, words = Result.OK, f"there is carrier on {device}"
        yield Row(Check.UNDERLAY, self.host, result, f"the underlay of host {self.host}: {words}")

    def _physnets(self, physnets: Mapping[str, list[InterfaceRow]], states: LinkStates) -> Iterator[Row]:
        view = self.agent.view
        for name, uplink in view.locality.physnets.items():
            if uplink.problem:
                yield Row(Check.PHYSNET, name, Result.FAILED, uplink.problem)
            elif nics := physnets.get(name):
                result, words = carrier(nics, states.faults)
                if result is not Result.FAILED and (shortage := self._mtu_shortage(name, nics, states)):
                    result, words = Result.FAILED, shortage
                yield Row(Check.PHYSNET, name, result, f"physnet {name}: {words}")

    def _mtu_shortage(self, physnet: str, nics: list[InterfaceRow], states: LinkStates) -> str | None:
        view = self.agent.view
        needs = [
            (network.mtu, network.id)
            for local in view.local_segments.values()
            if local.segment.physical_network == physnet
            and (network := view.store.networks.get(local.network_id))
        ]
        needed, network_id = max(needs, default=(0, ""))
        for nic in nics:
            if (mtu := states.mtus.get(nic.name, needed)) < needed:
                return f"{nic.name} has an MTU of {mtu}, and network {network_id} needs {needed}"
        return None

    def _taps(self, control: socket.socket, plugged: _Plugged, states: LinkStates) -> Iterator[Row]:
        faults = ((self._guest_on(name), f"{name} {fault}") for name, fault in states.faults.items())
        down = {port_id: words for port_id, words in faults if port_id}
        for veth in plugged.hybrid_veths:
            port_id, flags = self._guest_on(veth), _flags(control, name := f"tap{veth[3:]}")
            if port_id and flags is not None and (fault := _fault_of(flags)):
                down.setdefault(port_id, f"{name} {fault}")
        for port_id, age in self._down_taps.of(down).items():
            if age >= _SECONDS_FOR_A_GUEST:
                yield Row(Check.TAP, port_id, Result.FAILED, f"port {port_id}: its interface {down[port_id]}")
        if plugged.has_taps and not down:
            yield Row(Check.TAP, self.host, Result.OK, "every guest's interface is up")
