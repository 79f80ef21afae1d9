"""Bringing one router's namespace in step. Every method blocks."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from ipaddress import ip_interface
from pathlib import Path
from typing import NamedTuple

import msgspec

from dpagent.common.errors import Failure, explain
from dpagent.common.state_file import StateFile
from dpagent.host.daemon import DaemonSpec, make_folder
from dpagent.host.namespace import Namespace, load_record
from dpagent.l3 import nftables, pieces
from dpagent.l3.extension_input import ExtensionInput, Parts
from dpagent.l3.nftables import Json
from dpagent.l3.render import Rendering, is_stateful, render, table_name
from dpagent.l3.settings import RouterSettings
from dpagent.model.resources import Prefix
from dpagent.model.routers import RouterInfo
from dpagent.privileged import ha, inspection, probes, udhcpc
from dpagent.privileged import router as verbs

# For each table and piece, the digests of its source and of its listing, where they are known.
_Digests = dict[str, tuple[str | None, str | None]]
_UNKNOWN = None, None
# It says on which link the client's lease is valid.
_LESSEE = "lessee"
_LONGEST_NOTE = 256
# Each costs a process.
_PIECES_LISTED_ALONE = 8


@dataclass(frozen=True)
class Applied:
    """It lets a new agent keep what extensions had, and end the connections that are no longer translated."""

    parts: dict[str, Parts]
    # For each fail-closed extension, the ports that it had rules for.
    handled: dict[str, list[str]]
    tables: _Digests
    translations: list[Json]
    addresses: list[str]
    # For the routing part of a distributed router: what `is_stateful` said.
    is_stateful: bool = False


class Result(NamedTuple):
    rendering: Rendering
    # The device on the switch for each one in the namespace.
    plugs: dict[str, str]
    # By device.
    new_addresses: dict[str, list[str]]
    hold: str | None
    # Why nftables would not have an extension's table.
    refusals: dict[str, str]
    # The extensions that have neither said what they want, nor left parts from an earlier run.
    unheard: frozenset[str]
    is_stateful: bool


def _table_of(unit: str) -> str:
    return unit.partition("/")[0]


def _record_file(folder: Path) -> StateFile[Applied]:
    return StateFile(folder / "applied.json", Applied, 1)


def stateful_routers_on_disk(state_path: Path) -> set[str]:
    folders = (state_path / verbs.KIND.folder).glob("*")
    return {
        each.name for each in folders if (record := load_record(_record_file(each))) and record.is_stateful
    }


def _lessee(router: RouterInfo) -> str | None:
    gateway = router.gateway if router._gateway_dhcp else None
    return f"{gateway.network_id} {gateway.mac_address}\n" if gateway else None


def _read_start(path: Path) -> str:
    try:
        with path.open(errors="replace") as file:
            return file.read(_LONGEST_NOTE)
    except OSError:
        return ""


def read_lease_note(folder: Path, router: RouterInfo) -> str:
    """What the DHCP client last noted, unless that was for another network or MAC."""
    return _read_start(folder / udhcpc.LEASE) if _read_start(folder / _LESSEE) == _lessee(router) else ""


class RouterNamespace(Namespace):
    def __init__(self, name: str, state_path: Path, settings: RouterSettings) -> None:
        kind = verbs.kind_of(name)
        super().__init__(kind, kind.id_of(name), state_path)
        # Why the last pass could not be saved.
        self.unsaved: str | None = None
        self._settings = settings
        self.keepalived = self.add_daemon(ha.KEEPALIVED, lambda: f"{ha.ABSTAINING}\n")
        self.conntrackd = self.add_daemon(ha.CONNTRACKD)
        self._vrrp: ha.Vrrp | None = None
        self._lacks_shared_addresses = False
        self._radvd = self.add_daemon(verbs.RADVD)
        self._udhcpc = self.add_daemon(udhcpc.UDHCPC, lambda: _read_start(self.folder / udhcpc.LEASE))
        self._file = _record_file(self.folder)
        self._record: Applied | None = None
        self._memo = nftables.RuleMemo()

    def remove(self) -> None:
        self._record = self.unsaved = self._vrrp = None
        super().remove()

    def apply(self, router: RouterInfo, extensions: ExtensionInput, to_end: Sequence[Json]) -> Result:
        """`to_end` has selections of tracked connections."""
        record = self._record = self._record or load_record(self._file) or Applied({}, {}, {}, [], [])
        added, hold = _choose_parts(router, extensions, record)
        intact = record.tables if self.spec else self._intact_tables(record)

        wanted = render(router, self._settings, added, is_held=bool(hold), memo=self._memo)
        refusals: dict[str, str] = {}
        try:
            tables = self._commit(wanted, intact)
        except Failure:
            if not (refusals := self._refusals(wanted, added)):
                raise
            added |= {name: record.parts.get(name, {}) for name in refusals}
            held_by = sorted(refusals.keys() & extensions.fail_closed)
            hold = hold or next((f"extension {name}: {refusals[name]}" for name in held_by), None)
            wanted = render(router, self._settings, added, is_held=bool(hold))
            tables = self._commit(wanted, intact)

        # The rules come first, so that no new port or address is ever without them.
        has_new_devices = bool(self.spec and self.spec.devices != wanted.network.devices)
        vrrp, is_fresh, plugs = wanted.ha and wanted.ha.vrrp, self.spec is None, self.plugs
        if not vrrp:
            self._stop_vrrp()
        new_addresses = self.set_network(wanted.network)
        if vrrp:
            # keepalived does not put back what a device has lost.
            self._lacks_shared_addresses |= any(
                self.plugs.get(name, plug) != plug for name, plug in plugs.items()
            )
            self._run_vrrp(vrrp, is_fresh)
        addresses = [address for each in wanted.addresses.values() for address in each]
        inside = [cidr for port in router.interfaces for cidr in port.cidrs]
        self._end_connections([*to_end, *_outdated_connections(record, wanted, addresses, inside)])
        self._radvd.apply(wanted.radvd, is_outdated=has_new_devices)
        self._run_dhcp_client(router)

        tables = self._with_listings(tables)
        handled = {name: [port.id for port in router.ports] for name in extensions.fail_closed}
        needs_both_ways = router._is_routing_part and is_stateful(router, added)
        self._record = Applied(
            added,
            record.handled if hold else handled,
            tables,
            wanted.translations,
            addresses,
            needs_both_ways,
        )
        try:
            make_folder(self.folder)
            self._file.save(self._record, durable=added != record.parts or bool(self.unsaved))
            self.unsaved = None
        except OSError as error:
            # A full disk must not stop routing.
            self.unsaved = f"its state can't be saved: {explain(error)}"
        unheard = frozenset(extensions.not_ready - added.keys())
        return Result(wanted, self.plugs, new_addresses, hold, refusals, unheard, needs_both_ways)

    def _run_dhcp_client(self, router: RouterInfo) -> None:
        lessee = _lessee(router)
        if _read_start(self.folder / _LESSEE) != lessee:
            self._udhcpc.apply(None)
        if lessee and router.gateway:
            self._udhcpc.apply(DaemonSpec({_LESSEE: lessee}, (router.gateway.device,), probes.RUNNING))

    def _stop_vrrp(self) -> None:
        if (self.folder / ha.SPEC).exists():
            for daemon in (self.keepalived, self.conntrackd):
                daemon.apply(None)
            verbs.set_ha_peers(self.name, "", ())
            (self.folder / ha.SPEC).unlink(missing_ok=True)
        self._vrrp = None

    def _run_vrrp(self, vrrp: ha.Vrrp, is_fresh: bool) -> None:
        if self.unguarded:
            raise Failure(f"guests could reach its HA network: {self.unguarded}")
        if is_fresh or not self._vrrp or (self._vrrp.device, self._vrrp.peers) != (vrrp.device, vrrp.peers):
            verbs.set_ha_peers(self.name, vrrp.device, vrrp.peers)
        self.keepalived.apply(DaemonSpec({ha.SPEC: msgspec.json.encode(vrrp).decode()}, (), probes.VRRP))
        if self._lacks_shared_addresses:
            self.keepalived.restart()
        channel = vrrp.device, vrrp.address, vrrp.peers[:1]
        self.conntrackd.apply(DaemonSpec({}, channel, probes.SYNC) if vrrp.peers else None)
        self._vrrp, self._lacks_shared_addresses = vrrp, False

    def _missing_shared_addresses(self, vrrp: ha.Vrrp) -> list[str]:
        held = found["addresses"] if (found := inspection.describe_namespace(self.name)) else {}
        if str(vrrp.virtual_address) not in held.get(vrrp.device, ()):
            return []
        wanted = ((device, each) for device, own in vrrp.addresses.items() for each in own)
        return [
            f"address {each} on {device} is missing"
            for device, each in wanted
            if each not in held.get(device, ()) and not ip_interface(each).is_link_local
        ]

    def differences(self, *, with_extras: bool) -> Iterator[str]:
        yield from super().differences(with_extras=with_extras)
        if with_extras and self.unsaved:
            yield self.unsaved
        if self.spec and (vrrp := self._vrrp):
            missing = self._missing_shared_addresses(vrrp)
            # One look may fall within a takeover or a reload.
            self._lacks_shared_addresses = bool(missing and self._missing_shared_addresses(vrrp))
            yield from missing if self._lacks_shared_addresses else ()
        if self.spec and (record := self._record):
            with contextlib.suppress(Failure):
                listing = verbs.list_tables(self.name)
                changed = {
                    _table_of(name)
                    for name in {*record.tables, *listing}
                    if record.tables.get(name, _UNKNOWN)[1] != listing.get(name)
                }
                yield from (f"the nftables table {name} was changed" for name in sorted(changed))

    def _intact_tables(self, record: Applied) -> _Digests:
        """Each table in the kernel, with its digests if it is unchanged."""
        return {
            name: record.tables[name] if record.tables.get(name, _UNKNOWN)[1] == listed else _UNKNOWN
            for name, listed in verbs.list_tables(self.name).items()
        }

    def _commit(self, wanted: Rendering, intact: _Digests) -> _Digests:
        units = pieces.units(wanted.tables)
        stale = {name for name, unit in units.items() if intact.get(name, _UNKNOWN)[0] != unit.digest}
        stale |= intact.keys() - units.keys()
        # A table that is written anew takes all its pieces along.
        whole = {name for name in stale if "/" not in name}
        changes: dict[str, list[Json] | None] = {
            name: None for name in stale if name in whole or _table_of(name) not in whole
        }
        digests: _Digests = {}
        for name, unit in units.items():
            key = _table_of(name) if _table_of(name) in whole else name
            if key in changes:
                changes[key] = [*(changes[key] or ()), *unit.chains]
            digests[name] = (unit.digest, None) if key in changes else intact[name]
        if changes:
            verbs.commit_tables(self.name, changes, False)
        return digests

    def _with_listings(self, tables: _Digests) -> _Digests:
        if not (written := [name for name, (_, listed) in tables.items() if listed is None]):
            return tables
        are_few = len(written) <= _PIECES_LISTED_ALONE and all("/" in name for name in written)
        listing = verbs.list_tables(self.name, written if are_few else ())
        return tables | {name: (tables[name][0], listing.get(name)) for name in written}

    def _refusals(self, wanted: Rendering, added: Mapping[str, Parts]) -> dict[str, str]:
        refusals = {}
        for name in added:
            try:
                verbs.commit_tables(self.name, {table_name(name): wanted.tables.get(table_name(name))}, True)
            except Failure as error:
                refusals[name] = str(error)
        return refusals

    def _end_connections(self, selections: Sequence[Json]) -> None:
        if selections:
            verbs.end_connections(self.name, selections)


def _outdated_connections(
    record: Applied, wanted: Rendering, addresses: list[str], inside: list[Prefix]
) -> list[Json]:
    """Those of translations that have gone, and those that are in the way of new ones."""
    before, after = (
        {pieces.encode(each): each for each in side} for side in (record.translations, wanted.translations)
    )
    gone = [before[name] for name in before.keys() - after.keys()]
    # A router that has had no address has had no connection.
    new = after.keys() - before.keys() if record.addresses else ()
    return [*gone, *filter(None, (nftables.stuck_before(after[name], addresses, inside) for name in new))]


def _choose_parts(
    router: RouterInfo, extensions: ExtensionInput, record: Applied
) -> tuple[dict[str, Parts], str | None]:
    """Each extension's parts, and why the router must be held down."""
    added = {name: record.parts[name] for name in extensions.not_ready & record.parts.keys()}
    added |= {name: {**added.get(name, {}), **parts} for name, parts in extensions.stated.items()}
    ports = {port.id for port in router.ports}
    for name in sorted(extensions.unsure - extensions.stated.keys()):
        if name not in record.handled or not ports <= set(record.handled[name]):
            return added, extensions.hold or f"extension {name} does not know its rules yet"
    return added, extensions.hold
