"""Hybrid-plugged ports: once our flows filter one, Neutron's iptables rules for it go."""

import asyncio
import logging
from collections.abc import Callable, Iterable

from dpagent.host.worker import Worker
from dpagent.privileged import hybrid as verbs

LOG = logging.getLogger(__name__)


class HybridPorts:
    def __init__(self, wake: Callable[[], None]) -> None:
        self._pending: set[str] = set()
        self._worker = Worker("iptables rules of hybrid ports", self._release, wake)

    @property
    def is_idle(self) -> bool:
        return self._worker.is_idle

    @property
    def problem(self) -> str | None:
        error = self._worker.error
        return error and f"Neutron's iptables rules may still filter hybrid ports: {error}"

    def now_filtered(self, interfaces: Iterable[str]) -> None:
        """Call with the interfaces whose flows have just been committed."""
        if new := {name for name in interfaces if verbs.DEVICE.fullmatch(name)}:
            self._pending |= new
            self._worker.request()

    async def _release(self) -> None:
        batch = sorted(self._pending)
        if removed := await asyncio.to_thread(verbs.release_ports, batch):
            LOG.info("takeover: %d of Neutron's iptables rules are removed", removed)
        self._pending.difference_update(batch)
