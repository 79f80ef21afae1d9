"""The verb that lets an unprivileged agent reach Open vSwitch, which makes its sockets for root alone."""

import contextlib
import os
import pwd
import stat
import struct
from pathlib import Path

from oslo_config import cfg

from dpagent.common.errors import Failure
from dpagent.common.files import opened
from dpagent.common.options import OVSDB_CONNECTION
from dpagent.privileged.context import default

cfg.CONF.register_opt(OVSDB_CONNECTION, group="ovs")

_USUAL_DATABASE = Path("/run/openvswitch/db.sock")
_ACL = "system.posix_acl_access"
_ACL_VERSION = struct.pack("<I", 2)
_ENTRY = struct.Struct("<HHI")
_OWNER, _USER, _GROUP, _MASK, _OTHERS = 0x01, 0x02, 0x04, 0x10, 0x20
_NOBODY = 0xFFFF_FFFF
_READ_AND_WRITE = 6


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
                _allow(f"/proc/self/fd/{descriptor}", status.st_mode, uid)


def _allow(path: str, mode: int, uid: int) -> None:
    """Add to the access list, so that the owner, the group and other users keep what they have."""
    try:
        entries = {(tag, who): rights for tag, rights, who in _ENTRY.iter_unpack(os.getxattr(path, _ACL)[4:])}
    except OSError:
        entries = {
            (tag, _NOBODY): mode >> shift & 7 for tag, shift in ((_OWNER, 6), (_GROUP, 3), (_OTHERS, 0))
        }
    wanted = entries | {(_USER, uid): _READ_AND_WRITE, (_MASK, _NOBODY): mode >> 3 & 7 | _READ_AND_WRITE}
    if wanted != entries:
        packed = (_ENTRY.pack(tag, rights, who) for (tag, who), rights in sorted(wanted.items()))
        os.setxattr(path, _ACL, _ACL_VERSION + b"".join(packed))
