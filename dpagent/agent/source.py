"""Choosing where the model comes from."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from dpagent.agent.config.settings import Settings
from dpagent.common.errors import BadInput
from dpagent.extensions.registry import model_parser
from dpagent.model.store import Delta
from dpagent.sources import cache
from dpagent.sources.file import FileSource
from dpagent.sources.source import HostReport, Source

if TYPE_CHECKING:
    from dpagent.sources.neutron.connection import SharedConnection


def make_source(
    settings: Settings, report: HostReport, apply: Callable[[Delta], None], on_idle: Callable[[], None]
) -> tuple[Source, "SharedConnection | None"]:
    path, parse = settings.model_file, model_parser(under_neutron=settings.neutron is not None)
    if settings.neutron is None:
        assert path
        return FileSource(path, parse, cache.cache_path(settings.state_path), apply, on_idle), None
    try:
        # A standalone agent never loads oslo.messaging.
        from dpagent.sources.neutron.source import NeutronSource
        from dpagent.sources.neutron.with_file import NeutronWithFile
    except ModuleNotFoundError as error:
        raise BadInput(f"transport_url needs {error.name}; run: pip install 'dpagent[neutron]'") from None
    neutron = NeutronSource(settings.neutron, settings.host, settings.state_path, report, apply, on_idle)
    if not path:
        return neutron, neutron.connection
    return NeutronWithFile(neutron, path, parse, settings.state_path, apply, on_idle), neutron.connection
