"""The bridges, patch ports and tunnel ports that this host should have. Pure."""

import dataclasses
from collections.abc import Container, Iterator, Mapping, Set
from dataclasses import dataclass, field

from dpagent.model.locality import TunnelPath, Uplink
from dpagent.model.resources import NetworkType
from dpagent.ovs import trunks
from dpagent.ovs.direct import DEAD_VLAN
from dpagent.ovs.flow import Role
from dpagent.ovs.inventory import (
    EXTENSION_ID,
    LOCAL_VLAN,
    MADE_BY_US,
    MADE_FOR,
    MARKS_VERSION,
    PORT_ID,
    Inventory,
)
from dpagent.ovs.rows import (
    AddBridge,
    AddPort,
    BridgeRow,
    DeleteBridge,
    DeletePort,
    Edit,
    InterfaceRow,
    Write,
    edit_ids,
)
from dpagent.ovs.settings import SwitchSettings

_OPENFLOW = "OpenFlow14"
_MARK = {MADE_BY_US: MARKS_VERSION}
# In-band control would add hidden flows ahead of ours if anyone set a controller.
_NO_IN_BAND = {"disable-in-band": "true"}


@dataclass(slots=True)
class Additions:
    """What the extensions want in the database."""

    # Each with its extension's name.
    bridges: dict[str, str] = field(default_factory=dict)
    ports: dict[str, AddPort] = field(default_factory=dict)
    ids: Mapping[str, int] = field(default_factory=dict)
    # The extensions whose earlier bridges and ports stay, since they have yet to say what they want.
    not_ready: Set[str] = frozenset()


def marks_for(extension: str) -> dict[str, str]:
    return _MARK | {MADE_FOR: extension}


def tunnel_interface(settings: SwitchSettings, kind: NetworkType) -> tuple[str, dict[str, str]]:
    """The type and options of a port whose far end and key each flow sets."""
    over_ipv6 = settings.underlay_version == 6
    # Linux drops UDP over IPv6 that has no checksum. GRE's would take four more bytes of the MTU.
    needs_checksum = over_ipv6 and kind is not NetworkType.GRE
    checksum = needs_checksum if settings.tunnel_csum is None else settings.tunnel_csum
    options = {
        "remote_ip": "flow",
        "key": "flow",
        "local_ip": str(settings.local_ip),
        "df_default": str(settings.dont_fragment).lower(),
        "csum": str(checksum).lower(),
    }
    if settings.tunnel_tos:
        options["tos"] = settings.tunnel_tos
    if kind is NetworkType.VXLAN:
        options["dst_port"] = str(settings.vxlan_udp_port)
    return "ip6gre" if kind is NetworkType.GRE and over_ipv6 else kind.value, options


def allows_openflow(bridge: BridgeRow) -> bool:
    return not bridge.protocols or _OPENFLOW in bridge.protocols


