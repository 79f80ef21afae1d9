"""The loop's own copy of the switch's bridges and interfaces, and the marks that we keep on them."""

from collections import defaultdict
from collections.abc import Set

from dpagent.model.locality import Plug
from dpagent.model.view import SUBPORT_NUMBERS
from dpagent.ovs import trunks
from dpagent.ovs.conntrack import ZoneOwner
from dpagent.ovs.rows import BridgeRow, InterfaceRow, Update

PORT_ID = "iface-id"
# On a bridge or an interface that the agent made. The value is the version of all these marks.
MADE_BY_US = "dpagent-made"
MARKS_VERSION = "1"
INSTALLED = "dpagent-installed"
# "<zone>:<port id>": whose connections the interface's conntrack zone holds.
ZONE_OWNER = "dpagent-zone"
# The network on which they were made. Without this mark, it is taken to be the port's present one.
ZONE_NETWORK = "dpagent-zone-network"
# On the integration bridge, followed by a segment's id.
LOCAL_VLAN = "dpagent-vlan-"
# On a bridge or an interface that was made for an extension, with the extension's name.
MADE_FOR = "dpagent-extension"
# On the integration bridge, followed by what an extension was given the number for.
EXTENSION_ID = "dpagent-id-"
# On a parent's interface, followed by a subport's number, with the value "<port id>:<network id>".
SUBPORT = "dpagent-subport-"
# Open vSwitch gives these out only on request. The numbers of subports are above them.
RESERVED_OFPORTS = range(32_768, SUBPORT_NUMBERS.start)


class Inventory:
    def __init__(self, integration_bridge: str) -> None:
        self.bridges: dict[str, BridgeRow] = {}
        self.interfaces: dict[str, InterfaceRow] = {}
        self.made_by_us: set[str] = set()
        self.on_trunks: set[str] = set()
        self.interface_types: tuple[str, ...] = ()
        # Whether the switch hands its flows to the NICs.
        self.offloads = False
        self.stored_vlans: dict[str, int] = {}
        self.stored_ids: dict[str, int] = {}
        # Ours, and those on the integration bridge, that ovs-vswitchd has not dealt with yet.
        self.without_ofport: set[str] = set()
        # Those with a port's id that it could not add, as when their device does not exist.
        self.without_device: set[str] = set()
        self._integration_bridge = integration_bridge
        self._carriers: defaultdict[str, set[str]] = defaultdict(set)

    def apply(self, update: Update) -> tuple[set[str], set[str]]:
        """Returns the names of the interfaces that changed, and the port ids that they carry or carried."""
        interfaces, self.interface_types = dict(update.interfaces), update.interface_types
        self.offloads = update.offloads
        if update.is_whole:
            self.bridges.clear()
            interfaces = dict.fromkeys(self.interfaces) | interfaces
        for name, bridge in update.bridges.items():
            if bridge:
                self.bridges[name] = bridge
            else:
                self.bridges.pop(name, None)
        if update.is_whole or update.bridges:
            self.stored_vlans, self.stored_ids = map(self._read_numbers, (LOCAL_VLAN, EXTENSION_ID))
        port_ids = set()
        for name, row in interfaces.items():
            self.made_by_us.discard(name)
            self.on_trunks.discard(name)
            self.without_ofport.discard(name)
            self.without_device.discard(name)
            if port_id := self.port_id(self.interfaces.pop(name, None)):
                port_ids.add(port_id)
                self._carriers[port_id].remove(name)
                if not self._carriers[port_id]:
                    del self._carriers[port_id]
            if row is None:
                continue
            self.interfaces[name] = row
            if port_id := self.port_id(row):
                port_ids.add(port_id)
                self._carriers[port_id].add(name)
                if row.bridge != self._integration_bridge:
                    self.on_trunks.add(name)
                if row.ofport == -1:
                    self.without_device.add(name)
            if MADE_BY_US in row.external_ids:
                self.made_by_us.add(name)
            if row.ofport is None and (port_id or name in self.made_by_us):
                self.without_ofport.add(name)
        guests = map(self.interfaces.__getitem__, self.on_trunks)
        port_ids.update(
            row.external_ids[PORT_ID] for row in guests if trunks.patch_names(row.bridge)[0] in interfaces
        )
        return set(interfaces), port_ids

    def port_id(self, row: InterfaceRow | None) -> str | None:
        if not row or trunks.is_stock_patch(row):
            return None
        if row.bridge == self._integration_bridge or row.bridge.startswith(trunks.BRIDGE_PREFIX):
            return row.external_ids.get(PORT_ID)
        return None

    def plugged_ids(self) -> Set[str]:
        return self._carriers.keys()

    def installed_ids(self) -> set[str]:
        return {
            name for name in self._carriers if (row := self.winner(name)) and INSTALLED in row.external_ids
        }

    def carriers(self, port_id: str) -> set[str]:
        return self._carriers.get(port_id, set())

    def winner(self, port_id: str) -> InterfaceRow | None:
        """Of the interfaces with this id, the one plugged last: OVS counts its ofports upwards."""
        rows = (self.interfaces[name] for name in self.carriers(port_id))
        return max(rows, key=lambda row: (row.valid_ofport or 0, row.name), default=None)

    def plug(self, port_id: str) -> Plug | None:
        row = self.winner(port_id)
        if row is None:
            return None
        if row.name in self.on_trunks:
            patch = self.interfaces.get(trunks.patch_names(row.bridge)[0])
            ofport = patch.valid_ofport if patch else None
            return Plug(row.name, ofport if row.valid_ofport else None, row.error, ofport, row.uuid)
        reserved = row.ofport_request if not row.valid_ofport and self._has_reservation(row) else None
        return Plug(row.name, row.valid_ofport, row.error, reserved, row.uuid)

    def _has_reservation(self, row: InterfaceRow) -> bool:
        return (row.ofport_request or 0) in RESERVED_OFPORTS and not any(
            other is not row and row.ofport_request in (other.ofport, other.ofport_request)
            for other in self.interfaces.values()
        )

    def _read_numbers(self, prefix: str) -> dict[str, int]:
        bridge = self.bridges.get(self._integration_bridge)
        return {
            key.removeprefix(prefix): int(value) if _is_number(value) else 0
            for key, value in (bridge.external_ids.items() if bridge else ())
            if key.startswith(prefix)
        }

    def zone_owners(self) -> dict[int, ZoneOwner]:
        owners = {}
        for row in self.interfaces.values():
            zone, _, port_id = row.external_ids.get(ZONE_OWNER, "").partition(":")
            if _is_number(zone) and 0 < int(zone) < 2**16:
                owners[int(zone)] = ZoneOwner(port_id, row.external_ids.get(ZONE_NETWORK), row.uuid)
        return owners | self.subports()

    def subports(self) -> dict[int, ZoneOwner]:
        """By their numbers."""
        marks = (
            (row, key, value) for row in self.interfaces.values() for key, value in row.external_ids.items()
        )
        return {
            int(number): ZoneOwner(*value.partition(":")[::2], row.uuid)
            for row, key, value in marks
            if key.startswith(SUBPORT)
            and _is_number(number := key.removeprefix(SUBPORT))
            and int(number) in SUBPORT_NUMBERS
        }


def _is_number(text: str) -> bool:
    return text.isascii() and text.isdigit() and len(text) < 10
