"""Learning at once that a device has been deleted. The userspace switch does not notice."""

import asyncio
import socket
import sys
from collections.abc import Callable

_LINK_EVENTS = 1
_DELETED = (17).to_bytes(2, sys.byteorder)


def exists(name: str) -> bool:
    try:
        return bool(socket.if_nametoindex(name))
    except OSError:
        return False


def watch_deletions(callback: Callable[[], None]) -> None:
    events = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW | socket.SOCK_NONBLOCK, socket.NETLINK_ROUTE)
    events.bind((0, _LINK_EVENTS))

    def read() -> None:
        try:
            is_news = events.recv(6)[4:] == _DELETED
        except BlockingIOError:
            is_news = False
        except OSError:
            # Events were lost.
            is_news = True
        if is_news:
            callback()

    asyncio.get_running_loop().add_reader(events, read)
