"""Bringing one segment's namespace, dnsmasq and leases in step. Every method blocks."""

import contextlib
import logging
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from dpagent.common.layered import differing
from dpagent.common.state_file import StateFile, UnusableState
from dpagent.dhcp import leases
from dpagent.dhcp.clients import parse_owners
from dpagent.dhcp.dhcpv6 import Identity
from dpagent.dhcp.pools import Pooling, Usage, usage
from dpagent.dhcp.render import Rendering
from dpagent.host.namespace import Namespace
from dpagent.privileged import dhcp as verbs
from dpagent.privileged.links import INNER_DEVICE

LOG = logging.getLogger(__name__)

# Leases also end with no change to their file.
_SECONDS_BETWEEN_READINGS = 60
_SECONDS_TO_WRITE = 0.2
_RELEASE_ATTEMPTS = 3
_RELEASES_AT_ONCE = 100
_RELEASE_PAUSES = (0.005, 0.02, 0.1, 0.3)
# dnsmasq compares each lease with each client. This allows for a machine that is ten times slower.
_CLIENTS_READ_IN_A_SECOND = 2000
_MOST_SECONDS_TO_READ = 120


@dataclass(frozen=True)
class Served:
    """What the running server was last told, so that a new agent knows whether it must reload or release."""

    digest: str
    has_tags: bool
    # Leases from a pool that were dropped before their end.
    withdrawn: tuple[leases.Lease, ...] = ()
    # Format 1 has them here. Now they are the file's body, which is far quicker to write.
    owners: Mapping[str, str] = field(default_factory=dict)


