"""`dpagent run`."""

import argparse
import gc
import os
import warnings

from dpagent.cli.first_process import stay_behind_as_init
from dpagent.common.errors import BadInput


def _patch_for_eventlet() -> None:
    # It takes `poll` from `select`, where patching removes it.
    import inotify_simple  # noqa: F401

    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            import eventlet
    except ImportError:
        raise BadInput("--eventlet needs eventlet; run: pip install 'dpagent[eventlet]'") from None
    eventlet.monkey_patch()


def main(arguments: argparse.Namespace) -> int:
    if os.getpid() == 1:
        stay_behind_as_init()
    # The imports make many objects and hardly any garbage. The daemon turns the collector on after them.
    gc.disable()
    # It must come before anything that makes a lock or looks for eventlet.
    if arguments.eventlet:
        _patch_for_eventlet()
    from oslo_config import cfg

    from dpagent.agent import daemon
    from dpagent.agent.config.files import Configuration

    daemon.run(
        Configuration(cfg.CONF, arguments.config), takeover=arguments.takeover, is_patched=arguments.eventlet
    )
