"""Bringing one segment's namespace, files and process in step. Every method blocks."""

import json
import logging
import shutil
import time
from ipaddress import ip_network
from pathlib import Path

from dpagent.common.files import replace_file
from dpagent.dhcp import leases
from dpagent.dhcp.render import Rendering
from dpagent.host.inspection import namespace_differences
from dpagent.privileged import dhcp as verbs
from dpagent.privileged.links import INNER_DEVICE

LOG = logging.getLogger(__name__)

# What the running server was last told, so that a new agent knows whether it must reload or release.
_RECORD = "served.json"
_RECORD_FORMAT = 1
_RELEASE_ATTEMPTS = 3
_RELEASES_AT_ONCE = 100
_RELEASE_PAUSES = (0.005, 0.02, 0.1, 0.3)


def segments_on_host(state_path: Path) -> set[str]:
    """Every segment that an earlier run may have left something of."""
    folders = (path.name for path in (state_path / verbs.FOLDER).glob("[A-Za-z0-9]*") if path.is_dir())
    return {*folders, *verbs.segments_with_namespace()}


class Dnsmasq:
    def __init__(self, segment_id: str, state_path: Path) -> None:
        self.reloads = 0
        self.device: str | None = None
        self._segment_id = segment_id
        self._folder = state_path / verbs.FOLDER / segment_id
        self._applied: Rendering | None = None

    def remove(self) -> None:
        self._applied = self.device = None
        verbs.remove_namespace(self._segment_id)
        if self._folder.exists():
            shutil.rmtree(self._folder)

    def serve(self, wanted: Rendering, pid: int | None) -> int:
        """Returns the server's pid. Given none, it checks everything and adopts what is already right."""
        applied, self._applied = self._applied if pid else None, None
        if not applied or applied.link != wanted.link:
            self.device = verbs.ensure_namespace(self._segment_id, *wanted.link)
        if not applied or (applied.link, applied.command) != (wanted.link, wanted.command):
            pid = verbs.find_server(self._segment_id, *wanted.command)
        if not (self._folder / verbs.LEASES).is_file():
            pid = None

        self._folder.mkdir(parents=True, exist_ok=True)
        self._folder.chmod(0o755)
        rewritten = [
            replace_file(self._folder / name, text, mode=0o644) for name, text in wanted.files.items()
        ]
        digest, earlier_owners, had_tags = self._read_record()
        is_outdated = any(rewritten) or digest != wanted.digest
        if is_outdated and had_tags:
            # Up to 2.90, dnsmasq frees a bad pointer when it rereads a host line whose tag it has used.
            pid = None
        if pid and is_outdated:
            verbs.reload_server(self._segment_id, pid)
            self.reloads += 1
            if not self._release_stale_leases(wanted, earlier_owners):
                LOG.warning("segment %s: dnsmasq keeps a stale lease, so it is restarted", self._segment_id)
                pid = None
        pid = pid or self._restart(wanted, earlier_owners)

        record = {
            "format": _RECORD_FORMAT,
            "digest": wanted.digest,
            "owners": wanted.owners,
            "has_tags": wanted.has_tags,
        }
        replace_file(self._folder / _RECORD, json.dumps(record), mode=0o600)
        self._applied = wanted
        return pid

    def differences(self) -> list[str]:
        if not (wanted := self._applied):
            return []
        link = wanted.link
        routes = {
            str(ip_network((via, 0), strict=False)): [(via, INNER_DEVICE)] for via in reversed(link.gateways)
        }
        found = list(
            namespace_differences(
                verbs.namespace_name(self._segment_id),
                {INNER_DEVICE: (link.mac, link.mtu)},
                {INNER_DEVICE: link.addresses},
                routes,
                forwards=False,
            )
        )
        for name, text in wanted.files.items():
            if not (path := self._folder / name).is_file() or path.read_bytes() != text.encode():
                found.append(f"the file {path} was changed")
        return found + (
            [] if verbs.find_server(self._segment_id, *wanted.command) else ["dnsmasq is not running"]
        )

    def _read_record(self) -> tuple[str | None, dict[str, str], bool]:
        try:
            record = json.loads((self._folder / _RECORD).read_bytes())
            return record["digest"], dict(record["owners"]), bool(record["has_tags"])
        except (OSError, ValueError, LookupError, TypeError):
            return None, {}, False

    def _read_leases(self) -> leases.LeaseFile:
        try:
            return leases.parse((self._folder / verbs.LEASES).read_text(errors="replace"))
        except FileNotFoundError:
            return leases.LeaseFile([], None)

    def _read_settled_leases(self) -> leases.LeaseFile:
        """dnsmasq empties the file before it writes it again, so one reading may miss leases."""
        file = self._read_leases()
        for pause in _RELEASE_PAUSES:
            time.sleep(pause)
            previous, file = file, self._read_leases()
            if file == previous:
                break
        return file

    def _restart(self, wanted: Rendering, earlier_owners: dict[str, str]) -> int:
        verbs.stop_server(self._segment_id)
        seed = leases.seeded(self._read_leases(), wanted.owners, earlier_owners)
        replace_file(self._folder / verbs.LEASES, seed, mode=0o644)
        pid = verbs.start_server(self._segment_id, *wanted.command)
        LOG.info("segment %s: dnsmasq started as process %d", self._segment_id, pid)
        return pid

    def _release_stale_leases(self, wanted: Rendering, earlier_owners: dict[str, str]) -> bool:
        file = self._read_settled_leases()
        remaining = leases.stale(file.leases, wanted.owners, earlier_owners)
        attempts = 0
        while remaining and attempts < _RELEASE_ATTEMPTS:
            batch = remaining[:_RELEASES_AT_ONCE]
            requests = (leases.release(lease, wanted.link.addresses, file.server_duid) for lease in batch)
            verbs.send_to_server(self._segment_id, list(filter(None, requests)))
            for pause in _RELEASE_PAUSES:
                time.sleep(pause)
                held = {(lease.holder, lease.address) for lease in self._read_settled_leases().leases}
                if not any((lease.holder, lease.address) in held for lease in batch):
                    break
            else:
                attempts += 1
            remaining = [lease for lease in remaining if (lease.holder, lease.address) in held]
        return not remaining
