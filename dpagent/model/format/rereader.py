"""Reading a model again at the cost of what changed in it.

Whatever is in doubt, and every error or warning, is left to a reading of the whole, so the two always agree.
"""

import contextlib
import dataclasses
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Set
from typing import Any, TypeVar

from dpagent.common import layered
from dpagent.common.text import NotText, decode
from dpagent.model.format import trunks
from dpagent.model.format.digest import Entry, digest_of
from dpagent.model.format.document import DocumentParser, Node
from dpagent.model.format.entries import (
    Block,
    NeedsWhole,
    changed_entries,
    check_cuts,
    cut,
    cut_like,
    entries_of,
    entry_id,
)
from dpagent.model.format.groups import read_address_group, read_security_group
from dpagent.model.format.listings import LISTS, Listing, find_listing
from dpagent.model.format.ports import read_port
from dpagent.model.format.problems import ModelError, Problems
from dpagent.model.format.reader import (
    Files,
    FindReader,
    Reading,
    Whole,
    cut_off_hosts,
    read_extensions,
    read_host,
    read_whole,
    underlay_of,
)
from dpagent.model.format.record import Record
from dpagent.model.format.routers import Known, read_router
from dpagent.model.resources import Model, Port

_T = TypeVar("_T")
# Everything else rests on networks.
_AMENDABLE = ("hosts", "address_groups", "security_groups", "ports", "routers", "extensions")
# By section and id: the new text of an entry, or None for one that is gone.
_Edits = defaultdict[str, dict[str, str | None]]


class Rereader:
    """Called with one version of a model after another."""

    def __init__(self, find_reader: FindReader) -> None:
        self._find_reader = find_reader
        self._last: _LastReading | None = None

    def __call__(self, files: Files) -> Reading:
        files, last, self._last = list(files), self._last, None
        if last:
            with contextlib.suppress(NeedsWhole, ModelError, NotText):
                reading = last.amend(files, self._find_reader)
                self._last = last
                return reading
        whole = read_whole(files, self._find_reader)
        with contextlib.suppress(NeedsWhole):
            self._last = _LastReading(files, whole)
        return whole.reading


