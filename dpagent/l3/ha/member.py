"""This host's part in an HA router's election.

keepalived holds the election, with or without the agent. The agent only sets this host's *standing*,
which keepalived adds to its priority, to say when the host may stand and how good a master it would be.
"""

import asyncio
import contextlib
import logging
import socket
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from dpagent.common.backoff import Backoff
from dpagent.common.errors import Failure, explain
from dpagent.common.files import replace_file
from dpagent.l3.ha.render import HaPlan, Probe
from dpagent.l3.ha.senses import Senses
from dpagent.model.share import HaState
from dpagent.privileged.ha import ABSTAINING, STANDING

LOG = logging.getLogger(__name__)

_WITHOUT_OUTSIDE, _MOST_FOR_TRAFFIC = -100, 80
_SECONDS_FOR_A_REPLY, _PROBES = 0.2, 3
# A peer that answers again may take a while to be heard in the election.
_SECONDS_TO_SETTLE = 30
_SECONDS_TO_LISTEN, _SECONDS_TO_ASK = 0.5, 1.5
# A gateway that has never answered may not exist, so it gets longer.
_MISSES_UNTIL_LOST, _MISSES_UNTIL_DOUBTED = 3, 15


class Conditions(NamedTuple):
    """What the rest of the agent knows."""

    plan: HaPlan
    # keepalived's, while it runs.
    pid: int | None
    # Why this host can't be the master, and why it can't join yet.
    fault: str | None
    awaited: str | None
    # Why it should join only if no other host serves the router.
    incomplete: str | None
    # Why it would be a worse master than a host that has everything.
    lack: str | None
    # The devices on the switch that lead to the router's guests.
    inner_plugs: tuple[str, ...]


