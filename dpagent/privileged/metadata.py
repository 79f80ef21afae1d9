"""The verb that opens the metadata proxy's sockets."""

import contextlib
import re
import socket
from collections.abc import Sequence

from oslo_config import cfg

from dpagent.privileged import handover, netns
from dpagent.privileged.checks import NAMESPACE, checked
from dpagent.privileged.context import default

_HTTP = 80
_DEVICE = re.compile(r"eth0|qr-[a-z0-9-]{11}")


@default.entrypoint
def open_listeners(namespace: str, devices: Sequence[str]) -> None:
    """Each socket is bound to its device, so the network that a request came from is beyond doubt."""
    with contextlib.ExitStack() as stack:
        with netns.own(checked(NAMESPACE, namespace)):
            listeners = [stack.enter_context(socket.socket()) for _ in devices]
        for listener, device in zip(listeners, devices, strict=True):
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, checked(_DEVICE, device).encode())
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind((cfg.CONF.metadata_address, _HTTP))
            listener.listen()
        handover.send(listeners)
