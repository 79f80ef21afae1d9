"""`dpagent-rootwrap`: oslo.rootwrap, with root's configuration read as the agent reads it."""

import sys
from pathlib import Path

from oslo_config import cfg
from oslo_rootwrap import cmd

from dpagent.agent.config.files import Configuration
from dpagent.common.errors import Failure
from dpagent.privileged.context import own_configuration


def main() -> None:
    # sudo has pinned the arguments: rootwrap's own file, the program, the files, and then privsep's.
    head, rest, paths = sys.argv[:3], sys.argv[3:], []
    while len(rest) > 1 and rest[0] in ("--config-file", "--config-dir"):
        paths.append((rest.pop(0), Path(rest.pop(0))))
    if paths:
        try:
            Configuration(cfg.CONF, paths).raise_if_wrong()
        except Failure as error:
            sys.exit(str(error))
        sys.argv = [*head, *own_configuration(), *rest]
    cmd.main()