class Member:
    def __init__(
        self,
        name: str,
        folder: Path,
        sockets: Sequence[socket.socket],
        conditions: Conditions,
        announce: Callable[[], None],
        wake: Callable[[], None],
    ) -> None:
        self.has_contact = False
        # Set for a router that ran here as a plain one until now.
        self.is_incumbent = False
        self._name = name
        self._file = folder / STANDING
        self._conditions = conditions
        self._announce = announce
        self._wake = wake
        self._standing = self._read_standing()
        self._remark: str | None = None
        self._changed = asyncio.Event()
        self.senses = Senses(sockets, conditions.plan.vrrp, self._state_changed, self.is_able)
        self._task = asyncio.create_task(self._run())
        self._task.add_done_callback(self._ended)

    def _ended(self, task: asyncio.Task[None]) -> None:
        if not task.cancelled():
            LOG.error("%s: it is no longer watched", self._name, exc_info=task.exception())
            self._remark = "the agent no longer watches it; see its log, and restart it"

    def close(self) -> None:
        self._task.cancel()
        self.senses.close()

    @property
    def state(self) -> HaState:
        if self.senses.is_master:
            return HaState.ACTIVE
        return HaState.FAULT if self._standing == ABSTAINING or not self._conditions.pid else HaState.STANDBY

    @property
    def remark(self) -> str | None:
        return self._remark if self._conditions.pid else "keepalived is not running"

    def update(self, conditions: Conditions) -> None:
        if conditions.pid != self._conditions.pid:
            self._standing = self._read_standing()
        if conditions != self._conditions:
            self._conditions = conditions
            self._changed.set()

    def _state_changed(self, is_master: bool) -> None:
        LOG.info("%s: this host %s", self._name, "is the master" if is_master else "has stood down")
        self._changed.set()
        self._wake()

    def _read_standing(self) -> int:
        try:
            return int(self._file.read_text())
        except (OSError, ValueError):
            return ABSTAINING

    def _stand(self, standing: int, remark: str | None = None) -> None:
        before = self._standing, self._remark
        self._remark = remark
        if standing != self._standing:
            try:
                replace_file(self._file, f"{standing}\n", mode=0o644)
                self._standing = standing
            except OSError as error:
                self._remark = f"its standing can't be saved: {explain(error)}"
        if (self._standing, self._remark) != before:
            self._wake()

    async def _pause(self, seconds: float | None) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._changed.wait()

    async def _run(self) -> None:
        while True:
            self._changed.clear()
            conditions = self._conditions
            if self._standing == ABSTAINING:
                await self._try_to_join()
            elif self.senses.is_master:
                await self._lead()
            else:
                standing = ABSTAINING if conditions.fault else _WITHOUT_OUTSIDE if conditions.lack else 0
                self._stand(standing, conditions.fault or conditions.lack)
                await self._pause(None if self._standing == standing else 1)

    async def _answers(self, probe: Probe) -> bool:
        for _ in range(_PROBES):
            if await self.senses.answered([probe], _SECONDS_FOR_A_REPLY):
                return True
        return False

    async def _try_to_join(self) -> None:
        """A host that stood while it can't hear a healthy master would take the router from it."""
        plan, pid, fault, awaited, incomplete, lack, _ = conditions = self._conditions
        why = fault or awaited
        if pid and not why and not self.senses.is_master:
            is_heard = not self.is_incumbent and await self.senses.hears_a_master(_SECONDS_TO_LISTEN)
            is_served = is_heard or (
                not self.is_incumbent and plan.itself and await self._answers(plan.itself)
            )
            if is_served and incomplete:
                why = incomplete
            elif (
                is_served and not is_heard and not await self.senses.hears_a_master(plan.seconds_to_take_over)
            ):
                why = "another host serves it, and can't be heard on the HA network"
            elif conditions == self._conditions:
                self.is_incumbent = False
                self._stand(_WITHOUT_OUTSIDE if lack else 0, lack)
        if self._standing == ABSTAINING:
            self._stand(ABSTAINING, why or self._remark)
            await self._pause(1)

    async def _lead(self) -> None:
        """Watch the peers and the gateway for as long as this host is the master."""
        known: set[Probe] = set()
        misses, patience, next_try, backoff = 0, _MISSES_UNTIL_DOUBTED, 0.0, Backoff(2, 60)
        traffic, calm_since = self._packets_from_guests(), time.monotonic()
        while self.senses.is_master and self._standing != ABSTAINING:
            plan, _, fault, _, _, lack, _ = self._conditions
            probes = [*plan.peers, *filter(None, [plan.gateway])]
            answered = await self.senses.answered(probes, _SECONDS_FOR_A_REPLY)
            peers, known_before = answered.intersection(plan.peers), known
            known, self.has_contact = peers, bool(peers)
            if peers - known_before and self.senses.is_master:
                # That host may have been a master too, and have drawn the traffic.
                self._announce()
                self._wake()
            if plan.gateway is None or plan.gateway in answered:
                misses, patience = 0, _MISSES_UNTIL_LOST
            else:
                misses += 1
            if misses >= patience and plan.gateway:
                lack = lack or f"its gateway {plan.gateway.address} does not answer here"

            # When two masters meet, the one that has the outside wins, and then the busier one.
            standing, now = _WITHOUT_OUTSIDE if lack or misses > 1 else 0, time.monotonic()
            if len(peers) < len(plan.peers):
                traffic, before, calm_since = self._packets_from_guests(), traffic, now
                standing += min(8 * max(traffic - before, 0).bit_length(), _MOST_FOR_TRAFFIC)
            elif now - calm_since < _SECONDS_TO_SETTLE:
                standing = self._standing
            if self._standing != ABSTAINING:
                self._stand(standing, lack)

            if not (fault or lack):
                backoff.reset()
            elif peers and now > next_try:
                next_try = now + backoff.next_pause()
                # A peer that can't be asked may be no better off, unless this host has lost what it had.
                with contextlib.suppress(Failure):
                    await self.hand_over(presumes_able=patience == _MISSES_UNTIL_LOST)
            self._changed.clear()
            if self.senses.is_master:
                await self._pause(plan.seconds_between_checks - _SECONDS_FOR_A_REPLY)

    def _packets_from_guests(self) -> int:
        total = 0
        for plug in self._conditions.inner_plugs:
            with contextlib.suppress(OSError, ValueError):
                total += int(Path(f"/sys/class/net/{plug}/statistics/tx_packets").read_text())
        return total

    async def is_able(self) -> bool:
        """For a master that wants to hand over."""
        conditions, gateway = self._conditions, self._conditions.plan.gateway
        if self.state is not HaState.STANDBY or conditions.lack:
            return False
        has_outside = gateway is None or await self._answers(gateway)
        if self.state is HaState.STANDBY:
            # So that a better standby wins.
            self._stand(0 if has_outside else _WITHOUT_OUTSIDE)
        return has_outside

    async def hand_over(self, *, presumes_able: bool = True) -> None:
        """Raises Failure, and then this host is still the master."""
        peers = self._conditions.plan.peers
        present = {probe.address for probe in peers if await self._answers(probe)}
        answers = await self.senses.ask_if_able(present, _SECONDS_TO_ASK)
        if not any(answers.get(peer, presumes_able) for peer in present):
            raise Failure("no standby can take over" if present else "no standby answers on the HA network")
        LOG.info("%s: handing over%s", self._name, f", as {self._remark}" if self._remark else "")
        self._stand(ABSTAINING, "it is handing over")
        if self._standing != ABSTAINING:
            raise Failure(str(self._remark))
        self._changed.set()

    async def await_successor(self) -> None:
        """Call after `hand_over`. If nobody took over, this host has joined again and is the master."""
        seconds = self._conditions.plan.seconds_to_take_over
        if not await self.senses.hears_a_master(2 * seconds) or self.senses.is_master:
            raise Failure("no standby took over, so this host takes the router back")
