"""Bringing one router's namespace in step. Every method blocks."""

import contextlib
import hashlib
import json
import shutil
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from dpagent.common.errors import Failure
from dpagent.common.files import replace_file
from dpagent.host.inspection import namespace_differences
from dpagent.l3 import nftables
from dpagent.l3.nftables import Json
from dpagent.l3.render import Parts, Rendering, RouterSettings, render, table_name
from dpagent.model.routers import RouterInfo
from dpagent.privileged import router as verbs

# What was last applied. It lets a new agent keep what extensions had, and end what they no longer translate.
_RECORD = "applied.json"
_RECORD_FORMAT = 1


@dataclass(frozen=True, slots=True)
class Guidance:
    """What the extensions say about one router."""

    stated: Mapping[str, Parts] = field(default_factory=dict)
    # Those that are not ready, and so keep the parts that they have not stated anew.
    heirs: Set[str] = frozenset()
    fail_closed: Set[str] = frozenset()
    # The fail-closed ones that say that they don't know yet.
    unsure: Set[str] = frozenset()
    hold: str | None = None


class Result(NamedTuple):
    rendering: Rendering
    # The device on the switch for each one in the namespace.
    plugs: dict[str, str]
    # By device.
    new_addresses: dict[str, list[str]]
    advertiser_pid: int | None
    hold: str | None
    # Why nftables would not have an extension's table.
    refusals: dict[str, str]


def routers_on_host(state_path: Path) -> set[str]:
    """Every router that an earlier run may have left something of."""
    folders = (path.name for path in (state_path / verbs.FOLDER).glob("[A-Za-z0-9]*") if path.is_dir())
    return {*folders, *verbs.routers_with_namespace()}


def _digest(content: object) -> str:
    return hashlib.blake2s(json.dumps(content, sort_keys=True).encode(), digest_size=12).hexdigest()


