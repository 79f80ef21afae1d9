"""What the loop needs of a source, and what a source may ask of the host."""

from collections.abc import Iterable, Mapping, Set
from typing import NoReturn, Protocol

from dpagent.model.locality import Locality
from dpagent.model.resources import Port
from dpagent.model.share import HaReport


class HostReport(Protocol):
    def locality(self) -> Locality: ...

    def plugged_ids(self) -> Set[str]: ...

    def passes_traffic(self, port_id: str) -> bool | None:
        """None while that is not settled."""

    def port_states(self) -> Mapping[str, bool]:
        """Each settled answer of `passes_traffic`. It is the same object for as long as none changes."""

    def dhcp_clients(self) -> Mapping[str, Port]:
        """By id, the ports, as they were then, that a working DHCP server here has been told of."""

    def floating_ip_states(self) -> Iterable[tuple[str, Mapping[str, bool]]]:
        """For each router that has settled, whether each of its floating IPs works."""

    def ha_states(self) -> Mapping[str, HaReport]:
        """For each HA router whose state is known."""


class Source(Protocol):
    """Hands the loop the difference between one complete model and the next, and nothing until it has one."""

    kind: str

    @property
    def error(self) -> str | None:
        """Why the newest model is being refused."""

    @property
    def digest(self) -> str | None:
        """That of the model file in force."""

    @property
    def warnings(self) -> list[str]: ...

    @property
    def has_model(self) -> bool: ...

    @property
    def has_sections(self) -> bool:
        """Whether the model in force has the extensions' sections too."""

    @property
    def has_routers(self) -> bool:
        """Whether a router that the model in force lacks is known not to be here."""

    @property
    def is_idle(self) -> bool: ...

    @property
    def is_connected(self) -> bool: ...

    @property
    def age_seconds(self) -> float | None:
        """How long ago the model in force was last known to be the newest."""

    @property
    def lag_seconds(self) -> float:
        """How long the oldest change that has been sent, and is not yet in the model, has waited."""

    def reload(self) -> None: ...

    def host_changed(self) -> None: ...

    async def run(self) -> NoReturn: ...
