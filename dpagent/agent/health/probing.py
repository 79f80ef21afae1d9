"""Sending the probes for peers and gateways, which share one budget."""

import asyncio
import time
from collections.abc import Iterator

from dpagent.agent.agent import Agent
from dpagent.agent.health import gateways, peers
from dpagent.agent.health.base import Checker
from dpagent.agent.health.gateways import Asker, Gateway
from dpagent.agent.health.peers import Peer, Peers
from dpagent.agent.health.rows import Check, Result, Row
from dpagent.agent.health.schedule import SECONDS_BETWEEN_BATCHES, Finding, Schedule
from dpagent.common.errors import Failure
from dpagent.privileged import reachability
from dpagent.privileged.context import helper_problem
from dpagent.privileged.reachability import Ping, Solicitation

_SMALL = 64


class Probing(Checker):
    subject = "peers and gateways"

    def __init__(self, agent: Agent) -> None:
        super().__init__(agent)
        self._peers = Peers(agent.view)
        self._gateways: dict[Gateway, list[Asker]] = {}
        self._gateway_macs: dict[Gateway, str] = {}
        self._schedule = Schedule[Peer | Gateway]()
        self._current = self.cached(lambda: (gateways.current(agent), self._peers.current()))
        self._basis: object = None
        self._sending: asyncio.Task[None] | None = None

    async def look(self) -> list[Row]:
        schedule, now = self._schedule, time.monotonic()
        if (current := self._current()) != self._basis:
            self._gateways, known_peers = self._basis = current
            self._gateway_macs = {key: self._gateway_macs.get(key, "") for key in self._gateways}
            wanted: list[Peer | Gateway] = [*self._gateways, *known_peers]
            schedule.set_targets({key: isinstance(key, Peer) for key in wanted}, now)
        schedule.expire(now)
        ended = None
        if self._sending and self._sending.done():
            ended, self._sending = self._sending, None
        if schedule.targets and not self._sending:
            self._sending = asyncio.create_task(self._keep_sending())
        if ended:
            ended.result()
        if schedule.targets and (problem := helper_problem()):
            raise Failure(problem)
        return list(self._rows())

    def _rows(self) -> Iterator[Row]:
        targets, is_behind = self._schedule.targets, False
        for key, target in targets.items():
            if target.finding is Finding.OVERDUE:
                is_behind = True
            elif target.finding and isinstance(key, Peer):
                yield from peers.rows(key, target.finding)
        yield from gateways.rows(self._gateways, {key: targets[key] for key in self._gateways})
        if is_behind:
            reason = f"some {self.subject} have not been probed lately, and have no row"
            yield Row(Check.CHECKS, self.subject, Result.WARNING, reason)

    async def _keep_sending(self) -> None:
        schedule = self._schedule
        while schedule.targets:
            batch = schedule.next_batch(time.monotonic())
            if schedule.note(await self._ask(batch), time.monotonic()):
                self.on_news(self._rows())
            await asyncio.sleep(schedule.seconds_until_due(time.monotonic()))

    async def _ask(self, batch: list[Peer | Gateway]) -> dict[Peer | Gateway, bool | None]:
        pinged = [key for key in batch if isinstance(key, Peer)]
        solicited = [key for key in batch if isinstance(key, Gateway)]
        if batch:
            switch = self.agent.settings.switch
            await asyncio.to_thread(
                reachability.send,
                str(switch.local_ip),
                switch.dont_fragment,
                list(map(self._ping, pinged)),
                list(map(self._solicitation, solicited)),
            )
        # The helper has few threads, so it is not the one to wait.
        await asyncio.sleep(SECONDS_BETWEEN_BATCHES)
        echoes, macs = await asyncio.to_thread(reachability.collect) if batch else ([], [])
        answers: dict[Peer | Gateway, bool | None] = dict(zip(pinged, echoes, strict=True))
        for gateway, mac in zip(solicited, macs, strict=True):
            answers[gateway] = None if mac is None else bool(mac)
            self._gateway_macs[gateway] = mac or ""
        return answers

    def _ping(self, peer: Peer) -> Ping:
        return Ping(peer.address, _SMALL if self._schedule.targets[peer].gets_small else peer.size)

    def _solicitation(self, gateway: Gateway) -> Solicitation:
        """Once the gateway's MAC is known, no other machine on the external network is disturbed."""
        asker, known = self._gateways[gateway][0], self._gateway_macs.get(gateway, "")
        return Solicitation(asker.namespace, asker.device, asker.mac, asker.address, known, gateway.address)
