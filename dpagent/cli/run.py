"""`dpagent run`."""

import argparse
import sys
import warnings

from dpagent.common.errors import BadInput


class _NoEventlet:
    """python-ovs and oslo would import it wherever it is installed, which is slow and prints a warning."""

    def find_spec(self, name: str, path: object, target: object = None) -> None:
        if name == "eventlet":
            raise ModuleNotFoundError("eventlet is available only with 'dpagent run --eventlet'", name=name)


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
    # Either must come before anything that makes a lock or looks for eventlet.
    if arguments.eventlet:
        _patch_for_eventlet()
    else:
        sys.meta_path.insert(0, _NoEventlet())
    from oslo_config import cfg

    from dpagent.agent import daemon
    from dpagent.agent.config.files import Configuration

    daemon.run(
        Configuration(cfg.CONF, arguments.config), takeover=arguments.takeover, is_patched=arguments.eventlet
    )
