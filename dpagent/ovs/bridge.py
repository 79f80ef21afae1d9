"""Making one bridge hold the wanted flows. Start, restart, change and repair are all `sync`."""

import asyncio
import itertools
import logging
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from pathlib import Path
from typing import TypeVar

from dpagent.common import tally
from dpagent.common.errors import explain
from dpagent.ovs import messages
from dpagent.ovs.channel import Channel
from dpagent.ovs.flow import Family, Owner, Role, cookie, is_learnt, is_ours, owner_of, split_identity
from dpagent.ovs.flow_table import FlowTable, Rejected

LOG = logging.getLogger(__name__)

# Someone who keeps editing the flows gets at most this much of our attention.
_SECONDS_BETWEEN_AUDITS = 0.25
# Equal to no list of actions, so that a flow that was tampered with is written again.
_TAMPERED = b"?"
_DUMP = messages.DUMP_FLOWS + messages.DUMP_GROUPS + messages.DUMP_METERS

_Name = TypeVar("_Name")


def _differing(found: Mapping[_Name, bytes], wanted: Mapping[_Name, bytes]) -> Iterator[tuple[_Name, str]]:
    yield from ((name, "is missing") for name in wanted.keys() - found.keys())
    for name in found:
        if found[name] != wanted.get(name):
            yield name, "was changed" if name in wanted else "is not wanted"


