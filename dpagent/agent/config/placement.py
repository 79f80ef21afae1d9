"""The `resource_provider_*` options, in the form in which Neutron takes them for Placement."""

import socket
from collections.abc import Collection
from typing import Any

from dpagent.agent.config.files import Configuration
from dpagent.model import values

_PREFIX = "resource_provider_"
_BOTH_WAYS = "egress", "ingress"
_INVENTORY = {"allocation_ratio": 1.0, "min_unit": 1, "step_size": 1, "reserved": 0}
_AMOUNT = values.number(0, 2**31 - 1)


def _pair(text: str) -> tuple[str, str]:
    name, _, value = (part.strip() for part in text.partition(":"))
    if not (name and value):
        raise ValueError("is not a pair; write name:value")
    return name, value


def _inventory_field(text: str) -> tuple[str, float]:
    name, value = _pair(text)
    if name not in (*_INVENTORY, "max_unit"):
        raise ValueError(f"names none of {', '.join(_INVENTORY)} and max_unit")
    if name != "allocation_ratio":
        return name, _AMOUNT(value)
    if not value.replace(".", "", 1).isdecimal():
        raise ValueError("is not a number")
    return name, float(value)


def _rates(config: Configuration, option: str, directions: tuple[str, ...], unnamed: str) -> dict[str, Any]:
    def entry(text: str) -> tuple[str, tuple[int | None, ...]]:
        name, *amounts = (part.strip() for part in text.split(":"))
        if len(amounts) not in (0, len(directions)):
            raise ValueError(f"is not of the form {':'.join(('name', *directions))}")
        return name or unnamed, tuple(
            _AMOUNT(each) if each else None for each in amounts or [""] * len(directions)
        )

    entries = config.each("ovs", _PREFIX + option, entry)
    if len(dict(entries)) < len(entries):
        config.fail("ovs", _PREFIX + option, "has two entries for one name; keep one")
    return {name: dict(zip(directions, amounts, strict=True)) for name, amounts in entries}


def read_resources(config: Configuration, host: str, bridges: Collection[str]) -> dict[str, Any]:
    """Empty if the host promises nothing."""
    tunnels = config.foreign_value("ml2", "tunnelled_network_rp_name") or "rp_tunnelled"
    rates = {
        option: _rates(config, option, directions, unnamed)
        for option, directions, unnamed in (
            ("bandwidths", _BOTH_WAYS, ""),
            ("packet_processing_with_direction", _BOTH_WAYS, host),
            ("packet_processing_without_direction", ("any",), host),
        )
    }
    for name in sorted(rates["bandwidths"].keys() - {*bridges, tunnels}):
        config.fail(
            "ovs", f"{_PREFIX}bandwidths", f"{name!r} is neither a bridge in bridge_mappings nor {tunnels}"
        )
    if rates["packet_processing_with_direction"] and rates["packet_processing_without_direction"]:
        config.fail(
            "ovs",
            f"{_PREFIX}packet_processing_with_direction",
            "is set both with and without a direction; keep one",
        )
    inventories = {
        option: dict(config.each("ovs", _PREFIX + option, _inventory_field)) or _INVENTORY
        for option in ("inventory_defaults", "packet_processing_inventory_defaults")
    }
    named = dict(config.each("ovs", f"{_PREFIX}hypervisors", _pair))
    if not any(rates.values()):
        return {}
    default = config.raw("ovs", f"{_PREFIX}default_hypervisor") or socket.getfqdn(socket.gethostname())
    hypervisors = {name: named.get(name, default) for name in (*bridges, tunnels)}
    return {
        _PREFIX + option: value
        for option, value in (rates | inventories | {"hypervisors": hypervisors}).items()
    }
