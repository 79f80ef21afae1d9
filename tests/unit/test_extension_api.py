"""The extension API's checks and bookkeeping, through the harness that authors use."""

import json
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dpagent.extensions import api, fields, registry
from dpagent.extensions.api import (
    CONTINUE,
    NORMAL,
    Flow,
    FlowError,
    Forward,
    Goto,
    Hook,
    L2Extension,
    Meter,
    Output,
    Redirect,
    Register,
    SetField,
    Table,
    Track,
    Zone,
)
from dpagent.extensions.builtin.qos import Qos
from dpagent.extensions.claims import Claim, Claims, Sort
from dpagent.extensions.testing import FakeNeutron, L2Harness
from dpagent.model.format.canonical import canonical
from dpagent.model.format.problems import ModelError
from tests.unit.models import ROOT, SMALL

IP = {"eth_type": 0x0800}


class Bare(L2Extension):
    def consume_api(self, api):
        self.api, self.bridge = api, api.request_int_br()
        self.table = self.bridge.request_table("after", Hook.FROM_PORT)
        self.early = self.bridge.request_table("before", Hook.FROM_PORT_BEFORE_FIREWALL)


@pytest.mark.parametrize(
    ("flow", "complaint"),
    [
        (lambda it: Flow(0), "'0' is not a table"),
        (lambda it: Flow(Table("other", "br-int", Hook.FROM_PORT, "t", 0)), "belongs to extension other"),
        (lambda it: Flow(it.api.request_tun_br().request_table("t", Hook.TUNNEL_IN)), "is on bridge br-tun"),
        (lambda it: Flow(it.table, 1, {Register("other", "r", 1): 1}), "belongs to extension other"),
        (lambda it: Flow(it.table, 1, IP, [Track(Zone("other", "z"))]), "belongs to extension other"),
        (lambda it: Flow(it.table, 1, IP, [Track(7)]), "'7' is not a zone"),
        (lambda it: Flow(it.table, 1, {}, [Goto(60)]), "'60' is not a table"),
        (lambda it: Flow(it.table, 1, {}, [Goto(it.early)]), "not a subtable"),
        (lambda it: Flow(it.table, 1, {"reg0": 1}), "'reg0' is not a field"),
        (lambda it: Flow(it.table, 1, {}, [SetField("port", 1)]), "can't be changed"),
        (lambda it: Flow(it.table, 1, {}, [Output(1)]), "firewall_bypass_extensions"),
        (lambda it: Flow(it.early, 1, {}, [Redirect(1)]), "firewall_bypass_extensions"),
        (
            lambda it: Flow(it.early, 1, {}, [api.Copy([api.Group([[Forward(1)]])])]),
            "firewall_bypass_extensions",
        ),
        (lambda it: Flow(it.early, 1, {}, [api.Resume(it.table, 1, 1)]), "firewall_bypass_extensions"),
        (lambda it: Flow(it.table, 1, {}, [api.Resume(it.early, 1, 1)]), "needs a table at FROM_PORT"),
        (lambda it: Flow(it.table, 1, {}, [api.Pick(it.api.request_register("r", 2), 5)]), "1 to 4 ways"),
        (lambda it: Flow(it.table, 1, {}, [NORMAL]), "has no meaning"),
        (lambda it: Flow(it.table, 1, {}, [Redirect(0xFFFB)]), "not an ofport"),
        (lambda it: Flow(it.table, 1, {}, ["output:1"]), "not an action"),
        (lambda it: Flow(it.table, 1, {}, [CONTINUE, CONTINUE]), "must be the last"),
        (lambda it: Flow(it.table, 1, {}, [Meter("a", pps=1), Meter("b", pps=1)]), "first action"),
        (lambda it: Flow(it.table, 1, {}, [Meter("a")]), "needs a rate"),
        (lambda it: Flow(it.table, 0), "0 is the table's miss"),
        (lambda it: Flow(it.table, 1, {"tcp_dst": 1}), "needs eth_type"),
        (lambda it: Flow(it.table, 1, IP | {"tcp_dts": 1}), "did you mean 'tcp_dst'"),
        (lambda it: Flow(it.table, 1, IP | {"ipv4_dst": "2001:db8::/32"}), "holds 32 bits"),
        (lambda it: Flow(it.table, 1, IP | {"ip_dscp": 64}), "holds 6 bits"),
        (lambda it: it.bridge.request_table("t", Hook.TUNNEL_IN), "request_tun_br"),
        (lambda it: it.bridge.request_table("a/b", Hook.TO_PORT), "is not a name"),
        (lambda it: it.api.request_own_br("br-tun"), "choose another name"),
    ],
)
def test_wrong_flow_is_refused_by_name(flow, complaint):
    host = L2Harness(Bare, local_ip="192.0.2.1")
    with pytest.raises(FlowError, match=complaint):
        host.extension.bridge.set_flows("key", [flow(host.extension)])
    host.advance(0)
    assert host.flows() == []