class Wiring:
    def __init__(self, settings: SwitchSettings, inventory: Inventory) -> None:
        self.additions = Additions()
        self._settings = settings
        self.inventory = inventory

    def bridges_to_program(self) -> dict[str, Role]:
        roles = self._own_bridges()
        for physnet, name in self._settings.bridge_mappings.items():
            if self._physnet_problem(physnet, name):
                continue
            bridge = self.inventory.bridges[name]
            if bridge.is_secure or allows_openflow(bridge):
                roles[name] = Role.PHYSICAL
        bridges = self.inventory.bridges.values()
        return {bridge.name: Role.EXTENSION for bridge in bridges if MADE_FOR in bridge.external_ids} | roles

    def _is_added(self, bridge: BridgeRow) -> bool:
        owner = bridge.external_ids.get(MADE_FOR)
        return bool(owner) and (
            owner in self.additions.not_ready or self.additions.bridges.get(bridge.name) == owner
        )

    def problem_of(self, extension: str) -> str | None:
        """Why an extension can't have one of its bridges or ports."""
        for name, owner in self.additions.bridges.items():
            bridge = self.inventory.bridges.get(name)
            if owner == extension and (
                not self._is_added(bridge) if bridge else name in self.inventory.interfaces
            ):
                return f"a bridge or port named {name} exists already; rename it"
        ports = [port for port in self.additions.ports.values() if port.external_ids[MADE_FOR] == extension]
        return self._ofports(ports)[1]

    def _has_bridge(self, port: AddPort) -> bool:
        return port.bridge in self.bridges_to_program()

    def own_bridges_are_ready(self) -> bool:
        """Making a bridge secure empties it, so flows must wait for that."""
        bridges = self.inventory.bridges
        return all(name in bridges and bridges[name].is_secure for name in self._own_bridges())

    def physnets(self) -> dict[str, Uplink]:
        uplinks = {}
        for physnet, bridge in self._settings.bridge_mappings.items():
            problem = self._physnet_problem(physnet, bridge)
            ofports, problem = ([], problem) if problem else self._ofports(self._physnet_patches(bridge))
            uplinks[physnet] = Uplink(ofports[0] if ofports else None, problem=problem)
        return uplinks

    def physnet_bridges(self) -> dict[str, str]:
        mappings = self._settings.bridge_mappings.items()
        return {physnet: bridge for physnet, bridge in mappings if not self._physnet_problem(physnet, bridge)}

    def physnet_patch_ofports(self) -> dict[str, int | None]:
        """The port of each physnet bridge that leads to the integration bridge."""
        ends = (self._physnet_patches(bridge)[1] for bridge in self._settings.bridge_mappings.values())
        return {end.bridge: next(iter(self._ofports([end])[0]), None) for end in ends}

    def tunnels(self) -> dict[NetworkType, Uplink]:
        uplinks = {}
        for kind in self._settings.tunnel_types:
            ofports, problem = self._ofports([*self._tunnel_patches(), self._tunnel_port(kind)])
            path = TunnelPath(ofports[1], ofports[2], self.inventory.offloads) if ofports else None
            uplinks[kind] = Uplink(ofports[0], path) if path else Uplink(problem=problem)
        return uplinks

    def plan(self, vlans: Mapping[str, int], devices: Mapping[str, str | None] | None) -> list[Write]:
        """The writes that are still needed.

        `devices` has the device of each port that the agent plugs itself. Where that is not known yet
        (None, for one port or for all), whatever is plugged stays.
        """
        inventory, own_bridges = self.inventory, self._own_bridges()
        writes: list[Write] = []
        for name, role in self.bridges_to_program().items():
            writes += self._plan_bridge(name, role)
        writes += [
            AddBridge(
                name, self._own_columns() | {"other_config": _NO_IN_BAND, "external_ids": marks_for(owner)}
            )
            for name, owner in self.additions.bridges.items()
            if name not in inventory.interfaces
        ]
        writes += [
            DeleteBridge(bridge)
            for bridge in inventory.bridges.values()
            if bridge.external_ids.get(MADE_BY_US)
            and bridge.name not in own_bridges
            and not self._is_added(bridge)
            and self._only_ours_on(bridge)
        ]
        writes += self._plan_numbers(LOCAL_VLAN, vlans, inventory.stored_vlans)
        writes += self._plan_numbers(EXTENSION_ID, self.additions.ids, inventory.stored_ids)

        ports = {port.name: port for port in self._wanted_ports(devices or {})}
        for name in sorted(inventory.made_by_us - ports.keys()):
            row = inventory.interfaces[name]
            port_id = row.external_ids.get(PORT_ID)
            if row.external_ids.get(MADE_FOR) in self.additions.not_ready:
                continue
            if port_id is None or not (devices is None or (port_id in devices and devices[port_id] is None)):
                writes.append(DeletePort(row))
        for port in ports.values():
            writes += self._plan_port(port)
        return writes

    def _plan_numbers(self, prefix: str, wanted: Mapping[str, int], stored: Mapping[str, int]) -> list[Write]:
        bridge = self.inventory.bridges.get(self._settings.integration_bridge)
        if wanted == stored or not bridge:
            return []
        stale = dict.fromkeys(prefix + name for name in stored)
        return edit_ids(bridge, stale | {prefix + name: str(number) for name, number in wanted.items()})

    def _only_ours_on(self, bridge: BridgeRow) -> bool:
        rows = (row for row in self.inventory.interfaces.values() if row.bridge == bridge.name)
        return all(row.name == bridge.name or MADE_BY_US in row.external_ids for row in rows)

    def plan_removal(self, spare: Container[str]) -> list[Write]:
        """The writes that take away all that the agent made, except the bridges in `spare`."""
        inventory = self.inventory
        writes: list[Write] = [
            DeletePort(inventory.interfaces[name]) for name in sorted(inventory.made_by_us)
        ]
        rows: list[InterfaceRow | BridgeRow] = [*inventory.interfaces.values(), *inventory.bridges.values()]
        for row in rows:
            marks = (key for key in row.external_ids if key.startswith("dpagent-"))
            writes += edit_ids(row, dict.fromkeys(marks))
        return writes + [
            DeleteBridge(bridge)
            for bridge in inventory.bridges.values()
            if MADE_BY_US in bridge.external_ids and bridge.name not in spare and self._only_ours_on(bridge)
        ]

    def _own_bridges(self) -> dict[str, Role]:
        roles = {self._settings.integration_bridge: Role.INTEGRATION}
        if self._settings.tunnel_types:
            roles[self._settings.tunnel_bridge] = Role.TUNNEL
        return roles

    def _own_columns(self) -> dict[str, object]:
        return {"fail_mode": "secure", "datapath_type": self._settings.datapath_type}

    def _plan_bridge(self, name: str, role: Role) -> list[Write]:
        own = self._own_columns()
        bridge = self.inventory.bridges.get(name)
        if bridge is None:
            return [AddBridge(name, own | {"other_config": _NO_IN_BAND, "external_ids": _MARK})]
        writes: list[Write] = []
        if not allows_openflow(bridge):
            writes.append(Edit(bridge, {"protocols": [*bridge.protocols, _OPENFLOW]}))
        if role is not Role.PHYSICAL and not (
            bridge.is_secure
            and bridge.datapath_type == self._settings.datapath_type
            and _NO_IN_BAND.items() <= bridge.other_config.items()
        ):
            writes.append(Edit(bridge, own, {"other_config": _NO_IN_BAND}))
        return writes

    def _plan_port(self, port: AddPort) -> list[Write]:
        row = self.inventory.interfaces.get(port.name)
        if row is None:
            return [port]
        if self._name_clash(port):
            return []
        if row.bridge != port.bridge or (port.ofport and row.valid_ofport not in (None, port.ofport)):
            return [DeletePort(row)]
        writes = edit_ids(row, port.external_ids)
        if (row.type, row.options) != (port.type, port.options):
            writes.append(Edit(row, {"type": port.type, "options": dict(port.options)}))
        return writes

    def _name_clash(self, port: AddPort) -> bool:
        """Someone else's port has the name. One that is already what we want is adopted."""
        row = self.inventory.interfaces.get(port.name)
        if row is None or MADE_BY_US in row.external_ids:
            return False
        return (row.bridge, row.type) != (port.bridge, port.type)

    def _ofports(self, ports: list[AddPort]) -> tuple[list[int], str | None]:
        """All the ports' numbers, or none, with the reason if waiting won't help."""
        ofports = []
        for port in ports:
            row = self.inventory.interfaces.get(port.name)
            if row and self._name_clash(port):
                return [], f"port {port.name} on {row.bridge} has a name that we need; rename it"
            if row and row.ofport == -1 and port.type != "patch":
                return [], f"Open vSwitch can't add port {port.name}: {row.error}"
            if row and row.valid_ofport and row.bridge == port.bridge:
                ofports.append(row.valid_ofport)
        return ofports if len(ofports) == len(ports) else [], None

    def _physnet_problem(self, physnet: str, name: str) -> str | None:
        bridge = self.inventory.bridges.get(name)
        if bridge is None:
            return f"physnet {physnet} is mapped to bridge {name}, which does not exist on this host"
        if bridge.datapath_type != self._settings.datapath_type:
            return (
                f"physnet {physnet} is mapped to bridge {name}, whose datapath_type is "
                f"{bridge.datapath_type}; it can be patched only if that is {self._settings.datapath_type}"
            )
        return None

    def _wanted_ports(self, devices: Mapping[str, str | None]) -> Iterator[AddPort]:
        for bridge in self.physnet_bridges().values():
            yield from self._physnet_patches(bridge)
        if self._settings.tunnel_types:
            yield from self._tunnel_patches()
            yield from map(self._tunnel_port, self._settings.tunnel_types)
        yield from filter(self._has_bridge, self.additions.ports.values())
        for bridge in {self.inventory.interfaces[name].bridge for name in self.inventory.on_trunks}:
            near_name, far_name = trunks.patch_names(bridge)
            near, far = self._patches(near_name, bridge, far_name)
            # In a takeover, the old flows would otherwise take the guest's tags for local VLANs.
            yield from (dataclasses.replace(near, tag=DEAD_VLAN), far)
        for port_id, device in devices.items():
            if device:
                yield AddPort(self._settings.integration_bridge, device, "", {}, _MARK | {PORT_ID: port_id})

    def _patches(self, near: str, bridge: str, far: str) -> list[AddPort]:
        return [
            AddPort(self._settings.integration_bridge, near, "patch", {"peer": far}, _MARK),
            AddPort(bridge, far, "patch", {"peer": near}, _MARK),
        ]

    def _physnet_patches(self, bridge: str) -> list[AddPort]:
        return self._patches(f"int-{bridge}", bridge, f"phy-{bridge}")

    def _tunnel_patches(self) -> list[AddPort]:
        settings = self._settings
        return self._patches(settings.tunnel_patch, settings.tunnel_bridge, settings.integration_patch)

    def _tunnel_port(self, kind: NetworkType) -> AddPort:
        interface = tunnel_interface(self._settings, kind)
        return AddPort(self._settings.tunnel_bridge, f"tunnel-{kind}", *interface, _MARK)
