"""Debian's OVN on a lab host, to measure against: both databases, ovn-northd and ovn-controller."""

import subprocess
from collections.abc import Sequence

from dpagent.lab.host import Host
from dpagent.lab.waiting import wait_for

_WORDS_PER_COMMAND = 20_000


class Ovn:
    def __init__(self, host: Host, local_ip: str) -> None:
        self._host = host
        self.folder = host.folder / "ovn"
        self.folder.mkdir()
        host.environment |= dict.fromkeys(("OVN_RUNDIR", "OVN_LOGDIR"), str(self.folder))
        for name in ("nb", "sb"):
            database = self.folder / f"{name}.db"
            host.run("ovsdb-tool", "create", database, f"/usr/share/ovn/ovn-{name}.ovsschema")
            self._spawn(
                "ovsdb-server",
                database,
                f"--remote=punix:{self.folder}/ovn{name}_db.sock",
                f"--unixctl={database}.ctl",
            )
            wait_for(f"OVN's {name}", (self.folder / f"ovn{name}_db.sock").exists)
        self._spawn("ovn-northd")
        settings = {
            "system-id": host.name,
            "ovn-remote": f"unix:{self.folder}/ovnsb_db.sock",
            "ovn-encap-ip": local_ip,
        }
        settings |= {"ovn-encap-type": "geneve", "ovn-bridge-datapath-type": host.switch.datapath_type}
        host.switch.vsctl(
            "set", "Open_vSwitch", ".", *(f'external_ids:{key}="{value}"' for key, value in settings.items())
        )

    def _spawn(self, *command: object) -> subprocess.Popen[str]:
        return self._host.spawn(*command, "-vconsole:off", "-vsyslog:off", output=subprocess.DEVNULL)

    def configure(self, commands: Sequence[Sequence[str]]) -> None:
        """Returns once ovn-northd has done its part."""
        words: list[str] = []
        for number, command in enumerate(commands, 1):
            words += ["--", *command]
            if len(words) > _WORDS_PER_COMMAND or number == len(commands):
                self._host.run("ovn-nbctl", "--wait=sb", *words)
                words = []

    def start_controller(self) -> subprocess.Popen[str]:
        return self._spawn("ovn-controller", f"unix:{self._host.switch.folder}/db.sock")
