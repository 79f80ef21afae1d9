"""Frozen copies of the OVSDB rows that we use, and the writes that we make to them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple
from uuid import UUID

_FIRST_RESERVED_OFPORT = 0xFF00


class ControllerRow(NamedTuple):
    uuid: UUID
    target: str


class BridgeRow(NamedTuple):
    name: str
    uuid: UUID
    datapath_type: str
    is_secure: bool
    # Empty means the default, which includes OpenFlow 1.4.
    protocols: tuple[str, ...]
    controllers: tuple[ControllerRow, ...]
    other_config: Mapping[str, str]
    external_ids: Mapping[str, str]


class InterfaceRow(NamedTuple):
    name: str
    uuid: UUID
    port_uuid: UUID
    bridge: str
    type: str
    # None until ovs-vswitchd has looked at it; -1 if it could not be added.
    ofport: int | None
    error: str | None
    options: Mapping[str, str]
    external_ids: Mapping[str, str]
    ofport_request: int | None = None

    @property
    def valid_ofport(self) -> int | None:
        return self.ofport if self.ofport and 0 < self.ofport < _FIRST_RESERVED_OFPORT else None


@dataclass(frozen=True, slots=True)
class Update:
    """Changed rows by name, None for one that is gone. After a (re)connection it holds every row."""

    is_whole: bool
    bridges: Mapping[str, BridgeRow | None]
    interfaces: Mapping[str, InterfaceRow | None]
    interface_types: tuple[str, ...] = ()
    offloads: bool = False


@dataclass(frozen=True, slots=True)
class AddBridge:
    name: str
    columns: Mapping[str, object]


@dataclass(frozen=True, slots=True)
class DeleteBridge:
    bridge: BridgeRow


@dataclass(frozen=True, slots=True)
class AddPort:
    """A port with one interface of the same name."""

    bridge: str
    name: str
    type: str
    options: Mapping[str, str]
    external_ids: Mapping[str, str]
    ofport: int | None = None
    # Only plain switching heeds it.
    tag: int | None = None


@dataclass(frozen=True, slots=True)
class DeletePort:
    interface: InterfaceRow


@dataclass(frozen=True, slots=True)
class Edit:
    """Set whole columns, and single keys of map columns. A key set to None is removed."""

    row: BridgeRow | InterfaceRow | ControllerRow
    columns: Mapping[str, object] = field(default_factory=dict)
    keys: Mapping[str, Mapping[str, str | None]] = field(default_factory=dict)


Write = AddBridge | DeleteBridge | AddPort | DeletePort | Edit


def edit_ids(row: BridgeRow | InterfaceRow, wanted: Mapping[str, str | None]) -> list[Write]:
    """The write, if any is needed, that gives these external_ids keys their values."""
    changed = {key: value for key, value in wanted.items() if row.external_ids.get(key) != value}
    return [Edit(row, keys={"external_ids": changed})] if changed else []
