import contextlib
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dpagent.model.format.problems import ModelError
from tests.unit.models import ROOT, SMALL, edited, meaning, problems, read, read_model

RULE = "protocol: tcp, port_range_min: 22"
LAST = "    admin_state_up: false\n"


def test_values_mean_what_was_written():
    model = meaning(SMALL.replace("n1", "no").replace("  a:", "  0100:"))
    assert model["ports"]["0100"]["mac_address"] == "52:54:00:12:34:56"
    assert model["ports"]["0100"]["network"] == "no"
    assert model["ports"]["0100"]["admin_state_up"] is False
    assert model["networks"]["no"]["segments"]["s1"]["segmentation_id"] == 100


@pytest.mark.parametrize(
    "variant",
    [
        SMALL.replace("\n", "\r\n"),
        SMALL.replace("\n", "  \n").rstrip(),
        SMALL.encode("utf-8-sig"),
        SMALL.encode("utf-16"),
        ("\ufeff" + SMALL).encode("utf-16-be"),
        f"# caf\u00e9\n---\n{SMALL}...\n---\n",
        json.dumps(meaning(SMALL), indent="\t"),
        *(
            edited("52:54:00:12:34:56", mac)
            for mac in ("52-54-00-12-34-56", "5254.0012.3456", "525400123456", "52:54:0:12:34:56")
        ),
        *(edited("id: 100", f"id: {number}") for number in ("0100", "'100'", "0x64", "!!int 100")),
        *(edited("false", word) for word in ("no", "False", "'OFF'")),
        edited("vlan", "VLAN"),
        edited("[198.51.100.11]", "198.51.100.11"),
        edited("[web]", "[web, web]"),
        edited(RULE, "protocol: '6', port_range_min: 22, port_range_max: 22"),
        edited("rules:\n      - {", "rules:\n      - &r {").replace("ports:", "      - *r\nports:"),
        edited("    host: h1\n", "    <<: [{host: h1, network: other}]\n"),
        edited(LAST, LAST + "    dns_name: ~\n    allowed_address_pairs:\n"),
    ],
)
def test_ways_of_saving_change_nothing(variant):
    assert meaning(variant) == meaning(SMALL)


@pytest.mark.parametrize(
    ("old", "new", "line", "message"),
    [
        ("version: 1", "version: 2", 1, "version '2' is not supported"),
        ("version: 1\n", "", 1, "version is missing"),
        ("    host: h1", "    hots: h1", 20, "unknown key 'hots'; did you mean 'host'?"),
        (LAST, LAST * 2, 25, "duplicate key 'admin_state_up', first on line 24"),
        ("  a:", "  ../a:", 18, "'../a' is not a valid id"),
        ("  a:", '  "a\\n":', 18, "is not a valid id"),
        ("network: n1", "network: n2", 19, "network 'n2' is not a known network"),
        ("    host", "\thost", 20, "has a tab"),
        ("version: 1", "version:\u00a01", 2, "no-break space"),
        ("host: h1", "host: !!python/name:os.system h1", 20, "is not supported"),
        ("host: h1", "host: [h1]", 20, "takes a single value, not a list"),
        ("host: h1", "host: *nowhere", 20, "has no finished anchor"),
        ("52:54", "53:54", 21, "not a unicast MAC"),
        (".11]", ".255]", 22, "not a host address"),
        (".11]", ".2]", 22, "already used by subnet 'v4'"),
        ("[198.51.100.11]", "[203.0.113.1]", 22, "is in no subnet"),
        ("[198.51.100.11]", '["fe80::1%x\\ny"]', 22, "is not an IP address"),
        ("false", "maybe", 24, "neither true nor false"),
        (" [web]", "", 23, "security_groups has no value"),
        ("[web]", "[wbe]", 23, "did you mean 'web'?"),
        ("admin_state_up", "port_security_enabled", 23, "has no effect with port_security_enabled false"),
        ("id: 100", "id: 4095", 7, "from 1 to 4094"),
        ("id: 100", "id: \u0661\u0660", 7, "not a whole number"),
        ("vlan", "flat", 7, "a flat segment has no segmentation_id"),
        ("vlan", "vxlan", 7, "has no physical_network"),
        ("vlan", "vlna", 7, "did you mean 'vlan'?"),
        (
            "    subnets:",
            "      s2: {network_type: vlan, physical_network: p1, segmentation_id: 100}\n    subnets:",
            8,
            "already used",
        ),
        ("0/24", "5/24", 10, "has host bits set; did you mean 198.51.100.0/24?"),
        ("gateway_ip: 198.51.100.1", "gateway_ip: 192.0.2.1", 11, "not a host address in 198.51.100.0/24"),
        (
            "security_groups:\n  web",
            "      more: {cidr: 198.51.100.128/25}\nsecurity_groups:\n  web",
            13,
            "overlaps 'v4'",
        ),
        (
            "security_groups:\n  web",
            "      more: {cidr: 192.0.2.0/24, segment: s1}\nsecurity_groups:\n  web",
            9,
            "names no segment",
        ),
        (RULE, RULE + ", port_range_max: 21", 16, "port_range_min 22 is above port_range_max 21"),
        (RULE, "port_range_min: 22", 16, "needs a protocol"),
        (RULE, "protocol: gre, port_range_min: 22", 16, "are not supported"),
        (RULE, "protocol: icmp, port_range_max: 0", 16, "the ICMP type"),
        (RULE, "protocol: icmp, port_range_min: 256", 16, "from 0 to 255"),
        (RULE, "protocol: tpc", 16, "did you mean 'tcp'?"),
        (RULE, "protocol: icmpv6, ethertype: IPv4", 16, "only in IPv6"),
        (RULE, "ethertype: IPv6, remote_ip_prefix: 192.0.2.0/24", 16, "is IPv4, but ethertype is IPv6"),
        (RULE, "remote_group: nobody", 16, "not a known security group"),
        (RULE, "remote_address_group: web", 16, "not a known address group"),
        (RULE, "remote_group: web, remote_ip_prefix: 192.0.2.0/24", 16, "exclude each other"),
        (RULE, "remote_ip_prefix: ", 16, "has no value"),
        (LAST, "    dns_name: a,set:x\n", 24, "not a DNS name"),
        (LAST, '    extra_dhcp_opts: {opt_name: "67\\n3", opt_value: x}\n', 24, "line break"),
        (LAST, '    extra_dhcp_opts: {opt_name: "tag:x,3", opt_value: x}\n', 24, "not a DHCPv4 option"),
        (
            LAST,
            '    extra_dhcp_opts: {opt_name: router, opt_value: "192.0.2.1,tag:x"}\n',
            24,
            "not a list of IPv4",
        ),
        (LAST, "    extra_dhcp_opts: {opt_name: 54, opt_value: x}\n", 24, "set by the DHCP protocol"),
        (LAST, "routers: {r1: {interfaces: v4}}\n", 24, "host is missing"),
        (LAST, "---\nversion: 1\n", 25, "a second document"),
        (LAST, "    dns_name: " + "[" * 100, 24, "nested deeper"),
        (LAST, "    dns_name: " + "x" * 5000, 24, "over the limit"),
        (LAST, "    dns_name: \x07\n", 24, "not allowed"),
        (LAST, "    dns_name: \0\n", 24, "NUL byte"),
    ],
)
def test_fault_is_refused_with_its_line_and_cause(old, new, line, message):
    assert [each for each in problems(edited(old, new)) if each.line == line and message in each.message]


