"""Whether Open vSwitch is there. Most other checks mean nothing without it."""

from dpagent.agent.agent import Agent
from dpagent.agent.health.base import Ages, Checker
from dpagent.agent.health.rows import Check, Result, Row
from dpagent.agent.loop import Phase

_SECONDS_TO_RESTART = 4


class Switch(Checker):
    subject = "switch"

    def __init__(self, agent: Agent) -> None:
        super().__init__(agent)
        self._outages = Ages[str]()

    async def look(self) -> list[Row]:
        outage = self.outage
        ages = self._outages.of([self.host] if outage else [])
        if outage and ages[self.host] >= _SECONDS_TO_RESTART:
            return [Row(Check.SWITCH, self.host, Result.FAILED, outage)]
        if outage or self.agent.loop.phase < Phase.COMMITTED:
            return []
        return [Row(Check.SWITCH, self.host, Result.OK, "Open vSwitch answers")]
