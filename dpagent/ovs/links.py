"""The state of the switch's links.

It is asked for rather than replicated: each further column of the replica would slow every start and plug.
"""

from collections.abc import Collection, Iterator
from enum import StrEnum
from typing import NamedTuple

from dpagent.ovs import direct
from dpagent.ovs.inventory import Inventory
from dpagent.ovs.rows import InterfaceRow

_NIC_TYPES = "", "system", "dpdk", "afxdp", "afxdp-nonpmd"


class LinkFault(StrEnum):
    """Each follows the device's name."""

    SET_DOWN = "is set down"
    NO_CARRIER = "has no carrier"
    MISSING = "is missing"


class LinkStates(NamedTuple):
    # Any other interface is up.
    faults: dict[str, LinkFault]
    mtus: dict[str, int]


def read(remote: str, with_mtu: Collection[str]) -> LinkStates:
    """Blocks."""

    def select(condition: list[str], column: str) -> dict[str, object]:
        return {"op": "select", "table": "Interface", "where": [condition], "columns": ["name", column]}

    down, *named = direct.transact(
        remote,
        select(["link_state", "!=", "up"], "admin_state"),
        *(select(["name", "==", name], "mtu") for name in with_mtu),
    )
    by_admin_state = {"up": LinkFault.NO_CARRIER, "down": LinkFault.SET_DOWN}
    return LinkStates(
        {row["name"]: by_admin_state.get(str(row["admin_state"]), LinkFault.MISSING) for row in down["rows"]},
        {row["name"]: row["mtu"] for each in named for row in each["rows"] if isinstance(row["mtu"], int)},
    )


def nics_of(inventory: Inventory, bridge: str) -> list[InterfaceRow]:
    """Those of the bridges that the operator has patched to it count too."""
    seen = {bridge}

    def behind(name: str) -> Iterator[InterfaceRow]:
        for row in (row for row in inventory.interfaces.values() if row.bridge == name):
            if row.type in _NIC_TYPES and row.name != name:
                yield row
            elif row.type == "patch" and row.name not in inventory.made_by_us:
                peer = inventory.interfaces.get(row.options.get("peer", ""))
                if peer and peer.bridge not in seen:
                    seen.add(peer.bridge)
                    yield from (each for each in behind(peer.bridge) if not inventory.port_id(each))

    return sorted(behind(bridge))
