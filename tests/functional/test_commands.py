import json
import re
import resource
import subprocess
import sys
from pathlib import Path

import pytest

from dpagent.lab.daemon import COMMAND
from dpagent.lab.waiting import wait_for
from tests.functional.base import Scenario, address

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples/two-racks.yaml"
MEMORY_CAP = 800 * 2**20


def dpagent(*arguments, command=COMMAND, **options):
    result = subprocess.run(
        [*command, *map(str, arguments)], capture_output=True, text=True, timeout=800, **options
    )
    assert "Traceback" not in result.stderr
    return result


def capped_check(path):
    return dpagent(
        "check", path, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (MEMORY_CAP,) * 2)
    )


class TestCheck:
    def test_prints_the_canonical_form(self):
        result = dpagent("check", "--json", EXAMPLE)
        assert result.returncode == 0
        assert json.loads(result.stdout)["ports"]["web-1"]["mac_address"] == "52:54:00:12:34:11"

    def test_lists_each_error_with_file_and_line(self, tmp_path):
        path = tmp_path / "model.yaml"
        path.write_text(EXAMPLE.read_text().replace("id: 101", "id: 5000"))
        result = dpagent("check", path)
        assert (result.returncode, result.stdout) == (2, "")
        assert re.findall(rf"^{path}:(\d+): .*'5000'", result.stderr, re.MULTILINE) == ["21", "22"]

    @pytest.mark.parametrize(
        "hostile",
        [
            lambda: "version: 1\nnetworks: " + "[" * 500_000,
            lambda: "a0: &a0 [x]\n" + "".join(f"a{n}: &a{n} [{f'*a{n - 1},' * 9}]\n" for n in range(1, 30)),
            lambda: (
                "a0: &a0 {x: 1}\n"
                + "".join(f"a{n}: &a{n} {{<<: [*a{n - 1}, *a{n - 1}]}}\n" for n in range(1, 90))
            ),
            lambda: "networks: [" + "0," * 20_000_000 + "]",
            lambda: "#" * 70 * 2**20,
        ],
        ids=["deep", "aliases", "merges", "many values", "oversized"],
    )
    def test_hostile_file_is_refused_under_a_memory_cap(self, tmp_path, hostile):
        (tmp_path / "model.yaml").write_text(hostile())
        result = capped_check(tmp_path / "model.yaml")
        (tmp_path / "model.yaml").unlink()
        assert (result.returncode, bool(re.search("limit of|nesting depth", result.stderr))) == (2, True)

    def test_fifty_thousand_ports_are_accepted(self, tmp_path):
        network = "{segments: {s: {network_type: local}}, subnets: {s: {cidr: 198.18.0.0/15}}}"
        head = f"version: 1\nnetworks:\n  n: {network}\n"
        port = "  p{0}: {{network: n, host: h{1}, mac_address: 0200{0:08x}, fixed_ips: [198.18.{1}.{2}]}}\n"
        ports = "".join(port.format(n, n // 250, 1 + n % 250) for n in range(50_000))
        (tmp_path / "model.yaml").write_text(f"{head}ports:\n{ports}")
        assert "ports: 50000" in capped_check(tmp_path / "model.yaml").stdout


@pytest.mark.parametrize(
    ("arguments", "status", "complaint"),
    [
        (["status"], 1, "no agent is running"),
        (["status", "--wait", "0.2"], 1, "no agent is running"),
        (["status", "--wait", "soon"], 2, "'soon' is not a number"),
        (["status", "--config-file", "/nonexistent.conf"], 2, "'/nonexistent.conf'"),
        (["run"], 2, "model_file: is not set"),
        (["check", "/nonexistent.yaml"], 2, "/nonexistent.yaml:1: can't read"),
    ],
)
def test_failures_have_their_exit_status_and_a_cause(tmp_path, arguments, status, complaint):
    (tmp_path / "dpagent.conf").write_text(f"[DEFAULT]\nstate_path = {tmp_path}\n")
    result = dpagent(*arguments, "--config-dir", tmp_path)
    assert (result.returncode, complaint in result.stderr) == (status, True)


class TestStatus(Scenario):
    def test_table_shows_users_text_as_text_and_loads_no_heavy_library(self):
        host = self.create_host()
        self.create_network("n1")
        self.client.create_port("a", "n1", "h1", address(11))
        self.apply()
        host.plug(host.add_guest("x", "02:00:00:00:00:01").tap, "[/bold]:smile:")
        table = host.agent.command("status", "--wait", 30).stdout
        assert re.search(r"\[/bold\]:smile: +unknown", table)
        assert re.search(r" a +waiting .*iface-id=a", table)

        imports = host.attempt(
            sys.executable,
            "-X",
            "importtime",
            "-m",
            "dpagent",
            "status",
            "--config-file",
            host.agent.config_file,
        )
        assert "oslo_config" in imports.stderr
        assert not re.search(r"\b(os_ken|ovsdbapp|oslo_privsep|pyroute2|yaml)\b", imports.stderr)


class TestDemo:
    @pytest.mark.long
    def test_runs_from_a_git_url_outside_the_checkout(self, tmp_path):
        """pip builds a wheel from the last commit, so this also shows that the wheel is whole."""
        copy = tmp_path / "repository"
        subprocess.run(["git", "-c", "safe.directory=*", "clone", "-q", ROOT, copy], check=True)
        subprocess.run([sys.executable, "-m", "venv", tmp_path / "venv"], check=True)
        subprocess.run([tmp_path / "venv/bin/pip", "install", "-q", f"git+file://{copy}"], check=True)
        result = dpagent("demo", "--json", command=[tmp_path / "venv/bin/dpagent"], cwd="/")
        assert result.returncode == 0, result.stderr
        outcomes = [check["outcome"] for check in json.loads(result.stdout)["checks"]]
        assert sum(outcome.startswith("lease ") for outcome in outcomes) == 4
        assert outcomes[-2:] == ["answered", "refused"]

    @pytest.mark.long
    @pytest.mark.timeout(900)
    def test_runs_under_neutron(self):
        result = dpagent("demo", "--neutron", "--json")
        assert result.returncode == 0, result.stderr
        assert [host["source"]["kind"] for host in json.loads(result.stdout)["hosts"]] == ["neutron"] * 2

    def test_keep_leaves_a_lab_that_its_script_removes(self):
        result = dpagent("demo", "--keep")
        stop = Path(result.stderr.split()[-1])
        first_process = Path(re.search(r"/proc/\d+", stop.read_text())[0], "ns/pid")
        try:
            assert result.returncode == 0
            subprocess.run([stop.parent / "on-web-1", "ping", "-c", "1", "-w", "10", address(2)], check=True)
        finally:
            subprocess.run([stop], check=True)
        assert not stop.parent.exists()
        wait_for(
            "the lab to end",
            lambda: not first_process.exists() or not first_process.with_name("net").exists(),
        )


class TestNeutronsOptions(Scenario):
    def test_the_log_is_copied_to_a_file_that_may_be_missing_or_rotated(self):
        host = self.create_host()
        host.agent.options["DEFAULT"]["log_dir"] = folder = host.folder / "logs"
        self.create_network("n1")
        [warning] = self.apply()["warnings"]
        assert warning.startswith("log_file can't be written")
        folder.mkdir()
        for number, name in enumerate("ab", 11):
            self.client.create_port(name, "n1", "h1", address(number))
            self.boot(name)
            assert f"port {name}: active" in (folder / "dpagent.log").read_text()
            (folder / "dpagent.log").rename(folder / "rotated")
        assert host.agent.status()["warnings"] == []

    def test_drop_flows_on_start_deletes_only_what_others_added_before_the_start(self):
        host = self.create_host()
        host.agent.options["agent"]["drop_flows_on_start"] = True
        self.create_network("n1")
        self.apply()
        flows = host.switch.all_flows()
        host.switch.ofctl("add-flow", "br-int", "table=3,actions=drop")
        wait_for("the warning", lambda: "1 foreign flows" in str(host.agent.status()["warnings"]))
        assert host.agent.kill_and_restart()["flow_mods_sent"] == 1
        assert host.switch.all_flows() == flows