def test_every_fault_is_listed_without_echoes():
    text = edited("id: 100", "id: 0").replace("52:54", "zz:54").replace("tcp", "tpc")
    assert [each.line for each in problems(text)] == [7, 16, 21]


def test_latin_1_is_refused_with_its_line():
    [problem] = problems(edited("ports:", "# caf\u00e9\nports:").encode("latin-1"))
    assert (problem.line, "UTF-8" in problem.message) == (17, True)


def test_stateful_and_stateless_groups_do_not_mix():
    [problem] = problems(
        edited("[web]", "[web, fast]").replace("  web:", "  fast: {stateful: false}\n  web:")
    )
    assert "'fast' is stateless" in problem.message


@pytest.mark.parametrize("text", ["", "# nothing\n", "version: 1\n", "version: 1\nnetworks:\n", "[]", "text"])
def test_empty_models_are_refused(text):
    assert problems(text)


@pytest.mark.parametrize(
    ("kind", "underlay", "mtu"),
    [
        ("vxlan", "192.0.2.1", 1450),
        ("geneve", "192.0.2.1", 1450),
        ("gre", "192.0.2.1", 1458),
        ("vxlan", "'2001:db8::1'", 1430),
    ],
)
def test_default_mtu_leaves_room_for_the_tunnel(kind, underlay, mtu):
    assert (
        read(edited("vlan, physical_network: p1", kind).replace("192.0.2.1", underlay)).networks["n1"].mtu
        == mtu
    )


def test_icmp_code_does_not_default_to_the_type():
    rules = meaning(edited(RULE, "protocol: icmp, port_range_min: 8"))["security_groups"]["web"]["rules"]
    assert [(rule["protocol"], rule.get("port_range_max")) for rule in rules] == [
        ("icmp", None),
        ("ipv6-icmp", None),
    ]


def test_files_of_a_folder_merge_and_may_not_repeat_an_id():
    head, ports = SMALL.split("ports:\n")
    files = [("a", head.encode()), ("b", b"ports:\n" + ports.encode())]
    assert read_model(files).model == read(SMALL)
    with pytest.raises(ModelError, match=r"c:2: .*duplicate id 'a', first at b:2"):
        read_model([*files, ("c", files[1][1])])


def test_warnings_name_unknown_extensions_and_hosts_that_no_tunnel_reaches():
    text = (
        edited("vlan, physical_network: p1", "vxlan").replace("host: h1", "host: h2")
        + "extensions: {qos: {}}\n"
    )
    cut_off, extension = (warning.message for warning in read_model([("m", text.encode())]).warnings)
    assert "'h2' has no tunnel_ip" in cut_off
    assert "'qos' is not installed" in extension


@pytest.mark.parametrize("example", sorted((ROOT / "examples").glob("*.yaml")), ids=lambda path: path.name)
def test_canonical_form_of_an_example_reads_back_the_same(example):
    assert read(json.dumps(meaning(example.read_text()))) == read(example.read_text())


def test_demo_ships_the_first_example():
    assert (ROOT / "dpagent/cli/two-racks.yaml").read_text() == (ROOT / "examples/two-racks.yaml").read_text()


@settings(max_examples=600)
@given(
    st.integers(0, len(SMALL)),
    st.integers(0, 40),
    st.lists(
        st.sampled_from([*"[]{}:,-&*!|>'\"#?%~\n 0a", "<<: ", "null", "&x ", "*x", "\\ud800"]), max_size=6
    ),
)
def test_any_damage_gives_a_model_or_a_refusal(start, length, noise):
    text = SMALL[:start] + "".join(noise) + SMALL[start + length :]
    with contextlib.suppress(ModelError):
        model = read(text)
        assert read(json.dumps(meaning(text))) == model
