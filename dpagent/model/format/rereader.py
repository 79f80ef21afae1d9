"""Reading a model again at the cost of what changed in it.

Whatever is in doubt, and every error or warning, is left to a reading of the whole, so the two always agree.
"""

import contextlib
import dataclasses
import logging
from collections.abc import Iterable, Mapping
from typing import Any

from dpagent.common.layered import edited
from dpagent.common.text import NotText
from dpagent.model.format import trunks
from dpagent.model.format.amending import GroupAmender, RouterAmender
from dpagent.model.format.digest import Digest, digest_of
from dpagent.model.format.edits import Edit, EditFinder
from dpagent.model.format.entries import NeedsWhole
from dpagent.model.format.extensions import FindReader
from dpagent.model.format.foundations import Foundations, changed_servers
from dpagent.model.format.ports import read_port
from dpagent.model.format.problems import ModelError, Problems
from dpagent.model.format.reader import (
    Files,
    Reading,
    Whole,
    cut_off_hosts,
    read_host,
    read_whole,
    underlay_of,
)
from dpagent.model.resources import Model, Port

LOG = logging.getLogger(__name__)


class Rereader:
    """Called with one version of a model after another."""

    def __init__(self, find_reader: FindReader) -> None:
        self._find_reader = find_reader
        self._last: _LastReading | None = None

    def __call__(self, files: Files) -> Reading:
        files, last, self._last = list(files), self._last, None
        if last:
            try:
                reading = last.amend(files)
            except (NeedsWhole, ModelError, NotText):
                pass
            except Exception:
                LOG.exception("the model's edits can't be followed, which is a bug; all of it is read again")
            else:
                self._last = last
                return reading
        whole = read_whole(files, self._find_reader)
        with contextlib.suppress(NeedsWhole):
            self._last = _LastReading(files, whole)
        return whole.reading


class _LastReading:
    """Of no further use once `amend` has raised."""

    def __init__(self, files: list[tuple[str, bytes]], whole: Whole) -> None:
        if whole.reading.warnings:
            raise NeedsWhole
        self._finder = EditFinder(files, whole)
        self._model, self._claims, self._extensions = whole.reading.model, whole.claims, whole.extensions
        # Of all but the extensions' sections.
        self._digest = whole.reading.digest - whole.extensions.digest()
        self._groups = GroupAmender(whole.repetitive, self._finder.ids)
        self._routers = RouterAmender(whole)
        self._foundations = Foundations(self._model)
        self._unreachable = _without_tunnels(self._model, self._model.ports.values())
        self._parents = {name for name, port in self._model.ports.items() if port.sub_ports}
        # Any problem ends its use, so one list serves for all amendments.
        self._problems = Problems()

    def amend(self, files: list[tuple[str, bytes]]) -> Reading:
        edits, before = self._finder.edits(files), self._model
        self._foundations.count(edits["ports"], before, -1)
        self._amend_hosts(edits["hosts"])
        networks = self._foundations.read_networks(
            edits["networks"], self._model, self._claims, self._problems
        )
        self._put("networks", networks)
        self._put("ports", servers := changed_servers(networks, before), Digest())
        for section in ("address_groups", "security_groups"):
            self._put(section, *self._groups.amend(section, edits[section], self._model, self._problems))
        self._foundations.check_removed_groups(edits, self._model)
        ports = self._amend_ports(edits["ports"])
        self._foundations.count(ports, self._model, 1)
        routers, own_ports, digest = self._routers.amend(edits["routers"], ports, self._model, self._problems)
        self._put("routers", routers, digest)
        self._put("ports", own_ports, Digest())
        self._problems.raise_if_any()

        nodes = {name: edit.node for name, edit in edits["extensions"].items()}
        sections = self._extensions.reread(nodes, before, self._model, self._problems)
        self._model = dataclasses.replace(self._model, extensions=sections)
        self._problems.raise_if_any()
        placed = ports | own_ports | servers
        if self._problems.warnings or ((placed or edits["hosts"]) and self._cuts_off_a_host(placed.values())):
            raise NeedsWhole
        return Reading(self._model, [], self._digest + self._extensions.digest())

    def _put(self, section: str, resources: Mapping[str, Any], digest: Digest | None = None) -> None:
        """None removes a resource. `digest` is what they add to the model's, if that is known."""
        if not resources:
            return
        old, entries = self._model, [(section, name) for name in resources]
        self._model = dataclasses.replace(old, **{section: edited(getattr(old, section), resources)})
        self._digest += digest or digest_of(entries, self._model) - digest_of(entries, old)

    def _amend_hosts(self, edits: Mapping[str, Edit]) -> None:
        if not edits:
            return
        self._claims.release("host", edits)
        underlay = underlay_of(self._model.hosts.values())
        hosts = {
            name: read_host(name, node, self._claims, self._problems) if node else None
            for name, (node, _) in edits.items()
        }
        self._put("hosts", hosts)
        if underlay_of(self._model.hosts.values()) != underlay:
            raise NeedsWhole
        if cut_off := {name for name, host in hosts.items() if not (host and host.tunnel_ip)}:
            ports = (each for each in self._model.ports.values() if each.host in cut_off)
            self._unreachable |= _without_tunnels(self._model, ports)

    def _amend_ports(self, edits: Mapping[str, Edit]) -> dict[str, Port | None]:
        if not edits:
            return {}
        self._claims.release("port", edits)
        networks, groups = self._model.networks, self._model.security_groups
        ports = {
            name: read_port(name, node, networks, groups, self._claims, self._problems) if node else None
            for name, (node, _) in edits.items()
        }
        self._problems.raise_if_any()
        self._put("ports", ports)
        self._parents -= edits.keys()
        self._parents |= {name for name, port in ports.items() if port and port.sub_ports}
        merged = self._model.ports
        if any(any(trunks.faults(merged[name], merged, networks)) for name in self._parents):
            raise NeedsWhole
        return ports

    def _cuts_off_a_host(self, ports: Iterable[Port | None]) -> bool:
        self._unreachable |= _without_tunnels(self._model, filter(None, ports))
        return bool(self._unreachable and cut_off_hosts(self._model, self._model.ports.values()))


def _without_tunnels(model: Model, ports: Iterable[Port]) -> set[str]:
    """The hosts that have no tunnel_ip, of those ports that may be on an overlay."""
    hosts = {
        port.host for port in ports if any(each.is_overlay for each in model.networks[port.network].segments)
    }
    return {name for name in hosts - {""} if name not in model.hosts or not model.hosts[name].tunnel_ip}
