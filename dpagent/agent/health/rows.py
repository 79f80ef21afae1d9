"""What a check has found."""

from collections.abc import Iterable
from enum import StrEnum
from typing import NamedTuple


class Result(StrEnum):
    """The worst comes first."""

    FAILED = "failed"
    WARNING = "warning"
    OK = "ok"


class Check(StrEnum):
    """A fault of an earlier one may cause those of later ones."""

    SWITCH = "switch"
    UNDERLAY = "underlay"
    PHYSNET = "physnet"
    PEER = "peer"
    MTU = "mtu"
    GATEWAY = "gateway"
    DHCP = "dhcp"
    DNSMASQ = "dnsmasq"
    TAP = "tap"
    MAC = "mac"
    # Its rows say what could not be checked.
    CHECKS = "checks"


class Row(NamedTuple):
    """No two have the same check and resource. The reason changes only when the facts do."""

    check: Check
    resource: str
    result: Result
    reason: str


_RANKS = {each: rank for kind in (Result, Check) for rank, each in enumerate(kind)}


def worst_first(rows: Iterable[Row]) -> tuple[Row, ...]:
    return tuple(sorted(rows, key=lambda row: (_RANKS[row.result], _RANKS[row.check], row.resource)))