class _LastReading:
    """Of no further use once `amend` has raised."""

    def __init__(self, files: list[tuple[str, bytes]], whole: Whole) -> None:
        if whole.reading.warnings or not whole.parser.is_plain:
            raise NeedsWhole
        self._model, self._claims, self._values = whole.reading.model, whole.claims, whole.parser.values
        self._digest = whole.reading.digest
        self._ids = {section: set(nodes) for section, nodes in whole.sections.items()}
        self._unreachable = _without_tunnels(self._model, self._model.ports.values())
        self._parents = {name for name, port in self._model.ports.items() if port.sub_ports}
        # These are read again whenever what they name changes.
        self._nodes = {section: whole.sections[section] for section in ("routers", "extensions")}
        self._files: dict[str, list[Block]] = {}
        self._listings: dict[Entry, Listing] = {}
        for (name, data), root in zip(files, whole.roots, strict=True):
            self._files[name] = cut(decode(data))
            check_cuts(self._files[name], root)
            for block in self._files[name]:
                if block.section in LISTS:
                    texts = {entry_id(each): each for each in entries_of(block)}
                    self._note_listings(block.section, texts, whole.sections[block.section], whole.repetitive)

    def _note_listings(
        self, section: str, texts: Mapping[str, str | None], nodes: Mapping[str, Node], repetitive: Set[str]
    ) -> None:
        for name, text in texts.items():
            self._listings.pop((section, name), None)
            listing = text and name not in repetitive and find_listing(text, nodes[name], LISTS[section])
            if listing and listing.is_long:
                self._listings[section, name] = listing

    def amend(self, files: list[tuple[str, bytes]], find_reader: FindReader) -> Reading:
        problems, (edits, earlier) = Problems(), self._edits(files)
        for (section, name), old in earlier.items():
            if (section, name) in self._listings and (new := edits[section][name]):
                with contextlib.suppress(NeedsWhole):
                    self._amend_list(section, name, old, new)
                    del edits[section][name]
        edited = [(section, name) for section, names in edits.items() for name in names]
        self._digest -= digest_of(edited, self._model, self._nodes["extensions"])
        nodes = {section: self._parse(section, edits[section], problems) for section in _AMENDABLE}
        model = self._with_hosts(self._model, edits["hosts"].keys(), nodes["hosts"], problems)
        model = self._with_groups(model, edits, nodes, problems)
        for section in LISTS:
            self._note_listings(section, edits[section], nodes[section], problems.repetitive)
        model = self._with_ports(model, edits["ports"].keys(), nodes["ports"], problems)
        for section, kept in self._nodes.items():
            self._nodes[section] = dict(_replaced(kept, edits[section].keys(), nodes[section]))
        model = self._with_routers(model, edits, problems)
        problems.raise_if_any()
        if any(edits.values()):
            extensions = read_extensions(self._nodes["extensions"], find_reader, model, problems)
            model = dataclasses.replace(model, extensions=extensions)
        problems.raise_if_any()
        if problems.warnings or self._cuts_off_a_host(model, edits):
            raise NeedsWhole
        self._model = model
        self._digest += digest_of(edited, model, self._nodes["extensions"])
        return Reading(model, [], self._digest)

    def _amend_list(self, section: str, name: str, old: str, new: str) -> None:
        """Raises NeedsWhole, and changes nothing, if the entry has to be read again."""
        listing, key = self._listings[section, name], LISTS[section]
        gone, came = (
            self._read_items(section, name, listing, each) for each in listing.changed_items(old, new)
        )
        group = getattr(self._model, section)[name]
        if not (kept := getattr(group, key) - gone).isdisjoint(came):
            raise NeedsWhole

        def holding(items: frozenset[object]) -> Model:
            groups = getattr(self._model, section) | {name: dataclasses.replace(group, **{key: items})}
            return dataclasses.replace(self._model, **{section: groups})

        before, after = (digest_of([(section, name)], holding(each), {}) for each in (gone, came))
        self._model, self._digest = holding(kept | came), self._digest - before + after

    def _read_items(self, section: str, name: str, listing: Listing, items: list[str]) -> frozenset[object]:
        if not items:
            return frozenset()
        problems, key, text = Problems(), LISTS[section], listing.entry_with(items)
        node = self._parse(section, {name: text}, problems)[name]
        found = find_listing(text, node, key)
        group = self._read_group(section, name, node, problems)
        problems.raise_if_any()
        is_alone = isinstance(node.value, dict) and len(node.value) == 1
        if not (found and is_alone) or problems.warnings or problems.repetitive:
            raise NeedsWhole
        return frozenset(getattr(group, key))

    def _read_group(self, section: str, name: str, node: Node, problems: Problems) -> Any:
        if section == "address_groups":
            return read_address_group(name, node, problems)
        return read_security_group(
            name, node, self._ids["security_groups"], self._ids["address_groups"], problems
        )

    def _edits(self, files: list[tuple[str, bytes]]) -> tuple[_Edits, dict[Entry, str]]:
        """With the earlier text of each entry that has changed or gone."""
        if [name for name, _ in files] != list(self._files):
            raise NeedsWhole
        changes = [change for name, data in files for change in self._follow(name, data)]
        edits = _Edits(dict)
        for section, gone, _ in changes:
            edits[section] |= dict.fromkeys(map(entry_id, gone))
            self._ids[section].difference_update(map(entry_id, gone))
        for section, _, new in changes:
            for entry in new:
                if (name := entry_id(entry)) in self._ids[section]:
                    raise NeedsWhole
                edits[section][name] = entry
                self._ids[section].add(name)
        if any(each for section, each in edits.items() if section not in _AMENDABLE):
            raise NeedsWhole
        return edits, {(section, entry_id(each)): each for section, gone, _ in changes for each in gone}

    def _follow(self, name: str, data: bytes) -> Iterator[tuple[str, list[str], list[str]]]:
        """Each changed section of a file, with the entries that went and that came."""
        earlier = self._files[name]
        self._files[name] = cut_like(decode(data), earlier)
        for old, new in zip(earlier, self._files[name], strict=True):
            if old.text != new.text:
                yield old.section or "", *changed_entries(old, new)

    def _parse(self, section: str, edits: Mapping[str, str | None], problems: Problems) -> dict[str, Node]:
        if not (entries := [entry for entry in edits.values() if entry is not None]):
            return {}
        text, parser = "\n".join([f"{section}:", *entries]), DocumentParser(problems, self._values)
        root = Record(parser.parse("", text.encode()), "model", [section], problems)
        check_cuts(cut(text), root.node)
        if not parser.is_plain:
            raise NeedsWhole
        # An upper bound, which a reading of the whole corrects when it reaches the limit.
        self._values = parser.values
        return root.entries(section)

    def _with_hosts(
        self, model: Model, edited: Set[str], nodes: dict[str, Node], problems: Problems
    ) -> Model:
        if not edited:
            return model
        self._claims.release("host", edited)
        read = {name: read_host(name, node, self._claims, problems) for name, node in nodes.items()}
        changed = dataclasses.replace(model, hosts=_replaced(model.hosts, edited, read))
        if underlay_of(changed.hosts.values()) != underlay_of(model.hosts.values()):
            raise NeedsWhole
        if cut_off := {name for name in edited if not (name in read and read[name].tunnel_ip)}:
            self._unreachable |= _without_tunnels(
                changed, (each for each in model.ports.values() if each.host in cut_off)
            )
        return changed

    def _with_groups(
        self, model: Model, edits: _Edits, nodes: Mapping[str, dict[str, Node]], problems: Problems
    ) -> Model:
        if None in (*edits["address_groups"].values(), *edits["security_groups"].values()):
            raise NeedsWhole
        lists, groups = (
            {name: self._read_group(section, name, node, problems) for name, node in nodes[section].items()}
            for section in ("address_groups", "security_groups")
        )
        if any(
            group.stateful != model.security_groups.get(name, group).stateful
            for name, group in groups.items()
        ):
            raise NeedsWhole
        return dataclasses.replace(
            model,
            address_groups=_replaced(model.address_groups, (), lists),
            security_groups=_replaced(model.security_groups, (), groups),
        )

    def _with_ports(
        self, model: Model, edited: Set[str], nodes: dict[str, Node], problems: Problems
    ) -> Model:
        if not edited:
            return model
        self._claims.release("port", edited)
        ports = {
            name: port
            for name, node in nodes.items()
            if (port := read_port(name, node, model.networks, model.security_groups, self._claims, problems))
        }
        problems.raise_if_any()
        merged = _replaced(model.ports, edited, ports)
        self._parents = (self._parents - edited) | {name for name, port in ports.items() if port.sub_ports}
        if any(any(trunks.faults(merged[name], merged, model.networks)) for name in self._parents):
            raise NeedsWhole
        return dataclasses.replace(model, ports=merged)

    def _with_routers(self, model: Model, edits: _Edits, problems: Problems) -> Model:
        stale = edits["routers"].keys() | {
            router.id
            for router in model.routers.values()
            if any(each.port_id in edits["ports"] for each in router.floating_ips)
            or (edits["hosts"] and router.ha)
        }
        if not stale:
            return model
        self._claims.release("router", stale)
        known = Known(
            model.networks,
            {
                subnet.id: (network, subnet)
                for network in model.networks.values()
                for subnet in network.subnets
            },
            {name: model.ports[name] for name in self._ids["ports"]},
            model.hosts,
        )
        nodes = self._nodes["routers"]
        read = [
            read_router(name, nodes[name], known, self._claims, problems) for name in stale & nodes.keys()
        ]
        old_ports = [name for each in stale & model.routers.keys() for name in model.routers[each].port_ids]
        return dataclasses.replace(
            model,
            ports=_replaced(model.ports, old_ports, {port.id: port for _, ports in read for port in ports}),
            routers=_replaced(model.routers, stale, {router.id: router for router, _ in read}),
        )

    def _cuts_off_a_host(self, model: Model, edits: _Edits) -> bool:
        edited = (
            model.ports.values() if edits["routers"] else filter(None, map(model.ports.get, edits["ports"]))
        )
        self._unreachable |= _without_tunnels(model, edited)
        return bool(self._unreachable and cut_off_hosts(model, model.ports.values()))


def _without_tunnels(model: Model, ports: Iterable[Port]) -> set[str]:
    """The hosts that have no tunnel_ip, of those ports that may be on an overlay."""
    hosts = {
        port.host for port in ports if any(each.is_overlay for each in model.networks[port.network].segments)
    }
    return {name for name in hosts - {""} if name not in model.hosts or not model.hosts[name].tunnel_ip}


def _replaced(items: Mapping[str, _T], gone: Iterable[str], new: Mapping[str, _T]) -> Mapping[str, _T]:
    return layered.edited(items, {**dict.fromkeys(gone), **new})
