"""A resource that lives in a namespace: its daemons are watched, and all of it is checked for working."""

import contextlib
import itertools
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from dpagent.common import tally
from dpagent.common.errors import Failure, explain
from dpagent.common.names import DHCP_NAMESPACE
from dpagent.host.daemon import Daemon
from dpagent.host.listeners import Listeners
from dpagent.host.namespace import Namespace
from dpagent.host.reconciler import Resource, Spec
from dpagent.host.worker import off_loop
from dpagent.privileged import inspection

LOG = logging.getLogger(__name__)

_FAULTS_NAMED = 3


class Hosted(Resource[Spec]):
    def __init__(
        self, name: str, namespace: Namespace, listeners: Listeners, wake: Callable[[], None]
    ) -> None:
        super().__init__(name, wake)
        self.namespace = namespace
        self.listeners = listeners

    async def remove(self) -> None:
        with self._changing_daemons():
            await self.listeners.serve(self.namespace.name, {})
            await off_loop(self.namespace.remove)
        LOG.info("%s: removed", self.name)

    def differences(self) -> list[str]:
        """Blocks. All that is not as the last pass left it."""
        found = [*self.namespace.differences(with_extras=True), *self.listeners.faults(self.namespace.name)]
        return found + [text for daemon in self.namespace.daemons for text in daemon.differences()]

    @contextlib.contextmanager
    def _changing_daemons(self) -> Iterator[None]:
        """An exit meanwhile is our own doing, or is found when watching resumes."""
        for daemon in self.namespace.daemons:
            daemon.watch(None)
        yield
        for daemon in self.namespace.daemons:
            daemon.watch(self._daemon_ended)

    def _daemon_ended(self, daemon: Daemon) -> None:
        daemon.watch(None)
        tally.daemon_restarts[daemon.program.name] += 1
        text = f"{daemon.program.name} has ended, and will be replaced"
        LOG.warning("%s: %s", self.name, text)
        kind = "segment" if self.namespace.name.startswith(DHCP_NAMESPACE) else "router"
        tally.on_repair(kind, self.namespace.folder.name, text)
        self.repair_after_pause()


def check(resources: Sequence[Hosted[Any]]) -> list[str | None]:
    """Blocks. It takes two calls to the helper for all, and more only for a namespace that has changed."""
    namespaces = [each.namespace for each in resources]
    silent = inspection.silent_daemons(
        [
            (namespace.name, daemon.program.name, pid, spec.probe)
            for namespace in namespaces
            for daemon in namespace.daemons
            if (pid := daemon.pid) and (spec := daemon.spec)
        ]
    )
    fingerprints = inspection.fingerprints([namespace.name for namespace in namespaces])
    return [
        "; ".join(itertools.islice(_faults(each, fingerprint, silent), _FAULTS_NAMED)) or None
        for each, fingerprint in zip(resources, fingerprints, strict=True)
    ]


def _faults(resource: Hosted[Any], fingerprint: int | None, silent: Sequence[int]) -> Iterator[str]:
    namespace = resource.namespace
    yield from (f"{each.program.name} does not answer" for each in namespace.daemons if each.pid in silent)
    yield from resource.listeners.faults(namespace.name)
    if namespace.spec and (fingerprint is None or fingerprint != namespace.fingerprint):
        try:
            found = list(namespace.differences(with_extras=False))
        except (Failure, OSError) as error:
            found = [f"it can't be checked: {explain(error)}"]
        namespace.fingerprint = None if found else fingerprint
        yield from found
