"""The extension log: which ports it watches, how it shares its rate, and what it writes."""

from collections import Counter
from pathlib import Path

import pytest
from oslo_config import cfg

from dpagent.agent.config.extensions import load_extensions
from dpagent.agent.config.files import Configuration
from dpagent.agent.config.settings import read_settings
from dpagent.common.errors import BadInput
from dpagent.extensions.api import Decision
from dpagent.extensions.builtin.log import lines
from dpagent.extensions.builtin.log.allowance import Allowance
from dpagent.extensions.builtin.log.extension import Log
from dpagent.extensions.l2_api import DECISIONS
from dpagent.extensions.registry import model_parser
from dpagent.extensions.testing import FakeNeutron, L2Harness, SectionError
from dpagent.model.format.problems import ModelError
from tests.unit.models import SMALL


def watch(harness):
    return next((value for key, value in harness._stated.items() if key[0] == DECISIONS), None)


def watched(harness):
    topics = watch(harness).topics if watch(harness) else ()
    return sorted(f"{name} {'accept' if is_allowed else 'drop'}" for name, is_allowed in topics)


def with_ports(**arguments):
    harness = L2Harness(Log, **arguments)
    harness.add_port("a", security_groups=("web",), project_id="shop")
    harness.add_port("b", security_groups=("db", "web"), project_id="bank")
    harness.add_port("open", port_security_enabled=False, project_id="shop")
    return harness


def neutrons_log(name, **fields):
    usual = {"resource_id": None, "target_id": None, "event": "ALL", "enabled": True, "project_id": "shop"}
    return {"object_name": "Log", "id": name, "resource_type": "security_group"} | usual | fields


def drop(port_id, reason="why"):
    return Decision(time=0, port_id=port_id, is_allowed=False, direction="egress", cause="c", reason=reason)


@pytest.mark.parametrize(
    ("log", "expected"),
    [
        ({}, ["a accept", "a drop", "b accept", "b drop"]),
        ({"event": "DROP", "security_groups": "db"}, ["b drop"]),
        ({"event": "accept", "ports": ["a", "b", "open"], "security_groups": ["db"]}, ["b accept"]),
        ({"ports": []}, []),
        ({"enabled": False}, []),
    ],
)
def test_the_section_chooses_the_ports(log, expected):
    assert watched(with_ports(section={"logs": {"one": log}})) == expected


def test_a_wrong_event_or_a_group_that_is_gone_is_refused_by_name():
    with pytest.raises(SectionError, match="'deny' is not one of accept, drop, all"):
        L2Harness(Log, section={"logs": {"one": {"event": "deny"}}})
    parse = model_parser(under_neutron=False)
    text = SMALL + "extensions:\n  log: {logs: {one: {security_groups: [spare]}}}\n"
    parse([("m.yaml", text.replace("  web:\n", "  spare: {rules: []}\n  web:\n").encode())])
    with pytest.raises(ModelError, match="'spare'"):
        parse([("m.yaml", text.encode())])


def test_neutrons_logs_are_fetched_by_need_and_outlive_a_restart(tmp_path):
    server = FakeNeutron()
    server.objects = [neutrons_log("1", event="DROP"), neutrons_log("2", resource_type="firewall_group")]
    harness = with_ports(neutron=server, state_path=tmp_path)
    harness.resync()
    assert watched(harness) == ["a drop"]
    harness.push("updated", server.objects[0])
    assert len(server.calls) == 1
    server.objects.append(neutrons_log("3", resource_id="db", event="ACCEPT"))
    harness.push("created", server.objects[-1])
    assert watched(harness) == ["a drop", "b accept"]
    gone = server.objects.pop(0)
    # The two pushes have overtaken each other.
    harness.push("deleted", gone)
    harness.push("updated", gone)
    assert watched(harness) == ["b accept"]
    server.is_connected = False
    assert watched(with_ports(neutron=server, state_path=tmp_path)) == ["b accept"]


def test_a_project_with_many_loud_ports_takes_nothing_from_a_quiet_one():
    loud, written = [f"loud-{number}" for number in range(20)], Counter()
    allowance = Allowance(100, 25)
    allowance.share_among(dict.fromkeys(loud, "one") | {"quiet": "other"})
    for tick in range(1000):
        for port_id in (*loud * 5, *["quiet"] * 4):
            written[port_id] += allowance.take(port_id, tick / 10)
    assert written["quiet"] == 4000
    assert 9000 < written.total() <= 100 * 100 + 22 * 25


def test_one_port_may_use_the_whole_rate():
    allowance = Allowance(1000, 25)
    allowance.share_among(dict.fromkeys(map(str, range(50))))
    written = sum(allowance.take("0", tick / 20) for tick in range(200) for _ in range(100))
    assert written == pytest.approx(10_000, rel=0.05)


def test_lines_that_a_full_disk_refused_are_counted_once_it_has_room(tmp_path):
    (path := tmp_path / "log").symlink_to("/dev/full")
    harness = with_ports(section={"logs": {"one": {}}}, options={"local_output_log_base": str(path)})
    harness.extension._api.call_later(0, lambda: watch(harness).callback([drop("a"), drop("a")], {"b": 3}))
    harness.advance(0)
    assert "No space left" in harness.status["file"]
    path.unlink()
    path.write_text("a line that was cut sh")
    harness.advance(5)
    assert sorted(line.partition(" ")[2] for line in path.read_text().splitlines()[1:]) == [
        "skipped=2 project_id=shop vm_ports=['a']",
        "skipped=3 project_id=bank vm_ports=['b']",
    ]
    assert "file" not in harness.status


def test_no_text_can_forge_a_field_or_a_line():
    text = lines.decision_line(drop("a", 'x" action=ACCEPT\n'), "p vm_port=b", ["one"]).text
    assert text.startswith("action=DROP project_id=\"p vm_port=b\" log_resource_ids=['one'] vm_port=a ")
    assert text.endswith(r'reason="x\" action=ACCEPT\n"')


def load(folder: Path, setting):
    path = folder / "dpagent.conf"
    path.write_text(f"[DEFAULT]\nmodel_file = m\n[agent]\nextensions = log\n[network_log]\n{setting}\n")
    config = Configuration(cfg.ConfigOpts(), [("--config-file", path)])
    return load_extensions(config, read_settings(config))[0].conf


def test_its_options_are_in_neutrons_section(tmp_path):
    assert dict(load(tmp_path, "rate_limit = 500")) == {
        "rate_limit": 500,
        "burst_limit": 25,
        "local_output_log_base": None,
    }
    for setting, complaint in (("burst_limit = 0", "burst_limit"), ("rate_limt = 5", "mean 'rate_limit'")):
        with pytest.raises(BadInput, match=complaint):
            load(tmp_path, setting)
