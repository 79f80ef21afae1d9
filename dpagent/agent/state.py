"""The state folder, and the lock that keeps it to one process."""

import fcntl
import os
from pathlib import Path

from dpagent.common.errors import Failure


def lock_path(state_path: Path) -> Path:
    return state_path / "dpagent.lock"


def lock(state_path: Path) -> None:
    """Held until the process ends. A forked helper does not inherit this kind of lock."""
    try:
        state_path.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(lock_path(state_path), os.O_RDWR | os.O_CREAT, 0o600)
    except OSError as error:
        raise Failure(
            f"can't use state_path {str(state_path)!r}: {error.strerror}; "
            "make it a folder that this user can write"
        ) from None
    try:
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        raise Failure(
            f"another dpagent is already running on state_path {str(state_path)!r}; stop it first"
        ) from None


def memberships_path(state_path: Path) -> Path:
    return state_path / "multicast-groups.json"


def history_path(state_path: Path) -> Path:
    return state_path / "history"