def test_a_host_without_tunnels_or_physnets_offers_none():
    offered = L2Harness(Bare).extension.api
    assert (offered.request_tun_br(), offered.request_phy_brs(), offered.neutron) == (None, [], None)


def test_timers_repeat_until_cancelled():
    host, ticks = L2Harness(Bare), []
    timer = host.extension.api.call_later(2, lambda: ticks.append(1), repeat=True)
    for seconds, count in ((1, 0), (1, 1), (2, 2)):
        host.advance(seconds)
        assert len(ticks) == count
    timer.cancel()
    host.advance(10)
    assert len(ticks) == 2


def test_packets_go_out_at_a_limited_rate():
    host = L2Harness(Bare)
    assert sum(host.extension.bridge.send_packet(bytes(60), [Redirect(1)]) for _ in range(1500)) == 1000
    host.advance(0.1)
    assert len(host.sent_packets) == 1000
    assert host.extension.bridge.send_packet(bytes(60), [Redirect(1)])


def test_a_frame_handed_to_the_harness_reaches_the_extension():
    class Echo(Bare):
        def handle_packet(self, packet):
            self.bridge.send_packet(packet.data[::-1], [Redirect(packet.in_port)])

    host, frame = L2Harness(Echo), bytes(range(60))
    host.receive_packet(frame, 7)
    assert [(data, list(actions)) for data, actions in host.sent_packets] == [(frame[::-1], [Redirect(7)])]


def test_damaged_state_is_reported_and_not_used(tmp_path):
    host = L2Harness(Bare, state_path=tmp_path)
    host.extension.api.save_state({"a": 1})
    assert L2Harness(Bare, state_path=tmp_path).extension.api.load_state() == {"a": 1}
    next(tmp_path.glob("extensions/*")).write_text("{")
    assert host.extension.api.load_state() is None
    host.advance(0)
    assert "is not used" in host.status["saved state"]


def test_state_of_release_20a255e_opens(tmp_path):
    released = ROOT / "tests/releases/20a255e/neutron-state/extensions/qos.json"
    (tmp_path / "extensions").mkdir()
    (tmp_path / "extensions/tested.json").write_bytes(released.read_bytes())
    state = L2Harness(Bare, state_path=tmp_path).extension.api.load_state()
    assert state and state == json.loads(released.read_text())["state"]


def test_a_failed_save_is_reported_and_the_newest_state_is_saved_later(tmp_path):
    host = L2Harness(Bare, state_path=tmp_path)
    (obstacle := tmp_path / "extensions").touch()
    for state in ({1: "old"}, {1: "new"}):
        with pytest.raises(OSError):
            host.extension.api.save_state(state)
        host.advance(60)
        assert "can't be saved" in host.status["saved state"]
    obstacle.unlink()
    host.advance(60)
    assert (host.extension.api.load_state(), host.status) == ({"1": "new"}, {})


claims = st.builds(
    lambda sort, owner, name, width: Claim(
        sort, owner, "", str(name), str(width) if sort is Sort.REGISTER else ""
    ),
    st.sampled_from([Sort.TABLE, Sort.REGISTER, Sort.ZONE]),
    st.sampled_from("ab"),
    st.integers(0, 400),
    st.integers(1, 4),
)


@given(st.lists(claims, max_size=60), st.randoms())
def test_numbers_differ_and_a_new_process_finds_the_same(toggled, random):
    first, second = Claims(), Claims()
    for claim in toggled:
        first.release(claim) if claim in first.numbers else first.take(claim)
    second.restore(first.stored, "ab")
    for claim in random.sample(list(first.numbers), len(first.numbers)):
        second.take(claim)
    assert second.numbers == first.numbers
    used = [
        (claim.sort, number + bit)
        for claim, number in first.numbers.items()
        for bit in range(int(claim.detail or 1))
    ]
    assert len(used) == len(set(used))


