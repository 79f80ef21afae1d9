"""The verb that opens the metadata proxy's sockets."""

import contextlib
import re
import socket
from collections.abc import Sequence

from oslo_config import cfg

from dpagent.privileged import handover, netns
from dpagent.privileged.checks import NAMESPACE, checked
from dpagent.privileged.context import default

_HTTP, _IP_FREEBIND = 80, 15
_FAMILIES = {4: socket.AF_INET, 6: socket.AF_INET6}
_DEVICE = re.compile(r"eth0|qr-[a-z0-9-]{11}")


@default.entrypoint
def open_listeners(namespace: str, devices: Sequence[tuple[str, int]]) -> None:
    """Takes devices with an IP version. A socket is bound to its device, so its network is beyond doubt."""
    with contextlib.ExitStack() as stack:
        with netns.own(checked(NAMESPACE, namespace)):
            listeners = [stack.enter_context(socket.socket(_FAMILIES[version])) for _, version in devices]
        for listener, (device, version) in zip(listeners, devices, strict=True):
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, checked(_DEVICE, device).encode())
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            # A standby gets its link-local addresses only when it takes over.
            listener.setsockopt(socket.IPPROTO_IP, _IP_FREEBIND, 1)
            listener.bind(
                (cfg.CONF.metadata_address if version == 4 else cfg.CONF.metadata_address_v6, _HTTP)
            )
            listener.listen()
        handover.send(listeners)
