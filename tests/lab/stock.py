"""Neutron's own OVS and DHCP agents on a lab host, to work with and to measure against."""

import os
import signal
import subprocess
from collections.abc import Mapping
from pathlib import Path

from dpagent.common.programs import SEARCH_PATH
from dpagent.lab.daemon import write_ini
from dpagent.lab.host import Host


class StockAgents:
    """They are configured as the host's dpagent would be, which can then be given the same file."""

    def __init__(
        self,
        host: Host,
        venv: Path,
        *,
        l2_population: bool = True,
        use_veth: bool = False,
        more: Mapping[str, object] = {},
    ) -> None:
        self.config_file = host.folder / "neutron-agents.ini"
        self.log_file = host.folder / "neutron-agents.log"
        self.processes: list[subprocess.Popen[str]] = []
        self._host = host
        self._venv = venv
        # Their dnsmasq reads its files as nobody.
        host.folder.parent.chmod(0o711)
        options = host.agent.options
        write_ini(
            self.config_file,
            {
                "DEFAULT": {
                    "host": host.name,
                    "transport_url": options["DEFAULT"]["transport_url"],
                    "state_path": host.folder / "neutron",
                    "interface_driver": "openvswitch",
                    "ovs_use_veth": use_veth,
                    "enable_metadata_proxy": False,
                    "metadata_address": options["DEFAULT"]["metadata_address"],
                    **more,
                },
                "oslo_concurrency": {"lock_path": host.folder / "neutron-locks"},
                "ovs": {"ovsdb_connection": f"unix:{host.switch.folder}/db.sock"} | options["ovs"],
                "agent": options["agent"]
                | {"root_helper": "env", "l2_population": l2_population, "report_interval": 30},
                "securitygroup": {"firewall_driver": "openvswitch"} | options["securitygroup"],
            },
        )

    def start(self, *kinds: str) -> None:
        """Each kind is `openvswitch`, `dhcp` or `l3`."""
        for program in (f"neutron-{kind}-agent" for kind in kinds):
            with self.log_file.open("a") as log:
                path = f"PATH={self._venv}/bin:{SEARCH_PATH}"
                self.processes.append(
                    self._host.spawn("env", path, program, "--config-file", self.config_file, output=log)
                )

    def stop(self) -> None:
        """As in a crash, their flows, ports and dnsmasq stay."""
        for process in self.processes:
            # Each was started in a process group of its own, which holds its workers.
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        self.processes.clear()
