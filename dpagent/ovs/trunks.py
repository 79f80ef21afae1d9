"""The bridge that os-vif makes for each trunk. One patch to it carries the parent and all the subports."""

from dpagent.common.names import digest
from dpagent.ovs.rows import InterfaceRow

BRIDGE_PREFIX = "tbr-"
_STOCK_PATCHES = "tpi-", "tpt-", "spi-", "spt-"


def patch_names(bridge: str) -> tuple[str, str]:
    """The end on the integration bridge, and that on the trunk's."""
    return f"tri{digest(bridge, 11)}", f"trt{digest(bridge, 11)}"


def is_stock_patch(row: InterfaceRow) -> bool:
    """Neutron's agent makes a pair for each port, and puts the port's id on both ends."""
    return row.type == "patch" and row.name.startswith(_STOCK_PATCHES)
