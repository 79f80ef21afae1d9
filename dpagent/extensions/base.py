"""The classes that an extension derives from. Every method is optional."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from oslo_config import cfg

from dpagent.extensions.l2_api import L2AgentApi, Packet
from dpagent.extensions.l3_api import L3AgentApi
from dpagent.extensions.view import Port, View
from dpagent.model.format.section import Section
from dpagent.model.routers import RouterInfo


class Extension:
    # The oldest API that it works with.
    api_version: ClassVar[tuple[int, int]] = (1, 0)
    # Whether a port or router that it has failed to handle is held down.
    fail_closed: ClassVar[bool] = False
    # Read from the configuration section that has the extension's name.
    options: ClassVar[Sequence[cfg.Opt]] = ()
    # For `dpagent schema`: what each key of its section means, by "key" or else by "parent.key".
    descriptions: ClassVar[Mapping[str, str]] = {}

    @classmethod
    def read_section(cls, section: Section) -> Any:
        """Validate its section of the model, with no agent at hand. `handle_section` gets the result."""

    def initialize(self) -> None:
        """Called once, after `consume_api`."""

    def handle_section(self, section: Any) -> None:
        """Called at the start and on every change, with None if the model has no section for it."""

    def handle_view(self, view: View) -> None:
        """Called last, whenever the section or its part of the view has changed."""

    def handle_resync(self) -> None:
        """Called each time that the agent is in step with Neutron anew. Pushes may have been lost."""


class L2Extension(Extension):
    def consume_api(self, api: L2AgentApi) -> None:
        """The first call."""

    def handle_port(self, port: Port) -> None:
        """Called for each local port, at the start and on every change."""

    def delete_port(self, port: Port) -> None:
        """Called when a port that was handled is local no longer."""

    def handle_packet(self, packet: Packet) -> None:
        """Called for a frame that met TO_EXTENSION."""


class L3Extension(Extension):
    def consume_api(self, api: L3AgentApi) -> None:
        """The first call."""

    def add_router(self, router: RouterInfo) -> None:
        """Called for each router, at the start too. Its namespace exists; its devices may not yet."""

    def update_router(self, router: RouterInfo) -> None:
        """Called on every change of a router."""

    def delete_router(self, router: RouterInfo) -> None:
        """Called when a router has left this host. All that was stated for it goes by itself."""
