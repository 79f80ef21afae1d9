"""The mirror on disk: a whole copy, and a small file of what has changed since that was written.

Each file is replaced in one step, and the second names the first, so a crash leaves a complete version.
"""

import contextlib
import os
import uuid
from pathlib import Path
from typing import Any

from msgspec import Struct, structs

from dpagent.common.layered import differing
from dpagent.common.state_file import StateFile
from dpagent.sources import cache
from dpagent.sources.neutron import records

_TABLES = "ports", "networks", "groups", "address_groups", "routers", "tunnel_ips", "routing_macs", "trunks"
# Replacing a file at all costs about as much as writing this many records.
_COST_OF_A_FILE = 32


class Cloud(Struct, frozen=True):
    host: str
    ports: dict[str, records.Port]
    networks: dict[str, records.Network]
    groups: dict[str, records.SecurityGroup]
    address_groups: dict[str, records.AddressGroup]
    routers: dict[str, records.Router]
    tunnel_ips: dict[str, str | None]
    knows_routers: bool
    dhcp_networks: list[str]
    plugged: list[str]
    dns_domain: str | None = None
    routing_macs: dict[str, str] = {}
    trunks: dict[str, records.Trunk] = {}


class _Whole(Struct):
    model: Cloud
    # None in format 1, whose readers would overlook the changes.
    generation: str | None = None


class _Changes(Struct):
    generation: str
    # Its tables have only the records that differ.
    changed: Cloud
    removed: dict[str, list[str]]
    # For each group of which `changed` has only the new rules: the ids of those that have gone.
    removed_rules: dict[str, list[str]] = {}


def _from_format_1(fields: dict[str, Any]) -> dict[str, Any]:
    routers = dict(fields["model"]).get("routers")
    return {"model": fields["model"] | {"routers": routers or {}, "knows_routers": routers is not None}}


def _changes(generation: str, old: Cloud, new: Cloud) -> _Changes:
    changed, removed = {}, {}
    for table in _TABLES:
        before, now = getattr(old, table), getattr(new, table)
        keys = differing(before, now)
        changed[table] = {key: now[key] for key in keys if key in now}
        removed[table] = sorted(key for key in keys if key not in now)
    removed_rules = {}
    for name in changed["groups"].keys() & old.groups.keys():
        before, now = set(old.groups[name].rules), set(new.groups[name].rules)
        changed["groups"][name] = structs.replace(new.groups[name], rules=tuple(now - before))
        removed_rules[name] = sorted(rule.id for rule in before - now)
    return _Changes(generation, structs.replace(new, **changed), removed, removed_rules)


def _applied(old: Cloud, changes: _Changes) -> Cloud:
    tables = {table: getattr(old, table) | getattr(changes.changed, table) for table in _TABLES}
    for table, held in tables.items():
        for key in changes.removed.get(table, ()):
            held.pop(key, None)
    for name in changes.removed_rules.keys() & old.groups.keys() & tables["groups"].keys():
        part = tables["groups"][name]
        rules = old.groups[name].amended(set(changes.removed_rules[name]), part.rules).rules
        tables["groups"][name] = structs.replace(part, rules=rules)
    return structs.replace(changes.changed, **tables)


def _size(cloud: Cloud) -> int:
    """About what it costs to write, in ports."""
    rules = sum(len(group.rules) for group in cloud.groups.values())
    hosts = len(cloud.tunnel_ips) + len(cloud.routing_macs)
    return sum(len(getattr(cloud, table)) for table in _TABLES) - hosts + hosts // 10 + rules // 2


class SavedCloud:
    """Its methods block, and one is called at a time."""

    def __init__(self, state_path: Path) -> None:
        self.path = cache.cloud_cache_path(state_path)
        self._whole_file = StateFile(self.path, _Whole, 2, {1: _from_format_1}, is_large=True)
        self._changes_file = StateFile(
            cache.cloud_changes_path(state_path), _Changes, 2, {1: dict}, is_large=True
        )
        self._whole: _Whole | None = None
        self._latest: Cloud | None = None
        self._records_written = 0

    def load(self) -> Cloud | None:
        """Raises UnusableState."""
        cache.refuse_if_emptied(self.path)
        if whole := self._whole_file.load():
            changes = self._changes_file.load()
            self._whole, self._latest = whole, whole.model
            if changes and changes.generation == whole.generation:
                self._latest = _applied(whole.model, changes)
        return self._latest

    def save(self, cloud: Cloud) -> None:
        """Raises Failure."""
        if cloud == self._latest:
            return
        whole, self._whole, self._latest = self._whole, None, None
        with cache.emptied_on_failure(self.path):
            if not (whole and self._save_changes(whole, cloud)):
                whole, self._records_written = _Whole(cloud, uuid.uuid4().hex), 0
                self._whole_file.save(whole)
                self._changes_file.path.unlink(missing_ok=True)
        self._whole, self._latest = whole, cloud
        self.confirm()

    def _save_changes(self, whole: _Whole, cloud: Cloud) -> bool:
        """Declines once the changes have cost as much, in all, as a new whole copy does."""
        if not whole.generation:
            return False
        changes = _changes(whole.generation, whole.model, cloud)
        removed = sum(map(len, (*changes.removed.values(), *changes.removed_rules.values())))
        self._records_written += _COST_OF_A_FILE + _size(changes.changed) + removed
        if is_cheaper := self._records_written < _size(cloud):
            self._changes_file.save(changes)
        return is_cheaper

    def confirm(self) -> None:
        """The whole copy's time says when the saved model was last known to be the newest."""
        with contextlib.suppress(OSError):
            os.utime(self.path)
