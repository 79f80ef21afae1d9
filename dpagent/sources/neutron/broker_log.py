"""oslo.messaging's own log: passed on to ours, and read as the only sign of an outage.

It reconnects by itself and tells no caller, though pushes are lost meanwhile. Heartbeats would miss an
outage that falls between two. Only the driver's name and a record's level are relied on, never its words.
"""

import logging
import re
import time
from collections.abc import Callable

from dpagent.common.errors import explain

LOG = logging.getLogger(__name__)

_DRIVER = "oslo.messaging._drivers.impl_rabbit"
# Each of a dozen connections complains at every try.
_SECONDS_BETWEEN_REPEATS = 60
_PASSWORD = re.compile(r"(://[^:/\s]*:)\S*@")


def without_password(text: str) -> str:
    return _PASSWORD.sub(r"\1...@", text)


class BrokerLog(logging.Handler):
    def __init__(self, on_outage: Callable[[str], None]) -> None:
        super().__init__(logging.WARNING)
        self._on_outage = on_outage
        self._last_logged: dict[tuple[str, int], float] = {}
        for name in ("oslo.messaging", "oslo_messaging"):
            logging.getLogger(name).propagate = False
            logging.getLogger(name).addHandler(self)

    def emit(self, record: logging.LogRecord) -> None:
        cause = f": {explain(record.exc_info[1])}" if record.exc_info and record.exc_info[1] else ""
        text = without_password(record.getMessage().partition("\n")[0] + cause)
        place, now = (record.pathname, record.lineno), time.monotonic()
        if place not in self._last_logged or now - self._last_logged[place] > _SECONDS_BETWEEN_REPEATS:
            self._last_logged[place] = now
            LOG.log(record.levelno, "oslo.messaging: %s", text)
        if record.name == _DRIVER and record.levelno >= logging.ERROR:
            self._on_outage(text)
