import os
import pwd
import re
import signal
import socket
import sys
from pathlib import Path

import pytest

from dpagent.lab.daemon import COMMAND
from dpagent.lab.waiting import wait_for
from tests.functional.base import Scenario, address

ROOT = Path(__file__).parents[2]
NET_BIND_SERVICE_ADMIN_AND_RAW = 1 << 10 | 1 << 12 | 1 << 13


class TestPrivilege(Scenario):
    def build(self):
        self.host = self.create_host()
        self.create_network("n1", dhcp_servers={"h1": address(2)})
        self.client.create_port("a", "n1", "h1", address(11))

    def assert_server_is_confined(self):
        [pid] = self.host.dnsmasq_pids()["n1"]
        status = dict(re.findall(r"(\w+):\s*(.*)", self.host.path(f"/proc/{pid}/status").read_text()))
        assert set(status["Uid"].split()) == {str(pwd.getpwnam("nobody").pw_uid)}
        assert status["NoNewPrivs"] == "1"
        for kind in ("CapEff", "CapPrm", "CapBnd"):
            assert int(status[kind], 16) == NET_BIND_SERVICE_ADMIN_AND_RAW

    def test_server_is_not_root_and_a_planted_link_is_not_followed(self):
        self.build()
        victim = self.lab.folder / "victim"
        victim.write_text("precious")
        (self.host.state_path / "dhcp-segments/n1").mkdir(parents=True)
        (self.host.state_path / "dhcp-segments/n1/leases").symlink_to(victim)
        [a] = self.boot("a", configure=False)
        a.lease()
        self.assert_server_is_confined()
        assert (victim.read_text(), victim.stat().st_uid) == ("precious", 0)
        assert (self.host.state_path / "control.sock").stat().st_mode & 0o077 == 0

    def test_second_agent_is_refused_and_the_first_ends_with_its_helper(self):
        self.build()
        self.apply()
        second = self.host.agent.command("run")
        assert second.returncode == 1
        assert "already running" in second.stderr
        assert self.host.agent.status()["converged"]

        assert self.host.agent.kill_helper() == 1
        assert "helper has ended" in self.host.agent.log()

    def test_helper_that_dies_with_a_request_unread_leaves_no_traceback(self):
        self.host = self.create_host()
        self.apply()
        os.kill(int(self.host.agent.processes()[1].name), signal.SIGSTOP)
        self.create_network("n1", dhcp_servers={"h1": address(2)})
        self.lab.write_model(self.client.text())
        wait_for(
            "the request",
            lambda: re.search(r"ESTAB +[1-9].*dpagent", self.host.run("ss", "--unix", "--processes")),
        )
        assert self.host.agent.kill_helper() == 1
        assert "Traceback" not in self.host.agent.log()

    def test_dead_helper_is_not_replaced_by_one_without_our_settings(self):
        script = (
            "from dpagent.privileged import context, namespaces\n"
            "context.cfg.CONF([])\ncontext.start_helper('', [])\n"
            "context.default.channel.close()\nnamespaces.list_namespaces('qdhcp-')"
        )
        stderr = self.create_host().attempt(sys.executable, "-c", script).stderr
        assert stderr.endswith("Failure: the privileged helper has ended\n")

    @pytest.mark.parametrize(
        "call",
        [
            "ensure_namespace('qdhcp-../../etc/x')",
            "set_devices('qdhcp-n1', [('eth0', '06:00:00:00:00:01 up', 1500, False, False)])",
            "start_daemon('qdhcp-theirs', 'dnsmasq', [[], 'example.test'])",
            "find_daemon('qdhcp-n1\\n', 'dnsmasq', [[], 'example.test'], 'dhcp')",
            "send_to_server('theirs', [])",
            "remove_namespace('/')",
            "ensure_namespace('qrouter-../x')",
            "set_devices('qrouter-theirs', [])",
            "set_devices('qrouter-r', [('eth0', '06:00:00:00:00:01', 1500, False, False)])",
            "set_addresses_and_routes('qrouter-theirs', {}, {}, {})",
            "commit_tables('theirs', {'dpagent': None}, False)",
            "commit_tables('r', {'filter': None}, False)",
            "commit_tables('r', {'dpagent': [{'name': 'c', 'rules': [[{'log': None}]]}]}, False)",
            "end_connections('theirs', [{}])",
            "end_connections('link', [{}])",
            "announce('r', '../lo', [])",
            "start_daemon('qrouter-theirs', 'radvd', [])",
            "start_daemon('qrouter-r', 'sh', [])",
            "fingerprints(['../1/ns/net'])",
            "open_listeners('qrouter-theirs', [])",
            "open_listeners('../1/ns/net', [])",
            "describe_namespace('/proc/1/ns/net')",
        ],
    )
    def test_verbs_refuse_names_and_namespaces_that_are_not_the_agents(self, call):
        host = self.create_host()
        host.ip("netns add qdhcp-theirs", "netns add qrouter-theirs")
        host.path("/run/netns/qrouter-link").symlink_to("qrouter-r")
        script = (
            "from dpagent.privileged import context\n"
            + "".join(
                f"from dpagent.privileged.{name} import *\n"
                for name in ("dhcp", "inspection", "metadata", "namespaces", "router")
            )
            + f"context.cfg.CONF([])\ncontext.cfg.CONF.set_override('state_path', {str(host.state_path)!r})\n"
            "context.start_helper('', [])\n"
            "remove_namespace('qdhcp-theirs')\nremove_namespace('qrouter-theirs')\n"
            f"ensure_namespace('qrouter-r')\n{call}"
        )
        assert re.search(
            r"Failure: .*(refuses th|not the agent's)", host.attempt(sys.executable, "-c", script).stderr
        )
        assert host.namespaces() == ["qdhcp-theirs", "qrouter-link", "qrouter-r", "qrouter-theirs"]

    def test_only_real_sockets_in_the_switchs_folder_are_granted(self):
        host = self.create_host()
        host.switch.add_bridge("br-x")
        with socket.socket(socket.AF_UNIX) as other:
            other.bind(str(victim := host.folder / "other.sock"))
        (host.switch.folder / "link.mgmt").symlink_to(victim)
        (plain := host.switch.folder / "file.mgmt").touch()
        script = (
            "from dpagent.privileged import context, switch\ncontext.cfg.CONF([])\n"
            "context.cfg.CONF.set_override('agent_user', 'daemon')\n"
            f"context.cfg.CONF.set_override('ovsdb_connection', 'unix:{host.switch.folder}/db.sock', 'ovs')\n"
            "context.start_helper('', [])\nswitch.grant_sockets()"
        )
        host.run(sys.executable, "-c", script)
        paths = [host.switch.folder / "db.sock", host.switch.folder / "br-x.mgmt", victim, plain]
        assert [bool(os.listxattr(path)) for path in paths] == [True, True, False, False]

        host.run(sys.executable, "-c", script.replace("'daemon'", "'nobody'"))
        # An inherited descriptor leads past the folders above, which are closed to these users.
        attempt = 'exec 3<"$1"; setpriv --reuid="$2" --regid=65534 --clear-groups test -w /dev/fd/3/db.sock'
        host.switch.folder.chmod(0o755)
        statuses = [
            host.attempt("sh", "-c", attempt, "sh", host.switch.folder, user).returncode
            for user in ("daemon", "nobody", "bin")
        ]
        assert statuses == [0, 0, 1]

    def test_neutrons_things_are_touched_only_in_a_takeover_and_once_its_agents_have_stopped(self):
        host, router = self.create_host(), "748cc23b-081c-4212-8264-c20f5cd5bb67"
        devices = {f"qrouter-{router}": "qr-12345678-9a", "qrouter-x": "qr-12345678-9b"}
        for name, device in (devices | {"qdhcp-n": "ns-12345678-9c"}).items():
            host.ip(f"netns add {name}", f"link add tap{device[3:]} type veth peer {device} netns {name}")
        calls = [
            f"namespaces.ensure_namespace('qrouter-{router}')",
            "namespaces.ensure_namespace('qrouter-x')",
            "takeover.evict_stock_server('tap12345678-9c')",
            "hybrid.release_ports(['qvo12345678-9d'])",
            "context.begin(True)",
        ]

        def allowed(*, takeover):
            script = (
                "from dpagent.privileged import context, hybrid, namespaces, takeover\n"
                f"context.cfg.CONF([])\ncontext.cfg.CONF.set_override('state_path', '{host.state_path}')\n"
                f"context.start_helper('', [], takeover={takeover})\n"
            )
            script += "".join(f"try: {call}; print(1)\nexcept context.Failure: print(0)\n" for call in calls)
            return [line == "1" for line in host.run(sys.executable, "-c", script).split()]

        assert allowed(takeover=False) == [False, False, False, True, False]
        agents = [
            host.spawn("bash", "-c", f"exec -a neutron-{kind}-agent sleep 300")
            for kind in ("l3", "dhcp", "openvswitch")
        ]
        wait_for("the stand-ins", lambda: len(host.attempt("pgrep", "-f", "^neutron-").stdout.split()) == 3)
        assert allowed(takeover=True) == [False] * 5
        assert host.run("ip", "-brief", "link").count("tap12345678") == 3
        for agent in agents:
            agent.kill()
            agent.wait()
        assert allowed(takeover=True) == [True, False, True, True, False]
        assert host.namespaces() == sorted(devices)
        assert "tap12345678-9a" not in host.run("ip", "link")

    def test_ordinary_user_runs_it_through_sudo_and_the_shipped_filter(self):
        self.build()
        host, user = self.host, pwd.getpwnam("daemon")
        host.agent.options["agent"]["root_helper"] = (
            f"sudo -n {Path(COMMAND[0]).parent}/dpagent-rootwrap /etc/dpagent/rootwrap.conf"
        )
        host.agent.write_config()
        etc = host.folder / "etc"
        # oslo.config would fail at the byte-order mark, and take the comment for part of the path.
        as_saved = re.sub(
            r"(state_path = .*)", r"  \1  # note", f"\ufeff{host.agent.config_file.read_text()}"
        )
        files = {
            "dpagent/dpagent.conf": as_saved,
            "dpagent/rootwrap.conf": (ROOT / "etc/rootwrap.conf").read_text(),
            "dpagent/rootwrap.d/dpagent.filters": (ROOT / "rootwrap.d/dpagent.filters").read_text(),
            "sudoers": "Defaults !fqdn\n"
            + (ROOT / "etc/sudoers").read_text().replace("dpagent ALL", "daemon ALL"),
        }
        for name, text in files.items():
            (etc / name).parent.mkdir(parents=True, exist_ok=True)
            (etc / name).write_text(text.replace("/opt/dpagent/bin", str(Path(COMMAND[0]).parent)))
        host.run("mount", "-t", "overlay", "-o", f"lowerdir={etc}:/etc", "overlay", "/etc")
        self.lab.write_model(self.client.text())

        # The capability stands in for access to the checkout and to the switch's sockets.
        as_user = ["setpriv", f"--reuid={user.pw_uid}", f"--regid={user.pw_gid}", "--clear-groups"]
        as_user += ["--inh-caps=+dac_override", "--ambient-caps=+dac_override"]
        with host.agent.log_file.open("a") as log:
            host.agent.process = host.spawn(*as_user, *COMMAND, "run", output=log)
        [a] = self.boot("a", configure=False)
        assert a.lease()["ip"] == address(11)
        self.assert_server_is_confined()
        assert Path(f"/proc/{host.agent.process.pid}/status").read_text().count(f"Uid:\t{user.pw_uid}\t") == 1

        wrapper = [*as_user, *host.agent.options["agent"]["root_helper"].split()]
        tail = [
            "--privsep_context",
            "dpagent.privileged.context.default",
            "--privsep_sock_path",
            "/tmp/tmpx/privsep.sock",
        ]
        for command in (["id"], ["privsep-helper", "--config-file", host.agent.config_file, *tail]):
            assert "a password is required" in host.attempt(*wrapper, *command).stderr

    def test_a_helper_that_would_read_another_value_is_refused(self):
        host = self.create_host()
        host.agent.options["DEFAULT"]["daemon_user"] = "nobody  # note"
        host.agent.options["agent"]["root_helper"] = "setpriv --reuid=0 --regid=0 --clear-groups"
        host.agent.write_config()
        caps = "+dac_override,+setuid,+setgid"
        as_user = [
            "setpriv",
            "--reuid=1",
            "--regid=1",
            "--clear-groups",
            f"--inh-caps={caps}",
            f"--ambient-caps={caps}",
        ]
        result = host.attempt(
            "timeout", 60, *as_user, *COMMAND, "run", "--config-file", host.agent.config_file
        )
        assert result.returncode == 1
        assert "the privileged helper reads another value for daemon_user;" in result.stderr
