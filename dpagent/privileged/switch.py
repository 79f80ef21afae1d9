"""The verb that lets an unprivileged agent reach Open vSwitch, which makes its sockets for root alone."""

import contextlib
import ctypes
import os
import pwd
import stat
from pathlib import Path
from typing import Any

from oslo_config import cfg

from dpagent.common.errors import Failure
from dpagent.common.files import opened
from dpagent.common.options import OVSDB_CONNECTION
from dpagent.privileged.context import default

cfg.CONF.register_opt(OVSDB_CONNECTION, group="ovs")

_USUAL_DATABASE = Path("/run/openvswitch/db.sock")
# From <sys/acl.h> and <acl/libacl.h>.
_ACL_TYPE_ACCESS, _TEXT_NUMERIC_IDS = 0x8000, 0x08


@default.entrypoint
def grant_sockets() -> None:
    """It takes no argument: the folder and the user come from the helper's own configuration."""
    try:
        uid = pwd.getpwnam(cfg.CONF.agent_user).pw_uid
    except KeyError:
        raise Failure(
            f"agent_user {cfg.CONF.agent_user!r} does not exist; name the user that runs the agent"
        ) from None
    remote = cfg.CONF.ovs.ovsdb_connection or ""
    database = (
        _USUAL_DATABASE.parent / remote.removeprefix("unix:")
        if remote.startswith("unix:")
        else _USUAL_DATABASE
    )
    for path in (database, *database.parent.glob("*.mgmt"), *database.parent.glob("ovs-vswitchd.*.ctl")):
        with contextlib.suppress(FileNotFoundError), opened(path, os.O_PATH | os.O_NOFOLLOW) as descriptor:
            status = os.fstat(descriptor)
            if stat.S_ISSOCK(status.st_mode) and status.st_nlink == 1:
                _allow(f"/proc/self/fd/{descriptor}".encode(), status.st_mode, uid)


def _allow(path: bytes, mode: int, uid: int) -> None:
    """Add to the access list, so that the owner, the group and other users keep what they have."""
    # Every host has this library, which its base tools need. Not every host has setfacl.
    libacl = ctypes.CDLL("libacl.so.1", use_errno=True)
    with contextlib.ExitStack() as stack:

        def allocate(function: Any, *arguments: object) -> ctypes.c_void_p:
            function.restype = ctypes.c_void_p
            if not (pointer := ctypes.c_void_p(function(*arguments))):
                raise Failure(f"can't read a socket's access list: {os.strerror(ctypes.get_errno())}")
            stack.callback(libacl.acl_free, pointer)
            return pointer

        present = allocate(libacl.acl_get_file, path, _ACL_TYPE_ACCESS)
        text = ctypes.string_at(allocate(libacl.acl_to_any_text, present, None, ord(" "), _TEXT_NUMERIC_IDS))
        kept = [entry for entry in text.decode().split() if not entry.startswith((f"user:{uid}:", "mask:"))]
        entries = [*kept, f"user:{uid}:rw", "mask::rwx" if mode & stat.S_IXGRP else "mask::rw"]
        wanted = allocate(libacl.acl_from_text, ",".join(entries).encode())
        if libacl.acl_set_file(path, _ACL_TYPE_ACCESS, wanted):
            raise Failure(f"can't change a socket's access list: {os.strerror(ctypes.get_errno())}")
