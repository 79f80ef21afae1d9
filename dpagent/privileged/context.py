"""The privsep context, and the life of its helper process."""

import gc
import os
import shlex
import sys
import threading
from collections.abc import Callable, Sequence
from pathlib import Path

from oslo_config import cfg
from oslo_privsep import capabilities, priv_context

from dpagent.common.errors import Failure, explain
from dpagent.common.options import HELPER_OPTIONS

cfg.CONF.register_opts(HELPER_OPTIONS)

# Python's default, not the agent's: each netlink socket leaves cycles behind.
_GC_THRESHOLD = 700, 10, 10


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


def _own_configuration() -> list[str]:
    """The arguments that give a helper our settings exactly, which root may do without a file of its own."""
    values = {option.dest: cfg.CONF[option.dest] for option in HELPER_OPTIONS}
    texts = {
        name: ",".join(value) if isinstance(value, list) else str(value) for name, value in values.items()
    }
    ini = os.memfd_create("helper")
    os.write(
        ini,
        "".join(["[DEFAULT]\n", *(f'{name} = "{text}"\n' for name, text in texts.items())])
        .replace("$", "$$")
        .encode(),
    )
    return ["--config-file", f"/proc/{os.readlink('/proc/self')}/fd/{ini}"]


def start_helper(root_helper: str, config_arguments: Sequence[str], *, may_fork: bool = True) -> None:
    """Call before any thread exists. pyroute2 fails in a fork of a process that eventlet has patched."""
    try:
        if os.geteuid() == 0 and may_fork:
            # A fork shares the memory of all that is imported, as long as the collector leaves it alone.
            gc.freeze()
            os.register_at_fork(after_in_child=lambda: gc.set_threshold(*_GC_THRESHOLD))
            default.start(priv_context.Method.FORK)
            return
        if os.geteuid() == 0:
            root_helper, config_arguments = "", _own_configuration()
        helper = Path(sys.executable).with_name("privsep-helper")
        program = "privsep-helper" if "rootwrap" in root_helper or not helper.exists() else str(helper)
        command = shlex.join([*shlex.split(root_helper), program, *config_arguments])
        cfg.CONF.set_override("helper_command", command.replace("$", "$$"), group=default.cfg_section)
        default.start(priv_context.Method.ROOTWRAP)
    except Exception as error:
        raise Failure(
            f"can't start the privileged helper: {explain(error)}; "
            f"run as root, or let this user run [agent] root_helper ({root_helper!r})"
        ) from None


def when_helper_dies(callback: Callable[[], object]) -> None:
    """`callback` runs on another thread."""
    channel, report = default.channel, threading.excepthook

    def report_unless_reader(failure: threading.ExceptHookArgs) -> None:
        # A helper that dies with a request unread resets the connection, which privsep doesn't expect.
        if not (
            channel and failure.thread is channel.reader_thread and failure.exc_type is ConnectionResetError
        ):
            report(failure)

    def wait() -> None:
        if channel:
            channel.reader_thread.join()
        callback()

    threading.excepthook = report_unless_reader
    threading.Thread(target=wait, name="helper-watch", daemon=True).start()
