"""The privsep context, and the life of its helper process."""

import asyncio
import contextlib
import gc
import logging
import os
import shlex
import sys
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from oslo_config import cfg
from oslo_privsep import capabilities, priv_context

from dpagent.common.errors import Failure, explain
from dpagent.common.options import HELPER_OPTIONS

LOG = logging.getLogger(__name__)

cfg.CONF.register_opts(HELPER_OPTIONS)

_SECONDS_BETWEEN_PINGS, _SECONDS_TO_ANSWER = 4, 10

# In the helper: whether it was started for a takeover.
_is_takeover: bool | None = None
# In the agent: when the ping that is still unanswered was sent.
_pinged_at: float | None = None


class _Context(priv_context.PrivContext):
    def stop(self) -> None:
        """privsep calls this only to replace a dead helper, through sudo and without our settings."""
        raise Failure("the privileged helper has ended")


default = _Context(
    "dpagent.privileged",
    cfg_section="privsep_dpagent",
    pypath=f"{__name__}.default",
    capabilities=[
        capabilities.CAPS_BYNAME[f"CAP_{name}"]
        for name in (
            "CHOWN",
            "DAC_OVERRIDE",
            "FOWNER",
            "KILL",
            "NET_ADMIN",
            "NET_BIND_SERVICE",
            "NET_RAW",
            "SYS_ADMIN",
        )
    ],
)


@default.entrypoint
def begin(takeover: bool) -> dict[str, str]:
    """The first call, made before the agent has read anything from the network. Returns the settings."""
    global _is_takeover
    if _is_takeover is not None:
        raise Failure("the privileged helper refuses that once it has begun")
    _is_takeover = takeover
    return _settings()


def is_takeover() -> bool:
    return _is_takeover is True


@default.entrypoint
def ping() -> int:
    return os.getpid()


def _settings() -> dict[str, str]:
    values = {option.dest: cfg.CONF[option.dest] for option in HELPER_OPTIONS}
    values["state_path"] = os.path.realpath(values["state_path"])
    return {
        name: ",".join(value) if isinstance(value, list) else str(value) for name, value in values.items()
    }


def own_configuration() -> list[str]:
    """The arguments that give a helper this process's settings exactly. Only root may pass them."""
    lines = ["[DEFAULT]\n", *(f'{name} = "{text}"\n' for name, text in _settings().items())]
    os.write(ini := os.memfd_create("helper"), "".join(lines).replace("$", "$$").encode())
    return ["--config-file", f"/proc/{os.readlink('/proc/self')}/fd/{ini}"]


def start_helper(
    root_helper: str, config_arguments: Sequence[str], *, may_fork: bool = True, takeover: bool = False
) -> None:
    """Call before any thread exists. pyroute2 fails in a fork of a process that eventlet has patched."""
    try:
        if os.geteuid() == 0 and may_fork:
            # A fork shares the memory of all that is imported, as long as the collector leaves it alone.
            gc.freeze()
            os.register_at_fork(after_in_child=gc.enable)
            default.start(priv_context.Method.FORK)
        else:
            if os.geteuid() == 0:
                root_helper, config_arguments = "", own_configuration()
            helper = Path(sys.executable).with_name("privsep-helper")
            program = "privsep-helper" if "rootwrap" in root_helper or not helper.exists() else str(helper)
            command = shlex.join([*shlex.split(root_helper), program, *config_arguments])
            cfg.CONF.set_override("helper_command", command.replace("$", "$$"), group=default.cfg_section)
            default.start(priv_context.Method.ROOTWRAP)
        as_the_helper_reads = begin(takeover)
    except Exception as error:
        raise Failure(
            f"can't start the privileged helper: {explain(error)}; "
            f"run as root, or let this user run [agent] root_helper ({root_helper!r})"
        ) from None
    if names := [name for name, text in _settings().items() if text != as_the_helper_reads[name]]:
        raise Failure(
            f"the privileged helper reads another value for {', '.join(names)}; "
            "write the option with no comment or indentation, or make root_helper dpagent-rootwrap"
        )


def when_helper_dies(callback: Callable[[], object]) -> None:
    """Call once, on the event loop. It also starts the pings that `helper_problem` goes by."""
    asyncio.get_running_loop().add_reader(os.pidfd_open(ping()), callback)
    threading.excepthook = _log_thread_failure
    threading.Thread(target=_keep_pinging, name="helper-ping", daemon=True).start()


def helper_problem() -> str | None:
    """Never blocks."""
    if (since := _pinged_at) is None or time.monotonic() - since < _SECONDS_TO_ANSWER:
        return None
    return "the privileged helper does not answer, so routers and DHCP servers can't be changed or checked"


def _keep_pinging() -> None:
    global _pinged_at
    with contextlib.suppress(Failure, OSError):
        while True:
            time.sleep(_SECONDS_BETWEEN_PINGS)
            _pinged_at = time.monotonic()
            ping()
            _pinged_at = None


def _log_thread_failure(failure: threading.ExceptHookArgs) -> None:
    # A helper that dies with a request unread resets the connection. That is no bug, so it gets no traceback.
    cause = None if failure.exc_type is ConnectionResetError else failure.exc_value
    LOG.error("thread %s: %s", failure.thread and failure.thread.name, failure.exc_value, exc_info=cause)
