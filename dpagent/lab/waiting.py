"""Waiting on a condition."""

import os
import time
from collections.abc import Callable
from typing import TypeVar

from dpagent.common.errors import Failure

_T = TypeVar("_T")

# How many times longer to wait, as in an emulated machine.
SLOWNESS = float(os.environ.get("DPAGENT_LAB_SLOWNESS", 1))


def wait_for(what: str, condition: Callable[[], _T | None], seconds: float = 30, pause: float = 0.02) -> _T:
    """Returns the condition's first true value."""
    deadline = time.monotonic() + seconds * SLOWNESS
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise Failure(f"waited {seconds:g} seconds in vain for {what}")
        time.sleep(pause)
    return result
