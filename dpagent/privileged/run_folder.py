"""A folder for the files of a router's daemons that the agent must not change. For use inside verbs."""

import contextlib
import os
import shutil
from pathlib import Path

from dpagent.common import names
from dpagent.common.files import replace_file
from dpagent.privileged import daemons

_RUN = Path("/run/dpagent-ha")


def of(folder: Path) -> Path:
    """Its name marks the daemons as this agent's. They may write only in its subfolder `own`."""
    return _RUN / names.digest(str(folder), 16)


def make(folder: Path) -> Path:
    run, account = of(folder), daemons.user()
    if not (run / "own").is_dir():
        (run / "own").mkdir(parents=True)
        os.chown(run / "own", account.pw_uid, account.pw_gid)
        # The VRRP password is in there.
        os.chown(run, 0, account.pw_gid)
        run.chmod(0o750)
        _RUN.chmod(0o755)
        (run / "state").symlink_to(folder)
    return run


def write(folder: Path, name: str, text: str) -> bool:
    """Says whether the file has changed."""
    return replace_file(make(folder) / name, text, mode=0o644)


def remove(folder: Path) -> None:
    with contextlib.suppress(FileNotFoundError):
        shutil.rmtree(of(folder))
