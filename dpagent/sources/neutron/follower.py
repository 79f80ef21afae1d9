"""Keeping the mirror, and its translation, in step with the server."""

import collections
from collections.abc import Callable, Mapping
from enum import IntEnum, auto
from typing import NamedTuple

from dpagent.model.locality import Locality
from dpagent.model.store import Delta
from dpagent.sources.neutron import dhcp_ports
from dpagent.sources.neutron.fetching import Fetch
from dpagent.sources.neutron.inbox import Inbox
from dpagent.sources.neutron.mirror import Mirror
from dpagent.sources.neutron.port_stream import Reader
from dpagent.sources.neutron.records import Fields
from dpagent.sources.neutron.registration import Registration
from dpagent.sources.neutron.routers import Fetched
from dpagent.sources.neutron.rpc import Rpc
from dpagent.sources.neutron.saved_cloud import Cloud
from dpagent.sources.neutron.settings import NeutronSettings
from dpagent.sources.neutron.translate import Translation


class Resync(IntEnum):
    NONE = 0
    # News has been missed, but what we hold was right.
    CHANGES = auto()
    FULL = auto()


class Wanted(NamedTuple):
    """What the host is, and the ports that it needs whoever they are bound to."""

    locality: Locality
    plugged: frozenset[str]
    named: frozenset[str]


class Follower:
    """Its methods block. They alone change the mirror, and one is called at a time."""

    def __init__(
        self,
        rpc: Rpc,
        settings: NeutronSettings,
        host: str,
        reader: Reader,
        pins: Callable[[], Mapping[str, str]],
    ) -> None:
        self.mirror = Mirror(host)
        self.inbox = Inbox(self.mirror)
        # Apart from the inbox, since a resync of the rest does not replace these.
        self.fetched_routers: collections.deque[Fetched] = collections.deque()
        self.registration = Registration(settings)
        self.translation: Translation | None = None
        self.to_save: Cloud | None = None
        # What the last heartbeat said that this host can bind.
        self.announced: Fields = {}
        self.dhcp_warnings: list[str] = []
        self.has_lost_broker = self.has_new_listeners = False
        self._rpc = rpc
        self._settings = settings
        self._reader = reader
        self._pins = pins

    def restore(self, saved: Cloud) -> Delta:
        mirror = Mirror.from_saved(saved)
        if not self._settings.serves_routers:
            mirror.routers, mirror.knows_routers = {}, False
        if not self._settings.is_distributed:
            mirror.routing_macs = {}
        self.mirror = mirror
        return self._translate()

    def rejoin(self, locality: Locality) -> None:
        """Listen again, and tell the server that we are here."""
        self._rpc.listen(self._reader, for_dhcp=locality.serves_dhcp)
        if self.has_lost_broker:
            self._rpc.await_listeners()
            self.has_lost_broker = False
        self._register(locality)

    def _register(self, locality: Locality) -> None:
        self.registration.send_heartbeats(self._rpc, locality, self.mirror, self._pins())
        self.announced = self.registration.capabilities(locality)

    def catch_up(self, wanted: Wanted, resync: Resync) -> Delta | None:
        """None if the model is as it was."""
        rpc, mirror, locality, announced = self._rpc, self.mirror, wanted.locality, self.announced
        if resync:
            mirror = Mirror(mirror.host)
            mirror.named = wanted.named
            self.inbox.restart(mirror)
            self.rejoin(locality)
        self.has_new_listeners = rpc.start_listeners()
        if self.has_new_listeners or self.registration.capabilities(locality) != self.announced:
            self._register(locality)
        fetch = Fetch(mirror, rpc, self._settings)
        if resync:
            fetch.afresh(
                self.mirror, wanted.plugged, for_dhcp=locality.serves_dhcp, in_full=resync is Resync.FULL
            )
        mirror.set_plugged(wanted.plugged)
        mirror.set_named(wanted.named)
        mirror.has_changed |= announced != self.announced
        self.inbox.hand_over()
        while self.fetched_routers:
            mirror.take_routers(*self.fetched_routers.popleft())
        if mirror.has_work:
            fetch.complete()
        if mirror.has_changed and mirror.knows_dhcp_ports:
            self.dhcp_warnings = list(dhcp_ports.reconcile(rpc, mirror, locality))
            if any(mirror.stale_ports.values()):
                fetch.complete()
        self.inbox.look_back()
        self.mirror = mirror
        if not (mirror.has_changed or mirror.ports.changed):
            return None
        mirror.has_changed, self.to_save = False, mirror.to_save()
        return self._translate()

    def _translate(self) -> Delta:
        changed_ports = self.mirror.ports.take_changed()
        if self.translation:
            self.translation.update(self.mirror, changed_ports)
        else:
            self.translation = Translation(self.mirror, self._settings.extensions)
        return self.translation.take_delta()
