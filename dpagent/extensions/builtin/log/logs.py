"""What is to be logged, as the model file and Neutron say it."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from dpagent.extensions.api import Decision, Port, Section

DESCRIPTIONS = {
    "logs": "Logs, by id. One with neither ports nor security_groups is for all that have port security.",
    "event": "What to log: new connections, dropped packets, or all, which is the default.",
    "ports": "Only these ports.",
    "security_groups": "Only the ports in these groups, and only the connections that these groups allow.",
    "enabled": "With false, it logs nothing.",
}
_Key = tuple[str, str | None]


class LogEntry(NamedTuple):
    """A port is logged if it meets all the conditions that are not empty."""

    id: str
    event: str
    ports: frozenset[str] = frozenset()
    groups: frozenset[str] = frozenset()
    project_id: str | None = None

    @property
    def has_drops(self) -> bool:
        return self.event != "accept"

    @property
    def has_connections(self) -> bool:
        return self.event != "drop"

    def covers(self, port: Port) -> bool:
        return (
            (not self.ports or port.id in self.ports)
            and (not self.groups or not self.groups.isdisjoint(port.security_groups or ()))
            and self.project_id in (None, port.project_id)
        )

    def wants(self, decision: Decision) -> bool:
        """No one group drops a packet, so a drop belongs to all the groups of its port."""
        if not decision.is_allowed:
            return self.has_drops
        return self.has_connections and not (self.groups and self.groups.isdisjoint(decision.security_groups))


def read_logs(section: Section) -> list[LogEntry]:
    entries = []
    for name, log in section.entries("logs").items():
        event = log.get("event", log.one_of("accept", "drop", "all")) or "all"
        ports, groups = log.each("ports", log.port), log.each("security_groups", log.security_group)
        # A list that a template has left empty must not turn into a log of every port.
        is_empty = (log.has("ports") and not ports) or (log.has("security_groups") and not groups)
        if log.get("enabled", log.boolean) is not False and not is_empty:
            entries.append(LogEntry(name, event, frozenset(ports), frozenset(groups)))
    return entries


def cut_down(log: Mapping[str, Any]) -> dict[str, str | None] | None:
    """What matters of one of Neutron's logs. None if it logs no security group."""
    if not log["enabled"] or log["resource_type"] != "security_group":
        return None
    return {name: log[name] for name in ("event", "target_id", "resource_id", "project_id")}


def from_neutron(name: str, log: Mapping[str, Any]) -> LogEntry:
    ports, groups = (frozenset(filter(None, [log[key]])) for key in ("target_id", "resource_id"))
    project_id = None if ports or groups else log["project_id"] or ""
    return LogEntry(name, log["event"].lower(), ports, groups, project_id)


class Logs:
    """Indexed, since a host holds those of the whole cloud."""

    def __init__(self, entries: Iterable[LogEntry]) -> None:
        self._index: defaultdict[_Key, list[LogEntry]] = defaultdict(list)
        for entry in entries:
            keys: list[_Key] = [("port", name) for name in entry.ports]
            keys = keys or [("group", name) for name in entry.groups]
            for key in keys or [("project", entry.project_id)]:
                self._index[key].append(entry)

    def of(self, port: Port) -> list[LogEntry]:
        """A port without port security has nothing to log."""
        if not port.port_security_enabled:
            return []
        keys = [("port", port.id), ("project", port.project_id), ("project", None)]
        keys += [("group", name) for name in port.security_groups or ()]
        found = {entry for key in keys for entry in self._index.get(key, ()) if entry.covers(port)}
        return sorted(found, key=lambda entry: entry.id)
