"""What the extension and its speaker process say to each other: one JSON object on each line."""

import json
from typing import NamedTuple

import msgspec

# A speaker outlives its agent, and ends when it meets one that has another version.
VERSION = 1


class Route(NamedTuple):
    """Type 2 if it has a MAC, else type 3, whose `address` is its originator's."""

    distinguisher: str
    mac: str | None
    address: str | None
    vtep: str = ""
    vni: int = 0
    targets: tuple[str, ...] = ()
    sequence: int = 0
    is_sticky: bool = False
    tag: int = 0

    @property
    def key(self) -> str:
        """A route replaces the one with its key."""
        return f"{self.distinguisher} {self.tag} {self.mac} {self.address}"


class Peering(NamedTuple):
    """A session is made anew when any of this changes."""

    address: str
    port: int
    remote_as: int
    local_as: int
    router_id: str
    local_ip: str


class Desired(NamedTuple):
    """All that the speaker is to do. With no peers, it ends."""

    peers: dict[str, Peering]
    # The route targets to import, by VNI.
    imports: dict[int, frozenset[str]]
    routes: list[Route]
    grace_seconds: int
    route_limit: int

    def line(self) -> bytes:
        imports = [(vni, sorted(targets)) for vni, targets in self.imports.items()]
        return json.dumps(self._asdict() | {"version": VERSION, "imports": imports}).encode() + b"\n"

    @classmethod
    def from_line(cls, text: bytes) -> "Desired":
        said = json.loads(text)
        if said["version"] != VERSION:
            return NOTHING
        said["imports"] = dict(said["imports"])
        return msgspec.convert([said[name] for name in cls._fields], cls)


NOTHING = Desired({}, {}, [], 0, 0)


class News(NamedTuple):
    # By peer and key. None is a withdrawal.
    routes: dict[str, Route | None]
    # A line of status for each peer, and whether it is a problem.
    peers: dict[str, tuple[str, bool]]
    # All that the peers have has now been told.
    is_complete: bool
