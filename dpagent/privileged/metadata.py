"""The verb that opens the metadata proxy's sockets."""

import contextlib
import os
import re
import socket
import stat
from collections.abc import Sequence

from oslo_config import cfg

from dpagent.common.errors import Failure
from dpagent.common.files import opened
from dpagent.privileged import netns
from dpagent.privileged.checks import NAMESPACE, checked, state_path
from dpagent.privileged.context import default

# The agent's socket in the state folder. privsep itself can't pass a descriptor.
HANDOVER = "handover.sock"
SOCKETS_AT_ONCE = 200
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
        target = stack.enter_context(opened(state_path() / HANDOVER, os.O_PATH | os.O_NOFOLLOW))
        if not stat.S_ISSOCK((status := os.fstat(target)).st_mode) or status.st_nlink != 1:
            raise Failure(f"{state_path() / HANDOVER} is not the agent's socket; remove it")
        sender = stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK))
        sender.connect(f"/proc/self/fd/{target}")
        socket.send_fds(sender, [b"."], [listener.fileno() for listener in listeners])
