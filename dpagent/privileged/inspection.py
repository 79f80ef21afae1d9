"""The verb that reads a namespace back."""

import socket
from pathlib import Path
from typing import Any

from dpagent.privileged import addressing, netns
from dpagent.privileged.checks import NAMESPACE, checked
from dpagent.privileged.context import default

_IFF_UP = 0x1


@default.entrypoint
def describe_namespace(name: str) -> dict[str, Any] | None:
    """None unless it is ours."""
    if not netns.is_ours(checked(NAMESPACE, name)):
        return None
    with netns.own(name) as ip:
        devices = dict(socket.if_nameindex())
        return {
            "forwards": Path("/proc/sys/net/ipv4/ip_forward").read_text().strip() == "1",
            "links": {
                link.get("ifname"): (link.get("address"), link.get("mtu"), bool(link["flags"] & _IFF_UP))
                for link in ip.link("dump")
            },
            "addresses": {
                devices[index]: list(map(str, each)) for index, each in addressing.addresses(ip).items()
            },
            "routes": {
                str(to): [(via, devices.get(index)) for via, index in hops]
                for to, hops in addressing.routes(ip).items()
            },
        }