def read(section):
    return registry.model_parser(under_neutron=False)(
        [("m.yaml", f"{SMALL}extensions:\n  {section}\n".encode())]
    )


@pytest.mark.parametrize(
    ("section", "complaint"),
    [
        ("qos: {policies: {p: {ports: [b]}}}", "'b' is not a known port"),
        ("qos: {policies: {p: {egres_kbps: 1}}}", "did you mean 'egress_kbps'"),
        ("qos: {policies: {p: {egress_kbps: 10M}}}", "'10M' is not a whole number"),
        ("qos: {policies: {p: {egress_burst_kbps: 1}}}", "needs egress_kbps"),
        ("qos: {policies: {p: {ports: a}, q: {ports: a}}}", "has the policy 'p' already"),
        ("qos: {policy: {}}", "did you mean 'policies'"),
        ("qos: [1]", "not a list"),
        ("mirror: {taps: {t: {ports: a, to: a}}}", "its own traffic"),
        ("mirror: {taps: {t: {ports: a}}}", "to is missing"),
    ],
)
def test_a_section_is_refused_with_its_line(section, complaint):
    with pytest.raises(ModelError, match=complaint) as refusal:
        read(section)
    assert [problem.line for problem in refusal.value.problems] == [26]


def test_a_sections_spelling_changes_nothing_and_its_canonical_form_reads_the_same():
    plain = read("qos: {policies: {p: {ports: [a], egress_kbps: 100}}}").model
    assert read("qos: {policies: {p: {egress_kbps: '0100', ports: a, dscp_mark: null}}}").model == plain
    saved = json.dumps(canonical(plain)).encode()
    assert registry.model_parser(under_neutron=False)([("saved", saved)]).model == plain


def test_a_reader_that_raises_or_hangs_only_refuses_the_model(monkeypatch):
    monkeypatch.setattr(Qos, "read_section", lambda section: {}["oops"])
    with pytest.raises(ModelError, match="raised KeyError"):
        read("qos: {}")
    monkeypatch.setattr(registry, "SECONDS_TO_VALIDATE", 0.01)
    monkeypatch.setattr(Qos, "read_section", lambda section: subprocess.run(["sleep", "1"]))
    with pytest.raises(ModelError, match="took more than"):
        read("qos: {}")


def test_beside_neutron_the_file_holds_only_extensions(tmp_path):
    def check(text, *options):
        (model := tmp_path / "model.yaml").write_text(text)
        return subprocess.run(
            [sys.executable, "-m", "dpagent", "check", model, *options], capture_output=True, text=True
        )

    (config := tmp_path / "neutron.conf").write_text("[DEFAULT]\ntransport_url = rabbit://192.0.2.1/\n")
    alone = "version: 1\nextensions: {mirror: {taps: {t: {ports: some-id, to: other-id}}}}"
    assert check(alone, "--config-file", config).returncode == 0
    assert "transport_url" in check(alone).stderr
    assert "networks come from Neutron" in check(SMALL, "--config-file", config).stderr


def test_qos_reports_rules_that_it_does_not_enforce():
    neutron = FakeNeutron()
    limit = {
        "object_name": "QosBandwidthLimitRule",
        "direction": "ingress",
        "max_kbps": 8000,
        "max_burst_kbps": 0,
    }
    neutron.objects.append(policy := {"object_name": "QosPolicy", "id": "gold", "rules": [limit]})
    host = L2Harness(Qos, neutron=neutron)
    port = host.add_port("a", qos_policy_id="gold")
    meter, _ = host.actions_at(Hook.TO_PORT, port=port.ofport)
    assert (meter.kbps, meter.burst, host.status) == (8000, 2000, {})
    policy["rules"] = [{"object_name": "QosFutureRule"}]
    host.push("updated", policy)
    assert (host.flows(), "QosFutureRule" in host.status["a"]) == ([], True)


def test_the_reference_names_all_that_is_public():
    page = (ROOT / "docs/extension-api.md").read_text()
    assert [
        name for name in (*api.__all__, *fields.FIELDS, *Hook.__members__) if f"`{name}" not in page
    ] == []
