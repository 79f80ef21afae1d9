"""Telling systemd that the host is wired, that the agent is alive, and how things stand."""

import asyncio
import contextlib
import os
import socket
import time
from collections import Counter
from typing import NoReturn

from dpagent.agent.loop import Agent
from dpagent.model.resources import is_derived

# With no model from anywhere, the boot must go on: the control plane may be waiting for this host.
_SECONDS_TO_WAIT_FOR_A_MODEL = 10
_SECONDS_BETWEEN_STATUSES = 1


class Notifier:
    def __init__(self, address: str, agent: Agent) -> None:
        self._address = f"\0{address[1:]}" if address.startswith("@") else address
        self._agent = agent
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
        asyncio.get_running_loop().call_later(_SECONDS_TO_WAIT_FOR_A_MODEL + 0.1, self._agent.wake)
        self._agent.wake()

    async def run(self) -> NoReturn:
        if period := int(os.environ.get("WATCHDOG_USEC") or 0) / 1e6 / 3:
            self._pet_the_watchdog(period)
        agent, shown = self._agent, None
        self._start_waiting()
        while True:
            stepped = agent.next_step()
            if not self._is_ready and self._is_wired(has_waited=time.monotonic() >= self._patient_until):
                self._is_ready = True
                self.send("READY=1")
            if (line := self._status()) != shown:
                self.send(f"STATUS={line}")
                shown = line
            if self._is_ready:
                await asyncio.sleep(_SECONDS_BETWEEN_STATUSES)
            await stepped.wait()

    def _is_wired(self, *, has_waited: bool) -> bool:
        agent = self._agent
        if agent.source.has_model:
            return agent.why_not_wired() is None and (
                has_waited or agent.is_converged or not agent.source.is_connected
            )
        return agent.wiring.own_bridges_are_ready() and (has_waited or agent.source.is_idle)

    def _pet_the_watchdog(self, period: float) -> None:
        self.send("WATCHDOG=1")
        asyncio.get_running_loop().call_later(period, self._pet_the_watchdog, period)

    def _status(self) -> str:
        agent = self._agent
        states = Counter(
            agent.verdict(port_id).state for port_id in agent.view.verdicts if not is_derived(port_id)
        )
        ports = ", ".join(f"{count} {state}" for state, count in sorted(states.items())) or "none"
        source = None if agent.source.is_connected else "offline"
        if agent.source.error:
            source = "the newest model is refused"
        return " ".join("; ".join(filter(None, (agent.why_not_wired() or f"ports: {ports}", source))).split())
