"""One running `dpagent monitor`, and the lines that it is sent."""

import asyncio
import json
import time
from datetime import UTC, datetime

from dpagent.common.errors import Failure
from dpagent.model.decisions import Decision, Topic

_MOST_BYTES_UNREAD = 64 * 1024
_PACKET_FIELDS = (
    *("source_mac", "destination_mac", "protocol", "source", "destination"),
    *("source_port", "destination_port", "icmp_type", "icmp_code"),
)


def _moment(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="milliseconds")


def _line(report: dict[str, object]) -> bytes:
    return json.dumps(report, default=str).encode() + b"\n"


def line_for(decision: Decision, port_name: str | None) -> bytes:
    return _line(
        {
            "time": _moment(decision.time),
            "verdict": "allowed" if decision.is_allowed else "dropped",
            "port": decision.port_id,
            "port_name": port_name,
            "direction": decision.direction,
            **{name: getattr(decision, name) for name in _PACKET_FIELDS},
            "cause": decision.cause,
            "reason": decision.reason,
            "security_groups": decision.security_groups,
        }
    )


class Watcher:
    """What it is too slow to read is skipped, so that it costs the agent no memory."""

    def __init__(self, port_id: str | None, shows_allowed: bool, writer: asyncio.StreamWriter) -> None:
        self.port_id = port_id
        self.shows_allowed = shows_allowed
        self._writer = writer
        self._is_started = False
        self._skipped = 0
        self._failure: Failure | None = None
        self._has_news = asyncio.Event()
        writer.transport.set_write_buffer_limits(_MOST_BYTES_UNREAD)

    def wants(self, topic: Topic) -> bool:
        is_its_port = self.port_id in (None, topic.port_id)
        return self._is_started and is_its_port and (self.shows_allowed or not topic.is_allowed)

    def start(self) -> None:
        """Call when the switch has its flows."""
        if not self._is_started:
            self._is_started = True
            self.send(_line({"watching": self.port_id}))

    def send(self, line: bytes) -> None:
        if self._writer.transport.get_write_buffer_size() > _MOST_BYTES_UNREAD:
            self.skip(1)
        elif not self._writer.is_closing():
            self._writer.write(line)

    def skip(self, count: int) -> None:
        self._skipped += count
        self._has_news.set()

    def fail(self, failure: Failure) -> None:
        self._failure = failure
        self._has_news.set()

    async def keep_informed(self) -> None:
        """Says how many were skipped, once it reads again. Raises OSError if it is gone."""
        while True:
            await self._has_news.wait()
            await self._writer.drain()
            self._has_news.clear()
            if self._failure:
                raise self._failure
            skipped, self._skipped = self._skipped, 0
            self._writer.write(_line({"time": _moment(time.time()), "skipped": skipped}))
