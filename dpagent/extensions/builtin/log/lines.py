"""The lines of the log, and where they go."""

import json
import logging
import os
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from typing import NamedTuple

from dpagent.extensions.api import Decision

LOG = logging.getLogger(__name__)

_FIELDS = (
    *("direction", "protocol", "source", "source_port", "destination", "destination_port"),
    *("icmp_type", "icmp_code", "source_mac", "destination_mac", "cause", "reason"),
)


class Line(NamedTuple):
    time: float
    text: str


def _word(value: object) -> str:
    """No text of a tenant's can end its field or its line."""
    text = str(value)
    return text if text and text.isprintable() and set(text).isdisjoint(' "=') else json.dumps(text)


def decision_line(decision: Decision, project_id: str | None, log_ids: Iterable[str]) -> Line:
    """It begins with the fields that Neutron's agent writes, for the parsers that people have."""
    head = (
        f"action={'ACCEPT' if decision.is_allowed else 'DROP'} project_id={_word(project_id)} "
        f"log_resource_ids={list(log_ids)} vm_port={_word(decision.port_id)}"
    )
    fields = (f"{name}={_word(value)}" for name in _FIELDS if (value := getattr(decision, name)) is not None)
    return Line(decision.time, " ".join([head, *fields]))


def skipped_line(time: float, count: int, project_id: str | None, port_ids: Iterable[str]) -> Line:
    return Line(time, f"skipped={count} project_id={_word(project_id)} vm_ports={sorted(port_ids)}")


def write(path: str | None, lines: Sequence[Line]) -> None:
    """With no path, to the agent's own log. Raises OSError."""
    if not path:
        for line in lines:
            LOG.info("%s", line.text)
        return
    data = "".join(
        f"{datetime.fromtimestamp(time, UTC).isoformat(timespec='milliseconds')} {text}\n"
        for time, text in lines
    ).encode()
    # Opened for each batch, so that logrotate need not tell anybody.
    with open(path, "ab+", buffering=0, opener=lambda name, flags: os.open(name, flags, 0o640)) as file:
        # A disk that filled up may have cut the last line short.
        size = os.fstat(file.fileno()).st_size
        if data and size and os.pread(file.fileno(), 1, size - 1) != b"\n":
            data = b"\n" + data
        while data:
            data = data[file.write(data) :]
