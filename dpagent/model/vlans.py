"""The local VLANs that name segments between the bridges."""

from collections.abc import Container, Mapping

from dpagent.model.ids import IdPool

LOCAL_VLANS = range(1, 4095)


class LocalVlans:
    """Two bridges can't change in one step, so they must never disagree on a number.

    A VLAN is therefore used only once it is stored, and freed only once no bridge has it.
    """

    def __init__(self) -> None:
        self._pool = IdPool(LOCAL_VLANS)
        self._stored: set[str] = set()

    @property
    def allocations(self) -> Mapping[str, int]:
        return self._pool.allocations

    def restore(self, stored: Mapping[str, int]) -> None:
        self._pool.restore(stored)

    def confirm(self, stored: Mapping[str, int]) -> bool:
        """Says whether any has become usable."""
        before = len(self._stored)
        self._stored.update(name for name, vlan in self.allocations.items() if stored.get(name) == vlan)
        return len(self._stored) > before

    def take(self, segment_id: str) -> int | None:
        """The segment's VLAN, or None while it is being stored."""
        vlan = self._pool.take(segment_id)
        return vlan if segment_id in self._stored else None

    def release_all_but(self, in_use: Container[str]) -> bool:
        unused = [name for name in self.allocations if name not in in_use]
        for name in unused:
            self._pool.release(name)
            self._stored.discard(name)
        return bool(unused)
