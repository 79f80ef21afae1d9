"""Bringing one router's namespace in step. Every method blocks."""

import contextlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from ipaddress import ip_interface
from pathlib import Path
from typing import NamedTuple

import msgspec

from dpagent.common.errors import Failure, explain
from dpagent.common.sequences import Mapped
from dpagent.host.daemon import DaemonSpec, make_folder
from dpagent.host.namespace import Namespace, load_record
from dpagent.l3 import nftables, pieces
from dpagent.l3.applied import Applied, record_file
from dpagent.l3.extension_input import ExtensionInput, Parts
from dpagent.l3.nftables import Json
from dpagent.l3.render import Renderer, Rendering, is_stateful, table_name
from dpagent.l3.settings import RouterSettings
from dpagent.l3.tables import Tables
from dpagent.model.routers import RouterInfo
from dpagent.privileged import ha, inspection, probes, udhcpc
from dpagent.privileged import router as verbs

# It says on which link the client's lease is valid.
_LESSEE = "lessee"
_LONGEST_NOTE = 256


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


def stateful_routers_on_disk(state_path: Path) -> set[str]:
    folders = (state_path / verbs.KIND.folder).glob("*")
    return {
        each.name for each in folders if (record := load_record(record_file(each))) and record.is_stateful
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
        self.keepalived = self.add_daemon(ha.KEEPALIVED, lambda: f"{ha.ABSTAINING}\n")
        self.conntrackd = self.add_daemon(ha.CONNTRACKD)
        self._vrrp: ha.Vrrp | None = None
        self._lacks_shared_addresses = False
        self._radvd = self.add_daemon(verbs.RADVD)
        self._udhcpc = self.add_daemon(udhcpc.UDHCPC, lambda: _read_start(self.folder / udhcpc.LEASE))
        self._file = record_file(self.folder)
        self._record: Applied | None = None
        self._renderer = Renderer(settings)
        self._tables = Tables(name)
        self._translation_texts = Mapped[Json, bytes](id)

    def remove(self) -> None:
        self._record = self.unsaved = self._vrrp = None
        super().remove()

    def apply(self, router: RouterInfo, extensions: ExtensionInput, to_end: Sequence[Json]) -> Result:
        """`to_end` has selections of tracked connections."""
        old = self._record = self._record or load_record(self._file) or Applied({}, {}, {}, [], [])
        added, hold = _choose_parts(router, extensions, old)
        if is_fresh := self.spec is None:
            self._tables.adopt(old.tables)

        wanted = self._renderer.render(router, added, is_held=bool(hold))
        refusals: dict[str, str] = {}
        try:
            self._tables.commit(wanted.tables)
        except Failure:
            if not (refusals := self._refusals(wanted, added)):
                raise
            added |= {name: old.parts.get(name, {}) for name in refusals}
            held_by = sorted(refusals.keys() & extensions.fail_closed)
            hold = hold or next((f"extension {name}: {refusals[name]}" for name in held_by), None)
            wanted = self._renderer.render(router, added, is_held=bool(hold))
            self._tables.commit(wanted.tables)

        # The rules come first, so that no new port or address is ever without them.
        has_new_devices = bool(self.spec and self.spec.devices != wanted.network.devices)
        new_addresses = self._set_network_and_vrrp(wanted, is_fresh)
        handled = {name: [port.id for port in router.ports] for name in extensions.fail_closed}
        new = Applied(
            added,
            old.handled if hold else handled,
            self._tables.digests,
            wanted.translations,
            list(itertools.chain(*wanted.addresses.values())),
            router._is_routing_part and is_stateful(router, added),
        )
        if selections := [*to_end, *self._outdated_connections(old, new, router)]:
            verbs.end_connections(self.name, selections)
        self._radvd.apply(wanted.radvd, is_outdated=has_new_devices)
        self._run_dhcp_client(router)

        self._record = new
        if is_fresh or self.unsaved or new != old:
            self._save(new, durable=added != old.parts or bool(self.unsaved))
        unheard = frozenset(extensions.not_ready - added.keys())
        return Result(wanted, self.plugs, new_addresses, hold, refusals, unheard, new.is_stateful)

    def _save(self, record: Applied, *, durable: bool) -> None:
        try:
            make_folder(self.folder)
            self._file.save(record, durable=durable)
            self.unsaved = None
        except OSError as error:
            # A full disk must not stop routing.
            self.unsaved = f"its state can't be saved: {explain(error)}"

    def _set_network_and_vrrp(self, wanted: Rendering, is_fresh: bool) -> dict[str, list[str]]:
        if not wanted.ha:
            self._stop_vrrp()
            return self.set_network(wanted.network)
        plugs, new_addresses = self.plugs, self.set_network(wanted.network)
        # keepalived does not put back what a device has lost.
        self._lacks_shared_addresses |= any(
            self.plugs.get(name, plug) != plug for name, plug in plugs.items()
        )
        self._run_vrrp(wanted.ha.vrrp, is_fresh)
        return new_addresses

    def _outdated_connections(self, old: Applied, new: Applied, router: RouterInfo) -> list[Json]:
        """Those of translations that have gone, and those that are in the way of new ones."""
        if (sides := (old.all_translations, new.all_translations))[0] == sides[1]:
            return []
        before, after = (
            dict(zip(self._translation_texts(pieces.encode, each), each, strict=True)) for each in sides
        )
        # A router that has had no address has had no connection.
        came = after.keys() - before.keys() if old.addresses else ()
        inside = [cidr for port in router.interfaces for cidr in port.cidrs]
        stuck = (nftables.stuck_before(after[text], new.addresses, inside) for text in came)
        return [*(before[text] for text in before.keys() - after.keys()), *filter(None, stuck)]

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
        if self.spec and self._record:
            with contextlib.suppress(Failure):
                changed = self._tables.changed(is_thorough=with_extras)
                yield from (f"the nftables table {name} was changed" for name in changed)

    def _refusals(self, wanted: Rendering, added: Mapping[str, Parts]) -> dict[str, str]:
        refusals = {}
        for name in added:
            try:
                verbs.commit_tables(self.name, {table_name(name): wanted.tables.get(table_name(name))}, True)
            except Failure as error:
                refusals[name] = str(error)
        return refusals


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
