"""The agent's side of systemd's protocol, and the files that `dpagent install` writes."""

import signal
import socket
import subprocess

from dpagent.lab.daemon import COMMAND
from tests.functional.base import Scenario, address


class TestNotifying(Scenario):
    def test_it_is_ready_once_wired_and_says_how_things_stand(self):
        host = self.create_host()
        self.create_network("n")
        self.client.create_port("a", "n", "h1", address(11))
        self.client.create_port("b", "n", "h1", address(12))
        a = self.create_guest("a", plug=False)
        host.switch.add_bridge("br-int")
        host.plug(a.tap, "a")
        self.lab.write_model(self.client.text())
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
            systemd.bind(str(path := host.folder / "notify"))
            systemd.settimeout(60)
            host.environment |= {"NOTIFY_SOCKET": str(path), "WATCHDOG_USEC": "300000"}

            heard = set()

            def hears(words):
                for _ in range(300):
                    if words in heard:
                        heard.remove(words)
                        return True
                    heard.update(systemd.recv(4096).decode().splitlines())
                return False

            host.agent.start()
            assert hears("READY=1")
            assert self.is_installed(a)
            assert hears("STATUS=ports: 1 active, 1 waiting")
            assert hears("WATCHDOG=1")
            host.agent.send_signal(signal.SIGHUP)
            assert hears("RELOADING=1")
            assert hears("READY=1")

            # With no model from anywhere, it must not hold up the boot.
            host.agent.stop()
            host.agent.command("cleanup")
            self.lab.write_model("networks: {\n")
            host.agent.start()
            assert hears("READY=1")
            assert hears("STATUS=there is no model yet; the newest model is refused")


def test_install_keeps_an_edited_configuration(tmp_path):
    def install():
        return subprocess.run([*COMMAND, "install", "--root", tmp_path], capture_output=True, text=True)

    if "others than root can write" in (first := install()).stderr:
        # The checkout belongs to the developer, so sudo must not be given it. The VM's tests do install.
        assert (first.returncode, list(tmp_path.iterdir())) == (1, [])
        return
    assert first.returncode == 0, first.stderr
    subprocess.run(["visudo", "--check", "--file", tmp_path / "etc/sudoers.d/dpagent"], check=True)
    assert f"ExecStart={COMMAND[0]} run" in (tmp_path / "etc/systemd/system/dpagent.service").read_text()
    assert "dpagent-daemon:" in (tmp_path / "etc/passwd").read_text()
    completing = (
        f"source {tmp_path}/etc/bash_completion.d/dpagent; "
        "COMP_WORDS=(dpagent tr) COMP_CWORD=1; _shtab_dpagent"
    )
    assert (
        subprocess.check_output(["bash", "-c", f'{completing}; echo "${{COMPREPLY[@]}}"'], text=True)
        == "trace\n"
    )
    (tmp_path / "etc/dpagent/dpagent.conf").write_text("edited")
    assert install().returncode == 0
    assert (tmp_path / "etc/dpagent/dpagent.conf").read_text() == "edited"
