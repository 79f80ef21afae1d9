"""The numbers that extensions are given, each for as long as one of their flows needs it."""

from collections.abc import Container, Mapping
from enum import StrEnum
from typing import NamedTuple

from dpagent.extensions.flows import FlowError
from dpagent.model.ids import Exhausted, IdPool
from dpagent.ovs.flow import EXTENSION_OWNERS
from dpagent.ovs.match import Register
from dpagent.ovs.pipeline.layout import (
    EXTENSION_OFPORTS,
    EXTENSION_REGISTERS,
    EXTENSION_TABLES,
    EXTENSION_ZONES,
)

REGISTER_BITS = 32


class Sort(StrEnum):
    OWNER = "owner"
    TABLE = "table"
    REGISTER = "register"
    ZONE = "zone"
    PORT = "port"


_RANGES = {
    Sort.OWNER: EXTENSION_OWNERS,
    Sort.TABLE: EXTENSION_TABLES,
    Sort.ZONE: EXTENSION_ZONES,
    Sort.PORT: EXTENSION_OFPORTS,
}


class Claim(NamedTuple):
    """Its text is its key in OVSDB. `detail` is a table's hook and turn, or a register's width."""

    sort: Sort
    owner: str
    bridge: str = ""
    name: str = ""
    detail: str = ""

    def __str__(self) -> str:
        return "/".join(self)


def register_at(start: int, width: int) -> Register:
    return Register(EXTENSION_REGISTERS[start // REGISTER_BITS], start % REGISTER_BITS, width)


class Claims:
    def __init__(self) -> None:
        self.numbers: dict[Claim, int] = {}
        # What another process needs in order to come to the same numbers.
        self.stored: dict[str, int] = {}
        self._pools: dict[tuple[Sort, str], IdPool] = {}

    def restore(self, stored: Mapping[str, int], owners: Container[str]) -> None:
        for text in sorted(stored):
            try:
                sort, *rest = text.split("/")
                claim = Claim(Sort(sort), *rest)
                if claim.owner not in owners:
                    continue
                if claim.sort is not Sort.REGISTER:
                    self._pool(claim).restore({text: stored[text]})
                self.take(claim, stored[text])
            except (ValueError, TypeError):
                continue

    def take(self, claim: Claim, earlier: int = 0) -> int:
        if claim not in self.numbers:
            try:
                if claim.sort is Sort.REGISTER:
                    number = self._free_bits(int(claim.detail), earlier)
                else:
                    number = self._pool(claim).take(str(claim))
            except Exhausted:
                raise FlowError(f"no {claim.sort} is left for {claim.name or claim.owner}") from None
            self.numbers[claim] = self.stored[str(claim)] = number
        return self.numbers[claim]

    def release(self, claim: Claim) -> None:
        del self.numbers[claim], self.stored[str(claim)]
        if claim.sort is not Sort.REGISTER:
            self._pool(claim).release(str(claim))

    def _pool(self, claim: Claim) -> IdPool:
        return self._pools.setdefault((claim.sort, claim.bridge), IdPool(_RANGES[claim.sort]))

    def _free_bits(self, width: int, preferred: int) -> int:
        taken = {
            bit
            for claim, start in self.numbers.items()
            if claim.sort is Sort.REGISTER
            for bit in range(start, start + int(claim.detail))
        }
        total = len(EXTENSION_REGISTERS) * REGISTER_BITS
        for start in (preferred, *range(total)):
            fits = start < total and start % REGISTER_BITS + width <= REGISTER_BITS
            if fits and taken.isdisjoint(range(start, start + width)):
                return start
        raise Exhausted
