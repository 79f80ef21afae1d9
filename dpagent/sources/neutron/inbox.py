"""What the server has sent, and the mirror has yet to take. Its size is bounded, and own ports go first."""

import itertools
import threading

from msgspec import convert

from dpagent.sources.neutron import records
from dpagent.sources.neutron.mirror import DELETED, Mirror
from dpagent.sources.neutron.records import Fields, Notice, Port

# Beyond these, all is dropped and a resync follows. Each allows for about 10 MB.
MOST_NOTICES, MOST_PORTS, MOST_PASSED = 1000, 5000, 50_000
# So that a port of our own never waits for many others to be wired.
REMOTE_PORTS_AT_ONCE = 100
_PASSED_THAT_WAIT = 1000


class Inbox:
    """Any thread may `put`."""

    def __init__(self, mirror: Mirror) -> None:
        # Set when news has been lost, until the next `restart`.
        self.has_gap = False
        # Whether the next `hand_over` is due without any further news.
        self.has_leftovers = False
        self._mirror = mirror
        self._lock = threading.Lock()
        self._notices: list[Notice] = []
        # The newest form of each port: of our own, and of others that are needed.
        self._own: dict[str, Port] = {}
        self._remote: dict[str, Port] = {}
        # Nearly all of a large cloud's news is of no concern here. Only its revisions are kept.
        self._passed: dict[str, float] = {}
        # The server's time of the newest change.
        self._newest = ""

    def restart(self, mirror: Mirror) -> None:
        """Call before a resync fills that mirror: what was sent before now is in the answers that follow."""
        with self._lock:
            self._mirror, self.has_gap = mirror, False
            self._empty()

    def _empty(self) -> None:
        self._notices, self._own, self._remote, self._passed = [], {}, {}, {}

    def put(self, notice: Notice) -> bool:
        """Says whether it should be taken soon."""
        with self._lock:
            try:
                is_news = self._put_ports(*notice)
            except records.MALFORMED:
                is_news = None
            if is_news is None:
                self._notices.append(notice)
            ports = len(self._own) + len(self._remote)
            if len(self._notices) > MOST_NOTICES or ports > MOST_PORTS or len(self._passed) > MOST_PASSED:
                self.has_gap = True
                self._empty()
                return True
            return is_news is not False or len(self._passed) >= _PASSED_THAT_WAIT

    def _put_ports(self, method: str, arguments: Fields) -> bool | None:
        """Says whether any concerns this host. None if the notice is of something else."""
        if method != "push" or any(
            item["versioned_object.name"] != "Port" for item in arguments["resource_list"]
        ):
            return None
        is_deleted = arguments["event_type"] == "deleted"
        return True in [self._put_port(records.data(item), is_deleted) for item in arguments["resource_list"]]

    def _put_port(self, fields: Fields, is_deleted: bool) -> bool:
        mirror, name = self._mirror, convert(fields["id"], str)
        revision = DELETED if is_deleted else fields.get("revision_number") or 0
        waiting = self._own.get(name) or self._remote.get(name)
        # Each change comes in two versions, and not always in order.
        if revision <= max(
            mirror.revision_of(name), self._passed.get(name, -1), waiting.revision if waiting else -1
        ):
            return False
        port = None if is_deleted else records.port(fields)
        self._newest = max(self._newest, fields.get("updated_at") or "")
        is_held = name in mirror.ports or name in mirror.skipped
        for table in (self._own, self._remote, self._passed):
            table.pop(name, None)
        if port and (is_held or mirror.is_needed(port)):
            is_own = mirror.is_own(port) or name in mirror.ports.bound_here
            (self._own if is_own else self._remote)[name] = port
            return True
        self._passed[name] = revision
        return is_held

    def look_back(self) -> None:
        """Call after fetching. A port may have changed, and seemed of no concern, while it was on its way."""
        with self._lock:
            self.has_leftovers |= any(name in self._mirror.ports for name in self._passed)

    def hand_over(self) -> None:
        """Gives the mirror all but the remote ports that are too many for one round."""
        mirror = self._mirror
        with self._lock:
            first = list(itertools.islice(self._remote, REMOTE_PORTS_AT_ONCE))
            ports = [*self._own.values(), *map(self._remote.pop, first)]
            notices, passed, self._notices, self._own, self._passed = self._notices, self._passed, [], {}, {}
            self.has_leftovers = bool(self._remote)
            newest = "" if self.has_gap or self._remote else self._newest
        for port in ports:
            mirror.take_port(port, is_pushed=True)
        for name, revision in passed.items():
            mirror.pass_port(name, revision)
        for notice in notices:
            mirror.take(notice)
        mirror.in_step_until = max(mirror.in_step_until, newest)
