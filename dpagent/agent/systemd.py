"""Telling systemd that the host is wired, that the agent is alive, and how things stand."""

import asyncio
import contextlib
import os
import socket
import time
from collections import Counter
from collections.abc import Callable
from typing import NoReturn

from dpagent.agent.loop import Loop
from dpagent.agent.snapshot import Snapshot
from dpagent.model.resources import is_derived

# With no model from anywhere, the boot must go on: the control plane may be waiting for this host.
_SECONDS_TO_WAIT_FOR_A_MODEL = 10
_SECONDS_BETWEEN_STATUSES = 1


class Notifier:
    def __init__(self, address: str, loop: Loop, take_snapshot: Callable[[], Snapshot]) -> None:
        self._address = f"\0{address[1:]}" if address.startswith("@") else address
        self._loop = loop
        self._take_snapshot = take_snapshot
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
        self._is_ready = False
        self._patient_until = 0.0

    def send(self, *lines: str) -> None:
        with contextlib.suppress(OSError):
            self._socket.sendto("\n".join(lines).encode(), self._address)

    def reloading(self) -> None:
        if self._is_ready:
            self._is_ready = False
            self.send("RELOADING=1", f"MONOTONIC_USEC={time.monotonic_ns() // 1000}")
            self._start_waiting()

    def _start_waiting(self) -> None:
        self._patient_until = time.monotonic() + _SECONDS_TO_WAIT_FOR_A_MODEL
        asyncio.get_running_loop().call_later(_SECONDS_TO_WAIT_FOR_A_MODEL + 0.1, self._loop.wake)
        self._loop.wake()

    async def run(self) -> NoReturn:
        if period := int(os.environ.get("WATCHDOG_USEC") or 0) / 1e6 / 3:
            self._pet_the_watchdog(period)
        shown = None
        self._start_waiting()
        while True:
            news, snapshot = self._loop.next_news(), self._take_snapshot()
            if not self._is_ready and _is_wired(snapshot, has_waited=time.monotonic() >= self._patient_until):
                self._is_ready = True
                self.send("READY=1")
            if (line := _status(snapshot)) != shown:
                self.send(f"STATUS={line}")
                shown = line
            if self._is_ready:
                await asyncio.sleep(_SECONDS_BETWEEN_STATUSES)
            await news.wait()

    def _pet_the_watchdog(self, period: float) -> None:
        # Whatever the switch does: restarting the agent would not mend it.
        self.send("WATCHDOG=1")
        asyncio.get_running_loop().call_later(period, self._pet_the_watchdog, period)


def _is_wired(snapshot: Snapshot, *, has_waited: bool) -> bool:
    source = snapshot.source
    if source.has_model:
        return not snapshot.obstacle and (has_waited or snapshot.is_converged or not source.is_connected)
    return snapshot.has_bridges and (has_waited or source.is_idle)


def _status(snapshot: Snapshot) -> str:
    states = Counter(verdict.state for name, verdict in snapshot.ports.items() if not is_derived(name))
    ports = ", ".join(f"{count} {state}" for state, count in sorted(states.items())) or "none"
    source = None if snapshot.source.is_connected else "offline"
    if snapshot.source.error:
        source = "the newest model is refused"
    return " ".join("; ".join(filter(None, (snapshot.obstacle or f"ports: {ports}", source))).split())
