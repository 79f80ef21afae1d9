"""Finding extensions among the installed packages."""

import concurrent.futures
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING

from dpagent.common.errors import explain
from dpagent.common.text import suggestion
from dpagent.model.format.reader import Files, Reading, read_extensions_only
from dpagent.model.format.rereader import Rereader
from dpagent.model.format.section import Section, SectionReader

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

    from dpagent.extensions.base import Extension

L2_GROUP, L3_GROUP = "dpagent.l2_extensions", "dpagent.l3_extensions"
SECONDS_TO_VALIDATE = 10


def _entry_points() -> list["EntryPoint"]:
    # An agent without extensions never scans the packages.
    from stevedore import NamedExtensionManager

    managers: list[NamedExtensionManager[object]] = [
        NamedExtensionManager(group, []) for group in (L2_GROUP, L3_GROUP)
    ]
    return [point for manager in managers for point in manager.list_entry_points()]


def installed_names() -> list[str]:
    return sorted({point.name for point in _entry_points()})


def find(name: str) -> "EntryPoint":
    """Imports nothing. Raises LookupError with words that follow the name."""
    installed = _entry_points()
    found = [point for point in installed if point.name == name]
    if not found:
        hint = suggestion(name, [point.name for point in installed], "")
        raise LookupError("is not installed" + (hint and f" ({hint})"))
    if len(found) > 1:
        raise LookupError(f"is installed twice, as {found[0].value} and {found[1].value}")
    return found[0]


def load(name: str) -> type["Extension"]:
    """Raises LookupError with words that follow the name."""
    from dpagent.extensions.agent_api import AgentApi
    from dpagent.extensions.base import L2Extension, L3Extension

    point = find(name)
    try:
        kind = point.load()
    except (Exception, SystemExit) as error:
        raise LookupError(f"can't be imported ({type(error).__name__}: {explain(error)})") from None
    base = L2Extension if point.group == L2_GROUP else L3Extension
    if not (isinstance(kind, type) and issubclass(kind, base)):
        raise LookupError(f"is {point.value}, which is not a subclass of {base.__name__}")
    if tuple(kind.api_version) > AgentApi.version:
        versions = (".".join(map(str, each)) for each in (kind.api_version, AgentApi.version))
        raise LookupError("needs API version {}, and this dpagent has {}".format(*versions))
    return kind


def model_parser(*, under_neutron: bool) -> Callable[[Files], Reading]:
    """One that has each installed extension validate its own section."""

    def find_reader(name: str) -> SectionReader:
        return guarded(load(name).read_section)

    if under_neutron:
        return lambda files: read_extensions_only(files, find_reader)
    return Rereader(find_reader)


def guarded(read: Callable[[Section], object]) -> SectionReader:
    """A reader that fails or hangs refuses the model, and does no other harm."""

    def reader(section: Section) -> object:
        answer: concurrent.futures.Future[object] = concurrent.futures.Future()

        def run() -> None:
            try:
                answer.set_result(read(section))
            except BaseException as error:
                fault = ValueError(f"reading it raised {type(error).__name__}: {explain(error)}")
                answer.set_exception(error if isinstance(error, ValueError) else fault)

        threading.Thread(target=run, daemon=True).start()
        try:
            return answer.result(SECONDS_TO_VALIDATE)
        except TimeoutError:
            raise ValueError(f"reading it took more than {SECONDS_TO_VALIDATE} seconds") from None

    return reader