class Namespace:
    def __init__(self, router_id: str, state_path: Path, settings: RouterSettings) -> None:
        self._id = router_id
        self._folder = state_path / verbs.FOLDER / router_id
        self._settings = settings
        self._last: Result | None = None
        self._record: dict[str, Any] | None = None

    def create(self) -> None:
        verbs.ensure_router(self._id)

    def remove(self) -> None:
        self._last = self._record = None
        verbs.remove_router(self._id)
        if self._folder.exists():
            shutil.rmtree(self._folder)

    def distrust(self) -> None:
        """Have the next pass look at everything."""
        self._last = None

    def apply(
        self, router: RouterInfo, guidance: Guidance, endings: Sequence[Json], advertiser: int | None
    ) -> Result:
        last, self._last = self._last, None
        old = last.rendering if last else None
        record = self._record = self._record or self._read_record()
        added, hold = self._choose(router, guidance, record)
        # The digests of the tables that are known to be as they were written.
        intact = record["tables"] if last else self._intact_tables(record)

        wanted, refusals = render(router, self._settings, added, is_held=bool(hold)), dict[str, str]()
        try:
            tables = self._commit(wanted, intact)
        except Failure:
            if not (refusals := self._refusals(wanted, added)):
                raise
            added |= {name: record["parts"].get(name, {}) for name in refusals}
            held_by = sorted(refusals.keys() & guidance.fail_closed)
            hold = hold or next((f"extension {name}: {refusals[name]}" for name in held_by), None)
            wanted = render(router, self._settings, added, is_held=bool(hold))
            tables = self._commit(wanted, intact)

        # The rules come first, so that no new port or address is ever without them.
        has_links = bool(last and old and old.links == wanted.links)
        plugs = last.plugs if last and has_links else verbs.set_links(self._id, wanted.links)
        new_addresses = {}
        if not (old and has_links and (old.addresses, old.routes) == (wanted.addresses, wanted.routes)):
            new_addresses = verbs.set_addresses_and_routes(self._id, wanted.addresses, wanted.routes)
        self._end_connections(wanted, record, endings)
        if not (
            old and has_links and old.adverts == wanted.adverts and bool(advertiser) == bool(wanted.adverts)
        ):
            advertiser = self._advertise(wanted.adverts, is_changed=bool(old))

        if any(listed is None for _, listed in tables.values()):
            listing = verbs.list_tables(self._id)
            tables = {name: [written, listing.get(name)] for name, (written, _) in tables.items()}
        handled = {name: [port.id for port in router.ports] for name in guidance.fail_closed}
        self._record = {
            "format": _RECORD_FORMAT,
            "parts": added,
            "handled": record["handled"] if hold else handled,
            "tables": tables,
            "translations": wanted.translations,
            "addresses": [address for each in wanted.addresses.values() for address in each],
        }
        # A full disk must not stop routing. The next start would then only rewrite the tables.
        with contextlib.suppress(OSError):
            self._make_folder()
            is_precious = added != record["parts"]
            replace_file(
                self._folder / _RECORD,
                json.dumps(self._record, sort_keys=True),
                mode=0o600,
                durable=is_precious,
            )
        self._last = Result(wanted, plugs, new_addresses, advertiser, hold, refusals)
        return self._last

    def differences(self) -> list[str]:
        if not (self._last and self._record):
            return []
        wanted, tables = self._last.rendering, self._record["tables"]
        links = {link.device: (link.mac, link.mtu) for link in wanted.links}
        found = list(
            namespace_differences(
                verbs.namespace_name(self._id), links, wanted.addresses, wanted.routes, forwards=True
            )
        )
        with contextlib.suppress(Failure):
            listing = verbs.list_tables(self._id)
            changed = (
                name
                for name in sorted({*tables, *listing})
                if tables.get(name, [None, None])[1] != listing.get(name)
            )
            found += [f"the nftables table {name} was changed" for name in changed]
        return found

    def _choose(
        self, router: RouterInfo, guidance: Guidance, record: Json
    ) -> tuple[dict[str, Parts], str | None]:
        added: dict[str, Parts] = {
            name: record["parts"][name] for name in guidance.heirs & record["parts"].keys()
        }
        added |= {name: {**added.get(name, {}), **parts} for name, parts in guidance.stated.items()}
        ports = {port.id for port in router.ports}
        for name in sorted(guidance.unsure - guidance.stated.keys()):
            if name not in record["handled"] or not ports <= set(record["handled"][name]):
                return added, guidance.hold or f"extension {name} does not know its rules yet"
        return added, guidance.hold

    def _read_record(self) -> Json:
        blank: Json = {"parts": {}, "handled": {}, "tables": {}, "translations": [], "addresses": []}
        try:
            record = json.loads((self._folder / _RECORD).read_bytes())
            is_sound = record["format"] == _RECORD_FORMAT and all(
                type(record[key]) is type(blank[key]) for key in blank
            )
            return dict(record) if is_sound else blank
        except (OSError, ValueError, LookupError, TypeError, RecursionError):
            return blank

    def _intact_tables(self, record: Json) -> dict[str, list[str | None]]:
        """Each table in the kernel and, if it is unchanged, the digests of its source and listing."""
        earlier = record["tables"]
        return {
            name: earlier[name] if earlier.get(name, [None, None])[1] == listed else [None, None]
            for name, listed in verbs.list_tables(self._id).items()
        }

    def _commit(
        self, wanted: Rendering, intact: Mapping[str, list[str | None]]
    ) -> dict[str, list[str | None]]:
        digests = {name: _digest(content) for name, content in wanted.tables.items()}
        changes: dict[str, list[Json] | None] = dict.fromkeys(intact.keys() - digests.keys())
        changes |= {
            name: wanted.tables[name] for name in digests if intact.get(name, [None])[0] != digests[name]
        }
        if changes:
            verbs.commit_tables(self._id, changes, False)
        return {name: [digest, None] if name in changes else intact[name] for name, digest in digests.items()}

    def _refusals(self, wanted: Rendering, added: Mapping[str, Parts]) -> dict[str, str]:
        refusals = {}
        for name in added:
            try:
                verbs.commit_tables(self._id, {table_name(name): wanted.tables.get(table_name(name))}, True)
            except Failure as error:
                refusals[name] = str(error)
        return refusals

    def _end_connections(self, wanted: Rendering, record: Json, endings: Sequence[Json]) -> None:
        before, after = (
            {_digest(each): each for each in side} for side in (record["translations"], wanted.translations)
        )
        gone = [before[name] for name in before.keys() - after.keys()]
        stuck = (
            nftables.stuck_before(after[name], record["addresses"]) for name in after.keys() - before.keys()
        )
        if selections := [*endings, *gone, *filter(None, stuck)]:
            verbs.end_connections(self._id, selections)

    def _make_folder(self) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        self._folder.chmod(0o755)

    def _advertise(self, configuration: str, *, is_changed: bool) -> int | None:
        path = self._folder / verbs.ADVERTS
        if not configuration:
            if path.exists():
                verbs.stop_advertiser(self._id)
                path.unlink()
            return None
        self._make_folder()
        if not (lock := self._folder / verbs.ADVERTISER_LOCK).exists():
            lock.touch()
        return verbs.run_advertiser(self._id, replace_file(path, configuration, mode=0o644) or is_changed)
