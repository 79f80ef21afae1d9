"""A lab whose first host is the machine itself: Debian's Open vSwitch, and the agent's service."""

import configparser
import itertools
import json
import shutil
import subprocess
import time
from pathlib import Path

from dpagent.lab.daemon import Daemon
from dpagent.lab.host import Host
from dpagent.lab.lab import Lab
from dpagent.lab.switch import Switch
from dpagent.lab.waiting import wait_for

CONFIG_FILE, MODEL_FILE = Path("/etc/dpagent/dpagent.conf"), Path("/etc/dpagent/model.yaml")
STATE = Path("/var/lib/dpagent")

_installed = configparser.ConfigParser(default_section="none", interpolation=None)
_installed.read(CONFIG_FILE)


def systemctl(*arguments):
    return subprocess.run(
        ["systemctl", *arguments], check=True, capture_output=True, text=True
    ).stdout.strip()


def service_property(name):
    return systemctl("show", "--value", f"--property={name}", "dpagent")


class Service(Daemon):
    def __init__(self, host, options):
        super().__init__(host, host.folder, options)
        self.config_file = CONFIG_FILE
        self._since = time.time()

    @property
    def is_running(self):
        return service_property("ActiveState") == "active"

    def start(self):
        self.write_config()
        systemctl("start", "dpagent")
        self.process = "systemd's"

    def send_signal(self, number):
        systemctl("kill", "--kill-whom=main", f"--signal={number.name}", "dpagent")

    def stop(self, number=None):
        systemctl("stop", "dpagent")
        return 0

    def kill_and_restart(self):
        pid = service_property("MainPID")
        self.write_config()
        systemctl("kill", "--kill-whom=main", "--signal=SIGKILL", "dpagent")
        wait_for(
            "systemd to start it again",
            lambda: service_property("MainPID") not in (pid, "0") and self.is_running,
            seconds=300,
        )
        return self.converge()

    def log(self):
        command = ["journalctl", "--unit=dpagent", "--output=cat", f"--since=@{self._since}"]
        return subprocess.run(command, capture_output=True, text=True).stdout


class SystemSwitch(Switch):
    def __init__(self, host):
        self.folder, self.datapath_type, self._node = Path("/run/openvswitch"), "system", host

    def restart(self, daemon):
        systemctl("restart", daemon)
        self.vsctl("set", "Open_vSwitch", ".", f"external_ids:restarted={time.time_ns()}")


class Machine(Host):
    def __init__(self, sandbox, name, folder):
        folder.mkdir()
        self.name, self.folder, self.state_path, self.netns = name, folder, STATE, "/proc/1/ns/net"
        self.environment = {"PATH": "/usr/sbin:/usr/bin", "LC_ALL": "C.UTF-8"}
        self._sandbox, self._numbers = sandbox, itertools.count(1)
        self._enter = ["nsenter", f"--net={self.netns}"]
        self.switch = SystemSwitch(self)
        options = {section: dict(_installed[section]) for section in _installed.sections()}
        options["DEFAULT"]["host"] = name
        self.agent = Service(self, options)

    def attempt(self, *command, feed=""):
        """Outside the lab's PID namespace, where the switch's and the agent's pid files mean something."""
        return subprocess.run(
            list(map(str, command)), input=feed, capture_output=True, text=True, env=self.environment
        )

    def path(self, inside):
        return Path(inside)

    def reset(self):
        self.agent.stop()
        self.agent.command("cleanup")
        for bridge in self.switch.bridges():
            self.switch.vsctl("del-br", bridge)
        links = (link["ifname"] for link in json.loads(self.run("ip", "-json", "link")))
        self.ip(*(f"link delete {name}" for name in links if name.startswith(("tap", "nic"))))
        MODEL_FILE.unlink(missing_ok=True)


class MachineLab(Lab):
    """Further hosts are namespaces, on the kernel's datapath too."""

    keeps_machine = False

    def _make_host(self, name, datapath_type):
        if self.hosts:
            return super()._make_host(name, "system")
        return Machine(self._sandbox, name, self.folder / name)

    def write_model(self, text):
        super().write_model(text)
        shutil.copy(self.model_file, draft := MODEL_FILE.with_name(".draft"))
        draft.replace(MODEL_FILE)

    def close(self):
        for host in [] if self.keeps_machine else list(self.hosts.values())[:1]:
            host.reset()
        super().close()


class OnTheMachine:
    """A mix-in for a scenario."""

    lab_class = MachineLab
