"""What programs, namespaces and devices are called, where several rooms must agree."""

import base64
import hashlib
import re

OUR_BINARY = "dpagent"
OVS_BINARY, DHCP_BINARY, L3_BINARY = "neutron-openvswitch-agent", "neutron-dhcp-agent", "neutron-l3-agent"

DHCP_NAMESPACE, ROUTER_NAMESPACE, SNAT_NAMESPACE = "qdhcp-", "qrouter-", "snat-"
# The ends of a router's veth pairs that are on the switch.
ROUTER_PLUG = "rt"
INTERFACE, GATEWAY, HA = "qr-", "qg-", "ha-"

_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")


def digest(text: str, length: int) -> str:
    return base64.b32encode(hashlib.blake2s(text.encode()).digest()).decode().lower()[:length]


def router_device(port_id: str, prefix: str) -> str:
    """For one of Neutron's ports, the name that its own agent would give."""
    return prefix + (port_id[:11] if _UUID.fullmatch(port_id) else digest(port_id, 11))
