"""Reading the extensions' sections, and reading again only those that a change concerns."""

from collections.abc import Callable, Mapping, Set
from dataclasses import dataclass, field

from dpagent.common.text import quote
from dpagent.model.format.digest import Digest, SectionDigest
from dpagent.model.format.document import Node
from dpagent.model.format.needs import Need, outdated
from dpagent.model.format.problems import Problems
from dpagent.model.format.section import Findings, SectionReader, SectionReading, read_section, unread_section
from dpagent.model.resources import ExtensionSection, Model

# Finds an extension's reader by its name, or raises LookupError with why there is none.
FindReader = Callable[[str], SectionReader]


@dataclass
class _Kept:
    node: Node
    digester: SectionDigest
    digest: Digest | None = None
    reader: SectionReader | None = None
    findings: Findings = field(default_factory=Findings)
    section: ExtensionSection | None = None


class ExtensionSections:
    def __init__(self, nodes: Mapping[str, Node], find_reader: FindReader) -> None:
        self._find_reader = find_reader
        self._kept = {name: _Kept(node, SectionDigest(name)) for name, node in nodes.items()}

    def read(self, model: Model | None, problems: Problems) -> dict[str, ExtensionSection]:
        """With no model, as under Neutron, ids are taken on trust."""
        return {name: self._section(name, model, problems, frozenset()) for name in self._kept}

    def reread(
        self, edits: Mapping[str, Node | None], old: Model, new: Model, problems: Problems
    ) -> dict[str, ExtensionSection]:
        for name, node in edits.items():
            if node is None:
                del self._kept[name]
            else:
                kept = self._kept.setdefault(name, _Kept(node, SectionDigest(name)))
                kept.node, kept.digest, kept.section = node, None, None
        stale = set(outdated(old, new) if self._kept else ())
        return {name: self._section(name, new, problems, stale) for name in self._kept}

    def _section(
        self, name: str, model: Model | None, problems: Problems, stale: Set[Need]
    ) -> ExtensionSection:
        kept = self._kept[name]
        if kept.section and kept.findings.needs.isdisjoint(stale):
            return kept.section
        try:
            kept.reader = kept.reader or self._find_reader(name)
        except LookupError as error:
            problems.warn(kept.node, f"extension {quote(name)} {error}, so its section is ignored")
            return unread_section(kept.node)
        reading = SectionReading(model, problems, kept.findings.without(stale))
        kept.section, kept.findings = read_section(name, kept.node, kept.reader, reading), reading.findings
        return kept.section

    def digest(self) -> Digest:
        total = Digest()
        for kept in self._kept.values():
            kept.digest = kept.digest or kept.digester.of(kept.node)
            total += kept.digest
        return total
