"""The TCP ends of Open vSwitch's connections, written like `tcp:127.0.0.1:6640`."""

import contextlib
import socket

Endpoint = tuple[str, int]


def endpoint_of(target: str) -> Endpoint:
    """Raises ValueError for any other kind of target."""
    kind, _, rest = target.partition(":")
    address, _, port = rest.rpartition(":")
    if kind not in ("tcp", "ssl") or not 0 < int(port) <= 0xFFFF:
        raise ValueError(target)
    return address.strip("[]"), int(port)


def is_listening(endpoint: Endpoint) -> bool:
    """Blocks. OVSDB's own `is_connected` lags by seconds."""
    with contextlib.suppress(OSError), socket.create_connection(endpoint, timeout=1):
        return True
    return False
