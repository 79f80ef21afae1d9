"""busybox's DHCP client, for a gateway that leases its address. For use inside verbs.

The client can't change the network. It notes each lease in one file, and the agent decides what to use.
"""

from pathlib import Path

from dpagent.privileged import daemons, ha, run_folder
from dpagent.privileged.checks import checked
from dpagent.privileged.kinds import Launch, Program

LEASE = "lease"
GRANTED, REVOKED = "granted", "revoked"
BOOT_ID = "/proc/sys/kernel/random/boot_id"

# One write of one length over the last, so that no reader finds the file empty and a full disk is no matter.
# The time is counted from the boot, since an edge host's clock may jump as soon as it has an uplink.
_NOTE = f"""\
read -r boot < {BOOT_ID}
read -r now _ < /proc/uptime
printf '%-200.200s\\n' "$event,$boot,$now,$ip,$subnet,${{router%% *}},$serverid,$lease" 1<> state/{LEASE}
"""
_HOOKS = {
    "bound": f"event={GRANTED}\n{_NOTE}",
    "renew": f"event={GRANTED}\n{_NOTE}",
    "nak": f"event={REVOKED}\n{_NOTE}",
    # These also come after a restart of the client, when the last lease still holds.
    "deconfig": "",
    "leasefail": "",
}


def _mark(folder: Path) -> str:
    return f"-p{run_folder.of(folder)}/own/udhcpc.pid"


def _launch(folder: Path, device: str) -> Launch:
    # `sh EVENT` runs the hook of that name in the working directory, even where /run is noexec.
    arguments = ["-f", _mark(folder), "-i", checked(ha.DEVICE, device), "-s", "/bin/sh"]
    arguments += ["-t", "5", "-T", "2", "-A", "5", "-o", "-O", "subnet", "-O", "router"]
    return Launch(arguments, directory=run_folder.of(folder))


def _configure(folder: Path) -> bool:
    for event, text in _HOOKS.items():
        run_folder.write(folder, event, text)
    # The client reads them anew for each event.
    return False


def _locate(folder: Path) -> str:
    """busybox takes its role from its name."""
    busybox, link = daemons.program("busybox", "busybox"), run_folder.make(folder) / "udhcpc"
    link.unlink(missing_ok=True)
    link.symlink_to(busybox)
    return str(link)


UDHCPC = Program(
    "udhcpc",
    "busybox",
    LEASE,
    _mark,
    _launch,
    _configure,
    reloads=False,
    locate=_locate,
    capabilities=("net_raw", "net_bind_service"),
    forks=False,
)
