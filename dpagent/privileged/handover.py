"""Passing sockets to the agent, which privsep itself can't do. For use inside verbs."""

import os
import socket
import stat
from collections.abc import Sequence

from dpagent.common.errors import Failure
from dpagent.common.files import opened
from dpagent.privileged.checks import state_path

# The agent's socket in the state folder.
SOCKET = "handover.sock"
MOST_AT_ONCE = 200


def send(sockets: Sequence[socket.socket]) -> None:
    with (
        opened(state_path() / SOCKET, os.O_PATH | os.O_NOFOLLOW) as target,
        socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK) as sender,
    ):
        if not stat.S_ISSOCK((status := os.fstat(target)).st_mode) or status.st_nlink != 1:
            raise Failure(f"{state_path() / SOCKET} is not the agent's socket; remove it")
        sender.connect(f"/proc/self/fd/{target}")
        socket.send_fds(sender, [b"."], [each.fileno() for each in sockets])
