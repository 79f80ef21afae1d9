"""What the helper allows in a kind of namespace. A caller can only choose among these."""

import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from dpagent.common.errors import Failure
from dpagent.privileged.checks import ID, checked
from dpagent.privileged.daemons import CAPABILITIES


class Launch(NamedTuple):
    arguments: list[str]
    # Its standard input and its standard error.
    feed: str = ""
    log: Path | None = None
    # How an earlier release passed the same settings. An upgrade leaves such a daemon running.
    released_arguments: list[str] | None = None
    # What an earlier process may have left in its way, and a file that it writes once it heeds signals.
    stale_files: tuple[Path, ...] = ()
    sign_of_life: Path | None = None
    # Its working directory.
    directory: Path | None = None


class Program(NamedTuple):
    name: str
    package: str
    # The one file in its folder that it may write. It is made anew for each start.
    writes: str
    # From its folder: an argument that nobody else's daemon has. Unlike a pid file, it can't be stale.
    mark: Callable[[Path], str]
    # From its folder and the caller's settings, which it must check.
    launch: Callable[..., Launch]
    # From its folder: writes the files that only the helper may, and says whether they have changed.
    configure: Callable[[Path], bool] = lambda folder: False
    reloads: bool = True
    # From its folder: the file to run, unless that is found by its name.
    locate: Callable[[Path], str] | None = None
    capabilities: tuple[str, ...] = CAPABILITIES
    # Whether it goes into the background by itself.
    forks: bool = True


class Kind(NamedTuple):
    prefix: str
    # In the state folder. It has a folder for each namespace.
    folder: str
    sysctls: Mapping[str, int]
    device: re.Pattern[str]
    # From the namespace and a device in it: how the name of that device's end on the switch starts.
    plug: Callable[[str, str], str]
    programs: tuple[Program, ...]
    # From `guards`.
    guard: str

    def name_of(self, resource_id: str) -> str:
        return self.prefix + checked(ID, resource_id)

    def id_of(self, namespace: str) -> str:
        return checked(ID, namespace.removeprefix(self.prefix))


def kind_among(kinds: Iterable[Kind], namespace: str) -> Kind:
    for kind in kinds:
        if namespace.startswith(kind.prefix):
            kind.id_of(namespace)
            return kind
    raise Failure(f"the privileged helper refuses the name {namespace!r}")
