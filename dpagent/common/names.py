"""What routers' namespaces and devices are called. The agent and its privileged helper must agree."""

import base64
import hashlib
import re

ROUTER_NAMESPACE = "qrouter-"
# The ends of a router's veth pairs that are on the switch.
ROUTER_PLUG = "rt"
INTERFACE, GATEWAY = "qr-", "qg-"

_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")


def digest(text: str, length: int) -> str:
    return base64.b32encode(hashlib.blake2s(text.encode()).digest()).decode().lower()[:length]


def router_device(port_id: str, *, is_gateway: bool) -> str:
    """For one of Neutron's ports, the name that its own agent would give."""
    return (GATEWAY if is_gateway else INTERFACE) + (
        port_id[:11] if _UUID.fullmatch(port_id) else digest(port_id, 11)
    )
