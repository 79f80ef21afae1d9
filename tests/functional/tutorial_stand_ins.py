"""The programs of the tutorial that need a network or systemd. It runs under the name of each."""

import configparser
import os
import select
import shlex
import shutil
import socket
import subprocess
import sys
import venv
from pathlib import Path

HOST_FOLDER = Path(os.environ["HOST_FOLDER"])


def install_packages(packages):
    """The machine that runs the tests must have them."""
    for package in packages:
        status = subprocess.check_output(["dpkg-query", "--show", "-f", "${db:Status-Status}", package])
        assert status == b"installed", package


def make_venv(folder):
    """A real one. Its pip builds and installs dpagent, and finds the libraries among those of the tests."""
    venv.create(folder, symlinks=True)
    [packages] = folder.glob("lib/*/site-packages")
    (packages / "libraries.pth").write_text("/run/libraries\n")
    offline = "--no-index --no-build-isolation --no-compile --disable-pip-version-check --no-cache-dir"
    (folder / "bin/pip").write_text(f'#!/bin/sh\nexec {folder}/bin/python -m pip "$@" {offline}\n')
    (folder / "bin/pip").chmod(0o755)
    # Installing oslo.privsep would have brought this.
    helper = folder / "bin/privsep-helper"
    helper.write_text(f"#!{folder}/bin/python\nfrom oslo_privsep.daemon import helper_main\nhelper_main()\n")
    helper.chmod(0o755)


def copy_from_host(sources, target):
    paths = (f"{HOST_FOLDER.parent}/{source.replace(':', '')}" for source in sources)
    subprocess.run(["cp", "-r", *paths, target], check=True)


def start_service(name):
    """As its unit says, and returning once it is ready."""
    unit = configparser.ConfigParser(interpolation=None)
    unit.read(f"/etc/systemd/system/{name}.service")
    user = unit["Service"]["User"]
    shutil.chown(f"/var/lib/{unit['Service']['StateDirectory']}", user, user)
    as_user = ["setpriv", f"--reuid={user}", f"--regid={user}", "--init-groups"]
    with (
        socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as news,
        (HOST_FOLDER / "dpagent.log").open("a") as log,
    ):
        news.bind("/run/notify")
        os.chmod("/run/notify", 0o666)
        service = subprocess.Popen(
            [*as_user, *shlex.split(unit["Service"]["ExecStart"])],
            env={"PATH": "/usr/sbin:/usr/bin:/sbin:/bin", "NOTIFY_SOCKET": "/run/notify"},
            cwd="/",
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        while news in select.select([news, os.pidfd_open(service.pid)], [], [])[0]:
            if b"READY=1" in news.recv(4096):
                return
    sys.exit(f"{name} has ended with status {service.wait()}")


match [Path(sys.argv[0]).name, *sys.argv[1:]]:
    case ["apt-get", "update"]:
        pass
    case ["apt-get", "install", "-y", *packages]:
        install_packages(packages)
    case ["python3", "-m", "venv", folder]:
        make_venv(Path(folder))
    case ["scp", "-r", *sources, target]:
        copy_from_host(sources, target)
    case ["systemctl", "enable", "--now", name]:
        start_service(name)
    case _:
        sys.exit(f"the lab has no stand-in for: {shlex.join(sys.argv)}")