class Bridge:
    def __init__(self, name: str, role: Role, rundir: Path, wake: Callable[[float], None]) -> None:
        """`wake` asks for `sync` to be called after so many seconds."""
        self.name = name
        self.role = role
        self.flows = FlowTable()
        # Owners whose flows, groups and meters the first audit is to keep, until they are released.
        self.retained_owners: Set[int] = frozenset()
        # Those of them whose flows that audit found. A table's miss does not count.
        self.found_owners: set[int] = set()
        # Who takes the packet-ins of each table, by its number. Register before the next `sync`.
        self.receivers: dict[int, Callable[[messages.PacketIn], None]] = {}
        self.flow_mods_sent = 0
        self.problem: str | None = None
        # The actions of flows that others added, by identity.
        self.foreign: dict[bytes, bytes | None] = {}
        self.evicts_foreign = False
        self.channel: Channel | None = None
        self._socket = rundir / f"{name}.mgmt"
        self._wake = wake
        self._installed: dict[bytes, bytes] = {}
        self._needs_audit = True
        self._next_audit = 0.0

    @property
    def is_connected(self) -> bool:
        return self.channel is not None and not self.channel.closed_because

    @property
    def is_in_step(self) -> bool:
        return self.is_connected and not self._needs_audit and not self.flows.dirty

    def release(self, owner: int) -> None:
        self.retained_owners -= {owner}
        self.flows.release(owner)

    def close(self) -> None:
        if self.channel:
            self.channel.close()

    async def connect(self) -> Channel:
        if not self.channel or self.channel.closed_because:
            try:
                self.channel = await Channel.open(self._socket, self.suspect)
            except OSError as error:
                why = error.strerror or explain(error)
                raise ConnectionError(f"can't connect to {self._socket}: {why}") from None
            self._needs_audit, self._next_audit = True, 0.0
            setup = messages.MATCH_FIRST_FRAGMENTS if self.role is Role.INTEGRATION else b""
            if refused := messages.errors(await self.channel.exchange(setup + messages.MONITOR_FLOWS)):
                self.channel.close()
                raise ConnectionError(f"no flow monitor ({refused[0]}); Open vSwitch 3.0 or newer is needed")
        if self.receivers and not self.channel.on_packet:
            self.channel.on_packet = self._receive
            await self.channel.exchange(messages.RECEIVE_PACKETS)
        return self.channel

    def _receive(self, packet: messages.PacketIn) -> None:
        # The flow may be a foreign one, or the table may have changed hands since.
        is_owners = owner_of(packet.cookie) == self.flows.owners.get(packet.table, Owner.CORE)
        if is_ours(packet.cookie) and is_owners and packet.table in self.receivers:
            self.receivers[packet.table](packet)

    def suspect(self) -> None:
        if not self._needs_audit or not self.is_connected:
            self._wake(0)
        self._needs_audit = True

    async def audit_if_due(self) -> Channel:
        channel = await self.connect()
        if self._needs_audit:
            if (pause := self._next_audit - time.monotonic()) > 0:
                self._wake(pause)
            else:
                await self._audit(channel)
        return channel

    async def sync(self, preamble: bytes = b"", first: asyncio.Task[None] | None = None) -> None:
        """Commit what differs, after `preamble` and the task `first`. Raises ConnectionError or Rejected."""
        channel = await self.audit_if_due()
        self.flows.merge(self._installed)
        wanted = self.flows.wanted
        changes = [name for name in self.flows.dirty if wanted.get(name) != self._installed.get(name)]
        if self.role is Role.PHYSICAL:
            changes = [name for name in changes if name not in self.foreign]
        # A group or meter never changes under its id, so it can come before its flows and go after them.
        groups, meters = self.flows.id_tables[Family.GROUP], self.flows.id_tables[Family.METER]
        await self._send(channel, [*meters.additions(), *groups.additions()])
        if changes:
            # Deletions go first, to make room in a table that has a limit.
            await self._commit(channel, preamble, sorted(changes, key=wanted.__contains__), first)
        elif preamble:
            await channel.exchange(preamble)
        self.flows.dirty = set()
        await self._send(channel, [*groups.removals(), *meters.removals()])

    async def _send(self, channel: Channel, requests: list[bytes]) -> None:
        """If the switch refuses a group or meter, it refuses the flows that use it too."""
        if requests:
            self.flow_mods_sent += len(requests)
            if messages.errors(await channel.exchange(b"".join(requests))):
                self.suspect()

    async def _audit(self, channel: Channel) -> None:
        """Replace what we believe is installed with what is."""
        self._needs_audit = False
        replies = await channel.exchange(_DUMP)
        self._next_audit = time.monotonic() + _SECONDS_BETWEEN_AUDITS
        believed, (self._installed, self.foreign) = self._installed, self._read(replies)
        if believed and believed != self._installed:
            tally.repairs[self.name] += 1
            text = "its flows were changed or lost, and are put back"
            LOG.warning("bridge %s: %s", self.name, text)
            tally.on_repair("bridge", self.name, text)
        for name, actions in self._installed.items() if self.retained_owners else ():
            if (owner := self.flows.owner(name)) in self.retained_owners and actions is not _TAMPERED:
                self.flows.retain(name, actions)
                if split_identity(name)[1]:
                    self.found_owners.add(owner)
        for table in self.flows.id_tables.values():
            table.audit(replies, self.retained_owners)
        self.retained_owners = frozenset()
        self.flows.dirty.update(self._installed, self.flows.wanted)

    def _read(self, replies: list[messages.Message]) -> tuple[dict[bytes, bytes], dict[bytes, bytes | None]]:
        """Our flows in a dump, and the foreign ones."""
        ours, foreign = {}, {}
        for reply in replies:
            for name, flow_cookie, actions, _ in messages.dumped_flows(reply):
                if not is_ours(flow_cookie) and not self.evicts_foreign:
                    foreign[name] = actions
                elif actions is not None and flow_cookie == cookie(self.flows.owner(name), name + actions):
                    ours[name] = actions
                elif not is_learnt(flow_cookie):
                    ours[name] = _TAMPERED
        return ours, foreign

    async def differences(self) -> tuple[dict[bytes, str], list[str]]:
        """What is wrong with flows, by identity, and with groups and meters. It changes nothing."""
        if not self.channel:
            raise ConnectionError(self.problem or "it is not connected yet")
        replies = await self.channel.exchange(_DUMP)
        (found, foreign), wanted = self._read(replies), self.flows.wanted
        excused = self.flows.dirty | (foreign.keys() if self.role is Role.PHYSICAL else set())
        flows = {name: what for name, what in _differing(found, wanted) if name not in excused}
        return flows, [
            f"{family} {number} {what}"
            for family, table in self.flows.id_tables.items()
            for number, what in _differing(table.read(replies), table.wanted)
        ]

    async def _commit(
        self, channel: Channel, preamble: bytes, changes: list[bytes], first: asyncio.Task[None] | None
    ) -> None:
        wanted = self.flows.wanted
        for xid, name in enumerate(changes, 1):
            if messages.is_too_large(name, wanted.get(name)):
                raise self._rejected(changes, [(xid, "a flow is too long")])
        mods = (
            messages.bundled_flow_mod(xid, name, wanted.get(name), self.flows.owner(name))
            for xid, name in enumerate(changes, 1)
        )
        self.flow_mods_sent += len(changes)
        # OVS drops a message that it can't decode and would commit the rest, so look before committing.
        filling = itertools.chain([preamble, messages.OPEN_BUNDLE], mods)
        if refused := messages.errors(await channel.exchange_many(filling)):
            await channel.exchange(messages.DISCARD_BUNDLE)
        else:
            if first:
                await first
            refused = messages.errors(await channel.exchange(messages.COMMIT_BUNDLE))
        if refused:
            raise self._rejected(changes, refused.items())
        for name in changes:
            self.foreign.pop(name, None)
            if name in wanted:
                self._installed[name] = wanted[name]
            else:
                del self._installed[name]
        LOG.debug("bridge %s: committed %d flow changes", self.name, len(changes))

    def _rejected(self, changes: list[bytes], errors: Iterable[tuple[int, str]]) -> Rejected:
        return Rejected({self.flows.blame(changes[xid - 1]) if xid else None: error for xid, error in errors})
