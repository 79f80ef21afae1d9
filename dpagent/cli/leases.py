"""The rows that `status` shows of DHCP pools, and of gateways that lease their address."""

from collections.abc import Iterator
from typing import Any

_Rows = list[list[str | None]]


def lease_tables(status: dict[str, Any]) -> Iterator[tuple[tuple[str, ...], _Rows]]:
    """The headings and rows of each table that has any."""
    segments = status["segments"]
    tables: dict[tuple[str, ...], _Rows] = {
        ("Pool", "Subnet", "Leased"): [
            [f"{pool['start']}-{pool['end']}", pool["subnet"], f"{pool['leased']} of {pool['size']}"]
            for segment in segments
            for pool in segment.get("pools", ())
        ],
        ("Lease", "Device", "Segment", "Expires"): [
            [lease["address"], lease["mac_address"], segment["id"], lease["expires"]]
            for segment in segments
            for lease in segment.get("leases", ())
        ],
        ("Gateway of", "Address", "Next hop", "DHCP server", "Expires"): [
            [router["id"], lease["address"], lease["router"], lease["server"], lease["expires"]]
            for router in status["routers"]
            if (lease := router.get("lease"))
        ],
    }
    return ((headings, rows) for headings, rows in tables.items() if rows)