class DhcpNamespace(Namespace):
    def __init__(self, segment_id: str, state_path: Path, lease_seconds: int) -> None:
        super().__init__(verbs.KIND, segment_id, state_path)
        self.dnsmasq = self.add_daemon(verbs.DNSMASQ, self._seed)
        # How long dnsmasq was last deaf for reading its files.
        self.seconds_to_reload = 0.0
        self._lease_seconds = lease_seconds
        self._segment_id = segment_id
        self._record = StateFile(self.folder / "served.json", Served, 2, {1: dict})
        # As the last pass recorded it, unless that pass failed or something may have happened since.
        self._served: Served | None = None
        self._owners: Mapping[str, str] = {}
        self._earlier_owners: Mapping[str, str] = {}
        self._pooling = Pooling()
        self._withdrawn: tuple[leases.Lease, ...] = ()
        # What the lease file was like when it was last read for `pool_usage`, and what came of it.
        self._usage: tuple[object, Usage] = None, Usage()

    def create(self) -> None:
        self._served = None
        super().create()

    def apply(self, wanted: Rendering) -> None:
        self.set_network(wanted.network)
        last_pass, self._served = self._served, None
        served = last_pass or self._load_record()
        self._owners, self._earlier_owners = wanted.owners, served.owners
        self._pooling, self._withdrawn = wanted.pooling, self._withdrawn or served.withdrawn
        # Up to 2.90, dnsmasq frees a bad pointer when it rereads a host line whose tag it has used.
        was_reloaded = self.dnsmasq.apply(
            wanted.dnsmasq, is_outdated=served.digest != wanted.digest, may_reload=not served.has_tags
        )
        self.seconds_to_reload = self._await_dnsmasq()
        # The last pass left no stale lease. But a pool's lease turns stale by its MAC, whatever its address.
        suspects = (
            differing(served.owners, wanted.owners) if last_pass and not wanted.pooling.shares else None
        )
        if was_reloaded and not self._release_stale_leases(wanted, suspects):
            LOG.warning("segment %s: dnsmasq keeps a stale lease, so it is restarted", self._segment_id)
            self.dnsmasq.restart()
            self._await_dnsmasq()
        self._withdrawn = tuple(each for each in self._withdrawn if not each.has_ended(time.time()))
        record = Served(wanted.digest, wanted.has_tags, self._withdrawn)
        self._record.save(record, wanted.owners_text.encode(), durable=False)
        self._served = replace(record, owners=wanted.owners)
        self._usage = None, usage(self._pooling, (), (), {}, 0)

    def _load_record(self) -> Served:
        """A record only spares work, so a pass goes on without one that can't be used."""
        try:
            if saved := self._record.load_with_body():
                served, body = saved
                return replace(served, owners=served.owners or parse_owners(body.decode()))
        except UnusableState as error:
            LOG.warning("%s; it is made anew", error)
        return Served("", False)

    def _await_dnsmasq(self) -> float:
        """It hears nothing while it reads its files or writes its leases. Returns the seconds waited."""
        patience = 1 + (len(self._owners) / _CLIENTS_READ_IN_A_SECOND) ** 2
        return self.dnsmasq.await_rest(min(patience, _MOST_SECONDS_TO_READ))

    def remove(self) -> None:
        self._served, self._pooling, self._withdrawn = None, Pooling(), ()
        super().remove()

    @property
    def has_pools(self) -> bool:
        """Or leases from one that it had."""
        return bool(self._pooling.shares or self._withdrawn)

    def pool_usage(self) -> Usage:
        """For the loop: it reads the lease file only if that has changed, and never waits."""
        if not self.has_pools:
            return Usage()
        now = time.time()
        with contextlib.suppress(OSError):
            written, size = version = self._lease_file_version()
            # dnsmasq empties the file before it writes it again. A later call reads it whole.
            is_being_written = not size and 0 <= now - written < _SECONDS_TO_WRITE
            key = version, now // _SECONDS_BETWEEN_READINGS
            if key != self._usage[0] and not is_being_written:
                held = self._read_leases().leases
                if self._lease_file_version() == version:
                    self._usage = key, usage(self._pooling, held, self._withdrawn, self._owners, now)
        return self._usage[1]

    def _lease_file_version(self) -> tuple[float, int]:
        status = (self.folder / verbs.LEASES).stat()
        return status.st_mtime, status.st_size

    def make_room(self, solicitors: Mapping[str, Identity]) -> None:
        """dnsmasq keeps an address for the DUID that had it, but a rebuilt guest has a new one."""
        file, owners, spec = self._read_leases(), self._owners, self.spec
        if not spec or not any(lease.is_ipv6 for lease in file.leases):
            return
        for source, identity in solicitors.items():
            mac = verbs.mac_of_neighbour(self._segment_id, source)
            own = {address for address, owner in owners.items() if owner == mac}
            if in_the_way := leases.outgrown(file.leases, own, *identity):
                self._release(in_the_way, spec.addresses[INNER_DEVICE], file.server_duid)

    def _release(
        self, held: Iterable[leases.Lease], addresses: Sequence[str], server_duid: str | None
    ) -> None:
        requests = (leases.release(lease, addresses, server_duid) for lease in held)
        verbs.send_to_server(self._segment_id, list(filter(None, requests)))

    def _seed(self) -> str:
        file, now = self._read_leases(), int(time.time())
        owners, earlier, is_pooled = self._owners, self._earlier_owners, self._pooling.allows
        # A pool changes only with a restart, so this is where its leases are dropped.
        dropped = (each for each in leases.stale(file.leases, owners, earlier, is_pooled) if not each.is_ipv6)
        strangers = [
            each for each in dropped if each.address not in earlier and each.name == "*" and each.end
        ]
        moved = {each.holder for each in file.leases}
        self._withdrawn = (*(each for each in self._withdrawn if each.holder not in moved), *strangers)
        return leases.seeded(file, owners, earlier, now, self._lease_seconds, is_pooled)

    def _lease_text(self) -> str:
        try:
            return (self.folder / verbs.LEASES).read_text(errors="replace")
        except FileNotFoundError:
            return ""

    def _read_leases(self) -> leases.LeaseFile:
        return leases.parse(self._lease_text())

    def _settled_lease_text(self) -> str:
        """dnsmasq empties the file before it writes it again, so one reading may miss leases."""
        with contextlib.suppress(FileNotFoundError):
            for pause in _RELEASE_PAUSES:
                version, text = self._lease_file_version(), self._lease_text()
                time.sleep(pause)
                self._await_dnsmasq()
                if self._lease_file_version() == version:
                    return text
        return self._lease_text()

    def _release_stale_leases(self, wanted: Rendering, suspects: Sequence[str] | None) -> bool:
        """Only the leases of those addresses may be stale. None means any."""
        if suspects == []:
            return True
        file = leases.parse(self._settled_lease_text(), suspects)
        remaining = leases.stale(file.leases, self._owners, self._earlier_owners, self._pooling.allows)
        addresses, attempts = wanted.network.addresses[INNER_DEVICE], 0
        while remaining and attempts < _RELEASE_ATTEMPTS:
            batch = remaining[:_RELEASES_AT_ONCE]
            self._release(batch, addresses, file.server_duid)
            for pause in _RELEASE_PAUSES:
                time.sleep(pause)
                self._await_dnsmasq()
                remaining = leases.still_in(self._settled_lease_text(), remaining)
                if set(batch).isdisjoint(remaining):
                    break
            else:
                attempts += 1
        return not remaining
