"""The cloud's other hosts: telling them of our tunnels, listing them, and taking turns with them."""

import asyncio
import random
from collections.abc import Awaitable, Callable

from dpagent.sources.feed import Feed
from dpagent.sources.neutron.follower import Follower
from dpagent.sources.neutron.records import Fields
from dpagent.sources.neutron.rpc import Rpc

# How many of a cloud's hosts resync in a second after an outage, and how many ask for the list of all hosts.
_RESYNCS_PER_SECOND, _LISTINGS_PER_SECOND = 50, 5
# In a cloud no larger than this, no host waits for its turn.
_FEW_HOSTS = 50


class Peers:
    def __init__(
        self,
        rpc: Rpc,
        follower: Follower,
        make_feed: Callable[[str, Callable[[], Awaitable[None]]], Feed],
        request_sync: Callable[[], None],
        on_idle: Callable[[], None],
    ) -> None:
        self.announcing = make_feed("other hosts are not told of our tunnels", self._announce)
        self.listing = make_feed("the list of hosts may be out of date", self._list)
        self._rpc = rpc
        self._follower = follower
        self._request_sync = request_sync
        self._on_idle = on_idle
        # What the other hosts were last told of.
        self._told: Fields | None = None
        self._listing_timer: asyncio.TimerHandle | None = None

    def pause_before_resync(self) -> float:
        return self._pause(_RESYNCS_PER_SECOND)

    def _pause(self, hosts_per_second: float) -> float:
        """Before something that all hosts would otherwise ask of the server at once."""
        hosts = len(self._follower.mirror.tunnel_ips)
        return random.uniform(0, hosts / hosts_per_second) if hosts > _FEW_HOSTS else 0

    def follow_up(self, *, is_resync: bool, is_new_offer: bool) -> None:
        """After each sync."""
        registration, mirror = self._follower.registration, self._follower.mirror
        if registration.was_unknown:
            registration.was_unknown, self._told = False, None
        if is_resync or is_new_offer:
            self.announcing.request()
        if mirror.may_lack_hosts:
            mirror.may_lack_hosts = False
            loop, timer = asyncio.get_running_loop(), self._listing_timer
            if not (pause := self._pause(_LISTINGS_PER_SECOND)):
                self.listing.request()
            elif not timer or timer.when() <= loop.time():
                self._listing_timer = loop.call_later(pause, self.listing.request)

    async def _announce(self) -> None:
        """Stock agents without l2population learn of this host from it. The server tells every host."""
        announced = self._follower.announced
        if announced != self._told:
            arguments = {"tunnel_ip": announced["tunneling_ip"], "host": self._follower.mirror.host}
            for kind in announced["tunnel_types"]:
                await asyncio.to_thread(self._rpc.plugin, "tunnel_sync", "1.4", tunnel_type=kind, **arguments)
            self._told = announced
        self._on_idle()

    async def _list(self) -> None:
        # An empty answer would have every host fetched again by name.
        if listed := await asyncio.to_thread(self._rpc.tunnel_ips):
            self._follower.inbox.put(("hosts_listed", {"tunnel_ips": listed}))
        self._request_sync()
