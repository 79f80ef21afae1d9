"""What is saved of a router's last pass."""

from pathlib import Path

import msgspec

from dpagent.common.state_file import StateFile
from dpagent.l3.extension_input import TRANSLATIONS, Parts
from dpagent.l3.nftables import Json
from dpagent.l3.tables import Digests


class Applied(msgspec.Struct, frozen=True):
    """It lets a new agent keep what extensions had, and end the connections that are no longer translated."""

    parts: dict[str, Parts]
    # For each fail-closed extension, the ports that it had rules for.
    handled: dict[str, list[str]]
    tables: Digests
    # Those of the router's own table. Release 20a255e repeats the extensions' here.
    translations: list[Json]
    addresses: list[str]
    # For the routing part of a distributed router: what `is_stateful` said.
    is_stateful: bool = False

    @property
    def all_translations(self) -> list[Json]:
        found = list(self.translations)
        for parts in self.parts.values():
            found += parts.get(TRANSLATIONS, ())
        return found


def record_file(folder: Path) -> StateFile[Applied]:
    return StateFile(folder / "applied.json", Applied, 1, is_large=True)
