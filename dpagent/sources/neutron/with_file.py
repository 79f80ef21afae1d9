"""Neutron as the source, with a model file beside it that holds the extensions' sections."""

import asyncio
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from dpagent.model.store import Delta
from dpagent.sources import cache
from dpagent.sources.file import FileSource
from dpagent.sources.model_files import Parse
from dpagent.sources.neutron.source import NeutronSource


class NeutronWithFile:
    kind = NeutronSource.kind

    def __init__(
        self,
        neutron: NeutronSource,
        path: Path,
        parse: Parse,
        state_path: Path,
        apply: Callable[[Delta], None],
        on_idle: Callable[[], None],
    ) -> None:
        self._neutron = neutron
        self._apply = apply
        self._named_ports: dict[str, frozenset[str]] = {}
        self._file = FileSource(
            path, parse, cache.extensions_cache_path(state_path), self._file_changed, on_idle
        )

    def _file_changed(self, delta: Delta) -> None:
        for name, _, section in delta.extensions:
            self._named_ports[name] = section.named_ports if section else frozenset()
        self._neutron.want_ports(frozenset().union(*self._named_ports.values()))
        self._apply(delta)

    @property
    def error(self) -> str | None:
        return self._file.error

    @property
    def digest(self) -> str | None:
        return self._file.digest

    @property
    def warnings(self) -> list[str]:
        return self._neutron.warnings + self._file.warnings

    @property
    def has_model(self) -> bool:
        return self._neutron.has_model and (self._file.has_model or self._file.error is not None)

    @property
    def has_sections(self) -> bool:
        return self._file.has_model

    @property
    def has_routers(self) -> bool:
        return self._neutron.has_routers

    @property
    def is_idle(self) -> bool:
        return self._file.is_idle and self._neutron.is_idle

    @property
    def is_connected(self) -> bool:
        return self._neutron.is_connected

    @property
    def age_seconds(self) -> float | None:
        return self._neutron.age_seconds

    @property
    def lag_seconds(self) -> float:
        return self._neutron.lag_seconds

    def reload(self) -> None:
        self._file.reload()
        self._neutron.reload()

    def host_changed(self) -> None:
        self._neutron.host_changed()

    async def run(self) -> NoReturn:
        await asyncio.gather(self._file.run(), self._neutron.run())
        raise AssertionError("each of those runs for ever")
