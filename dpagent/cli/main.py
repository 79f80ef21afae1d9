"""The `dpagent` command. Each subcommand imports only what it needs, so that the quick ones stay quick."""

import contextlib
import importlib
import os
import signal
import sys
from collections.abc import Sequence

from dpagent.cli.parser import parse
from dpagent.common.errors import Failure, explain

# Older versions can't be imported without it.
_WORKS_WITHOUT_EVENTLET = {"oslo.privsep": [3, 12], "oslo.messaging": [18, 4]}


class _NoEventlet:
    """python-ovs and oslo would import it wherever it is installed, which costs 17 MB and prints warnings."""

    def find_spec(self, name: str, path: object, target: object = None) -> None:
        if name == "eventlet":
            raise ModuleNotFoundError("eventlet is available only with 'dpagent run --eventlet'", name=name)


def _hide_eventlet() -> None:
    from importlib.metadata import PackageNotFoundError, version

    for package, oldest in _WORKS_WITHOUT_EVENTLET.items():
        with contextlib.suppress(PackageNotFoundError):
            if [int(part) for part in version(package).split(".")[:2]] < oldest:
                return
    sys.meta_path.insert(0, _NoEventlet())


def main(argv: Sequence[str] | None = None) -> int:
    arguments = parse(argv)
    uses_ovsdb = arguments.command in ("cleanup", "doctor", "plug", "unplug", "support-bundle")
    if uses_ovsdb or (arguments.command == "run" and not arguments.eventlet):
        _hide_eventlet()
    if arguments.command == "run":
        # Until the daemon listens for these, there is nothing to reread and nothing to finish.
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        signal.signal(signal.SIGTERM, lambda number, frame: os._exit(0))
    try:
        module = importlib.import_module(f"dpagent.cli.{arguments.command.replace('-', '_')}")
        status: int = module.main(arguments)
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except Failure as error:
        print(error, file=sys.stderr)
        return error.exit_status
    except OSError as error:
        print(explain(error), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return int(status)
