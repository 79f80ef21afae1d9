"""The history's files: a line of JSON for each entry. Every function blocks."""

import contextlib
import os
from collections.abc import Iterable, Iterator
from enum import StrEnum
from pathlib import Path

import msgspec

from dpagent.agent.state import history_path

_FORMAT = 1
# Each journal has two files of about this size.
MOST_BYTES = 2 * 1024 * 1024


class Subject(StrEnum):
    HOST = "host"
    BRIDGE = "bridge"
    PHYSNET = "physnet"
    PORT = "port"
    GROUP = "security group"
    MEMBERS = "members of"
    ROUTER = "router"
    SEGMENT = "segment"


class Event(StrEnum):
    STARTED = "started"
    STOPPED = "stopped"
    ADDED = "added"
    CHANGED = "changed"
    REMOVED = "removed"
    STATE = "state"
    FAILOVER = "failover"
    OUTAGE = "outage"
    RECOVERED = "recovered"
    WARNING = "warning"
    CLEARED = "cleared"
    REPAIR = "repair"


class Entry(msgspec.Struct, frozen=True, omit_defaults=True):
    format: int
    time: float
    kind: Subject
    id: str
    event: Event
    detail: str
    name: str = ""
    # The security groups that a port is in, or whose rules name a set.
    groups: tuple[str, ...] = ()
    # Of all that is known of the resource, so that the next agent can tell what changed in between.
    digest: int = 0


def entry(time: float, kind: Subject, resource: str, event: Event, detail: str) -> Entry:
    return Entry(_FORMAT, time, kind, resource, event, detail)


# Apart, so that tenants' changes can't push an outage out, nor a busy cloud's members a port's states.
_JOURNALS = {Subject.PORT: "ports", Subject.GROUP: "groups", Subject.MEMBERS: "members"}
_OF_THE_HOST = "host"


def journal_of(each: Entry) -> str:
    return _JOURNALS.get(each.kind, _OF_THE_HOST)


def _paths(state_path: Path, journal: str) -> tuple[Path, Path]:
    folder = history_path(state_path)
    return folder / f"{journal}.old.jsonl", folder / f"{journal}.jsonl"


def append(state_path: Path, journal: str, entries: Iterable[Entry]) -> None:
    """Raises OSError, and then has written none of them."""
    older, newer = _paths(state_path, journal)
    newer.parent.mkdir(mode=0o700, exist_ok=True)
    data = msgspec.json.Encoder().encode_lines(entries)[-MOST_BYTES:]
    if newer.exists() and newer.stat().st_size + len(data) > MOST_BYTES:
        newer.replace(older)
    with newer.open("a+b", buffering=0) as file:
        size = file.tell()
        # A crash may have cut the last line short.
        if size and os.pread(file.fileno(), 1, size - 1) != b"\n":
            data = b"\n" + data
        try:
            while data:
                data = data[file.write(data) :]
        except OSError:
            file.truncate(size)
            raise


def read(state_path: Path) -> Iterator[Entry]:
    """Each journal's entries in their order, without the lines that are damaged or of a later format."""
    decoder = msgspec.json.Decoder(Entry)
    for journal in (_OF_THE_HOST, *_JOURNALS.values()):
        for path in _paths(state_path, journal):
            with contextlib.suppress(FileNotFoundError, NotADirectoryError), path.open("rb") as file:
                for line in file:
                    with contextlib.suppress(msgspec.DecodeError, ValueError):
                        if (found := decoder.decode(line)).format == _FORMAT:
                            yield found
