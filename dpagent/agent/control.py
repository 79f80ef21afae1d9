"""The control socket: one line of JSON in, one or more out. Only the agent's user and root can open it."""

import json
import socket
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from dpagent.common.errors import BadInput, Failure
from dpagent.common.files import socket_address


class NotRunning(Failure):
    pass


class NoAnswer(Failure):
    pass


def socket_path(state_path: Path) -> Path:
    return state_path / "control.sock"


def ask(state_path: Path, request: dict[str, Any], seconds: float) -> dict[str, Any]:
    return next(replies(state_path, request, seconds))


def replies(state_path: Path, request: dict[str, Any], seconds: float) -> Iterator[dict[str, Any]]:
    """The first must come within `seconds`. They end only with a Failure."""
    path = socket_path(state_path)
    try:
        with socket.socket(socket.AF_UNIX) as connection, socket_address(path) as address:
            connection.settimeout(seconds)
            connection.connect(address)
            connection.sendall(json.dumps(request).encode() + b"\n")
            with connection.makefile("rb") as stream:
                while "refused" not in (reply := json.loads(stream.readline())):
                    yield reply
                    connection.settimeout(None)
    except PermissionError:
        raise Failure(
            f"no permission to open {str(path)!r}; run this as root or as the agent's user"
        ) from None
    except TimeoutError:
        raise NoAnswer(f"the agent at {str(path)!r} did not answer within {seconds:.3g} seconds") from None
    except (OSError, ValueError):
        raise NotRunning(
            f"no agent is running on state_path {str(state_path)!r}; "
            "start 'dpagent run' with the same configuration"
        ) from None
    raise (BadInput if reply.get("exit_status") == BadInput.exit_status else Failure)(reply["refused"])
