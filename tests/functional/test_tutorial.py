"""The commands of docs/tutorial.md, as they are printed, and what it says that they print.

Each lab host gets a private view of the folders that the commands write to. The lab has no package archive,
systemd or ssh, so tutorial_stand_ins.py does the work of those programs.
"""

import re
import shutil
import sys
import sysconfig
from pathlib import Path

from tests.functional.base import Scenario

ROOT = Path(__file__).parents[2]
STEP = re.compile(
    r"^(?P<host>host-\d)# (?P<command>[^\n]*<<EOF\n.*?\nEOF|[^\n]*)\n(?P<output>.*?)(?=^host-\d# |\Z)",
    re.M | re.S,
)
PRIVATE_VIEW = """
mkdir /run/libraries /run/openvswitch /run/stand-ins
mount --bind -o ro "$1" /run/libraries
mount --bind "$2/ovs" /run/openvswitch
for path in /etc /opt /usr/local /var/lib; do
    mkdir -p "/run/changes$path" "/run/work$path"
    mount -t overlay -o "lowerdir=$path,upperdir=/run/changes$path,workdir=/run/work$path" overlay "$path"
done
mkdir -p /etc/dpagent /opt/dpagent /var/lib/dpagent
mount --bind "$2/etc/dpagent" /etc/dpagent
mount -t tmpfs -o mode=755 tmpfs /opt/dpagent
mount -t tmpfs -o mode=755 tmpfs /var/lib/dpagent
echo 'Defaults !fqdn' >/etc/sudoers.d/lab
"""


def steps():
    blocks = re.findall(r"^```(\w*)\n(.*?)^```", (ROOT / "docs/tutorial.md").read_text(), re.M | re.S)
    for language, block in blocks:
        found = list(STEP.finditer(block))
        assert (language, "".join(step[0] for step in found)) == ("console", block)
        yield from (step.groups() for step in found)


def fits(printed, output):
    """An ellipsis stands for any text."""
    pattern = ".*".join(re.escape(part.strip()) for part in printed.split("…"))
    return re.fullmatch(pattern, output.strip(), re.S)


class TestTutorial(Scenario):
    def add_empty_host(self, name):
        host = self.create_host(name, tunnels=True)
        for folder in ("dpagent", "etc", "rootwrap.d"):
            shutil.copytree(ROOT / folder, host.folder / "checkout" / folder)
        for file in ("LICENSE", "README.md", "pyproject.toml", "setup.cfg"):
            shutil.copy(ROOT / file, host.folder / "checkout")
        (settings := host.folder / "etc/dpagent/conf.d").mkdir(parents=True)
        (settings / "lab.conf").write_text("[ovs]\ndatapath_type = netdev\n")
        (self.lab.folder / str(host.agent.options["ovs"]["local_ip"])).symlink_to(host.folder)
        host.run("sh", "-ec", PRIVATE_VIEW, "sh", sysconfig.get_path("purelib"), host.folder)
        source = Path(__file__).with_name("tutorial_stand_ins.py").read_text()
        for program in ("apt-get", "python3", "scp", "systemctl"):
            (path := host.path(f"/run/stand-ins/{program}")).write_text(f"#!{sys.executable}\n{source}")
            path.chmod(0o755)
        path = f"/run/stand-ins:{host.environment['PATH']}"
        host.environment |= {"PATH": path, "OVS_RUNDIR": "/run/openvswitch", "HOST_FOLDER": str(host.folder)}

    def test_its_commands_work_and_print_what_it_shows(self):
        for name in ("host-1", "host-2"):
            self.add_empty_host(name)
        self.resolve_underlay()
        for name, command, printed in steps():
            host = self.lab.hosts[name]
            result = host.attempt("bash", "-ec", f"exec 2>&1; cd $HOST_FOLDER/checkout\n{command}")
            assert result.returncode == 0 and fits(printed, result.stdout), f"{command}\n{result.stdout}"
        assert "port web-2: active" in self.lab.hosts["host-2"].agent.log()
