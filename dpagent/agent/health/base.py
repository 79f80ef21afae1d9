"""What the kinds of check have in common."""

import functools
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import ClassVar, Generic, TypeVar

from dpagent.agent.agent import Agent
from dpagent.agent.health.rows import Row
from dpagent.common.errors import Failure
from dpagent.model.share import LocalPort
from dpagent.ovs.pipeline import symptoms

K = TypeVar("K", bound=Hashable)
T = TypeVar("T")


class Checker(ABC):
    # What it looks at, to follow "the".
    subject: ClassVar[str]

    def __init__(self, agent: Agent) -> None:
        self.agent = agent
        self.host = agent.settings.host
        # Takes all its rows, if they change between two looks.
        self.on_news: Callable[[Iterable[Row]], None] = lambda rows: None

    @abstractmethod
    async def look(self) -> Iterable[Row]:
        """All its rows. It is called every few seconds, and raises Failure if it can't tell."""

    def cached(self, compute: Callable[[], T]) -> Callable[[], T]:
        """For what depends only on the agent's own state. An idle agent then goes through no port."""
        by_version = functools.lru_cache(maxsize=1)(lambda version: compute())
        return lambda: by_version(self.agent.loop.version)

    def guests(self) -> Iterator[LocalPort]:
        """The wired ports, without those of routers and DHCP servers."""
        return (local for local in self.agent.ports.committed.values() if not local.port.device_owner)

    @property
    def outage(self) -> str | None:
        return self.agent.silent_daemon or self.agent.database.obstacle or self.agent.dataplane.obstacle

    def require_switch(self) -> None:
        if outage := self.outage:
            raise Failure(outage)

    async def read_symptoms(self) -> symptoms.Symptoms:
        self.require_switch()
        bridge = self.agent.dataplane.bridges.get(self.agent.settings.switch.integration_bridge)
        if not (bridge and bridge.channel):
            raise Failure("the integration bridge is not connected")
        return symptoms.read(await bridge.channel.exchange(symptoms.QUESTION))


class Ages(Generic[K]):
    """Tells a lasting fault from a passing state."""

    def __init__(self) -> None:
        self._since: dict[K, float] = {}

    def of(self, present: Iterable[K]) -> dict[K, int]:
        """For how many seconds each has been present, in every call."""
        now = time.monotonic()
        self._since = {key: self._since.get(key, now) for key in present}
        return {key: round(now - since) for key, since in self._since.items()}
