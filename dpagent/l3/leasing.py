"""Following the lease of one router's gateway."""

import asyncio
import logging
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from dpagent.l3 import lease as leases
from dpagent.l3.lease import Lease
from dpagent.l3.namespace import read_lease_note
from dpagent.model.routers import RouterInfo
from dpagent.model.share import PortState, Verdict
from dpagent.privileged.udhcpc import BOOT_ID

LOG = logging.getLogger(__name__)

# This also bounds the work that a provider can cause.
_SECONDS_BETWEEN_LOOKS = 0.5


def _now() -> float:
    return time.clock_gettime(time.CLOCK_BOOTTIME)


class Leasing:
    """It calls `on_change` when `router` has changed by itself."""

    def __init__(self, modelled: RouterInfo, folder: Path, on_change: Callable[[], None]) -> None:
        # With the lease, if there is one. Otherwise the obstacle says why not.
        self.router = modelled
        self.obstacle: Verdict | None = None
        self._modelled = modelled
        self._lease: Lease | None = None
        self._found: Lease | Verdict | None = None
        self._folder = folder
        self._on_change = on_change
        self._boot_id = Path(BOOT_ID).read_text().strip()
        self._timer = asyncio.get_running_loop().call_later(_SECONDS_BETWEEN_LOOKS, self._tick)

    def follow(self, modelled: RouterInfo) -> None:
        self._modelled, self._found = modelled, None
        self._look()

    def stop(self) -> None:
        self._timer.cancel()

    @property
    def remark(self) -> str | None:
        return "the DHCP server names no default route" if self._lease and not self._lease.router else None

    def report(self) -> dict[str, Any] | None:
        if not (lease := self._lease):
            return None
        return {
            "address": str(lease.address),
            "router": lease.router and str(lease.router),
            "server": lease.server and str(lease.server),
            "expires": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(time.time() + lease.end - _now())),
        }

    def _tick(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(_SECONDS_BETWEEN_LOOKS, self._tick)
        before = self.router, self.obstacle
        self._look()
        if (self.router, self.obstacle) != before:
            self._on_change()

    def _look(self) -> None:
        found = leases.parse(read_lease_note(self._folder, self._modelled), self._boot_id, _now())
        if found == self._found:
            return
        self._found = found
        if isinstance(found, Lease) and (why := leases.objection(found, self._modelled)):
            found = Verdict(PortState.ERROR, f"the DHCP server's offer of {found.address} is refused: {why}")
        lease, obstacle = None, None
        if isinstance(found, Lease):
            lease = found
            if not self._lease or self._lease.address != lease.address:
                LOG.info("router %s: its gateway has leased %s", self._modelled.id, lease.address)
        else:
            obstacle = Verdict(found.state, f"its gateway has no address: {found.reason}")
            if obstacle != self.obstacle:
                LOG.warning("router %s: %s", self._modelled.id, obstacle.reason)
        self._lease, self.obstacle = lease, obstacle
        self.router = leases.with_lease(self._modelled, lease)
