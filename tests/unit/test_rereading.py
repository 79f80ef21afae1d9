"""Reading only what changed in a model gives what reading the whole does."""

import functools

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from dpagent.extensions import registry
from dpagent.extensions.registry import model_parser
from dpagent.model.format import listings, rereader
from dpagent.model.format.problems import ModelError
from tests.unit.models import ROOT

SITE = (
    (ROOT / "examples/edge-site.yaml")
    .read_text()
    .replace("{network_type: local}", "{network_type: gre, segmentation_id: 1}")
)
IN_BLOCK_STYLE = yaml.safe_dump(yaml.safe_load(SITE), sort_keys=False)
LISTS = """\
version: 1
hosts:
  edge-1: {tunnel_ip: 192.0.2.1}
  edge-2: {tunnel_ip: 192.0.2.2}
networks:
  shop: {segments: {shop: {network_type: gre, segmentation_id: 1}}}
address_groups:
  web:
    addresses:
      - 198.51.100.11
      - 198.51.100.12
      - 203.0.113.10
      - 203.0.113.2
security_groups:
  web:
    rules:
      - {direction: ingress, protocol: tcp, port_range_min: 443}
      - {direction: ingress, protocol: tcp, port_range_min: 444, ethertype: IPv4}
      - {direction: ingress, protocol: udp, port_range_min: 10000}
      - {direction: ingress, remote_address_group: web}
      - direction: egress
        remote_ip_prefix: 198.51.100.11
    stateful: true
ports:
  till: {network: shop, host: edge-1, security_groups: [web]}
  far: {network: shop, host: edge-2}
"""
LISTS_IN_BLOCK_STYLE = yaml.safe_dump(yaml.safe_load(LISTS), sort_keys=False)
ROUTERS = """\
version: 1
hosts:
  edge-1: {tunnel_ip: 192.0.2.1}
  edge-2: {tunnel_ip: 192.0.2.2}
networks:
  shop:
    segments: {shop: {network_type: gre, segmentation_id: 1}}
    subnets: {shop: {cidr: 198.51.100.0/24, gateway_ip: 198.51.100.1}}
  wan:
    segments: {wan: {network_type: flat, physical_network: wan}}
    subnets: {wan: {cidr: 203.0.113.0/24}}
  yard:
    segments: {yard: {network_type: gre, segmentation_id: 2}}
    subnets:
      yard: {cidr: 198.18.2.0/24, gateway_ip: 198.18.2.1}
      dock: {cidr: 198.18.3.0/24, gateway_ip: 198.18.3.1}
ports:
  till: {network: shop, host: edge-1, fixed_ips: 198.51.100.11}
  far: {network: shop, host: edge-2, fixed_ips: 198.51.100.12}
  out: {network: wan, host: edge-2, fixed_ips: 203.0.113.3}
routers:
  gateway:
    hosts: [edge-1, edge-2]
    ha_network: shop
    interfaces: [shop]
    external_gateway: {network: wan, fixed_ips: 203.0.113.2}
    floating_ips:
      203.0.113.10: till
      203.0.113.11: far
    routes:
      - {destination: 198.18.1.0/24, nexthop: 198.51.100.11}
      - {destination: 198.18.1.0/24, nexthop: 198.51.100.12}
      - destination: 198.18.2.0/24
        nexthop: 198.51.100.12
extensions:
  port_forwarding:
    rules:
      a: {router: gateway, protocol: tcp, external_port: 443, port: till, internal_port: 22}
      b: {router: gateway, protocol: tcp, external_port: 444, port: far, internal_port: 22}
      c:
        router: gateway
        external_ip: 203.0.113.9
        protocol: udp
        external_port: 10000
        port: till
        internal_port: 10000
        internal_ip_address: 198.51.100.11
  fwaas:
    groups:
      web:
        routers: [gateway]
        rules:
          - {action: allow, protocol: tcp, destination_port: 443}
          - {action: deny, source_ip_address: 198.51.100.11}
          - {action: allow, protocol: udp, destination_port: 10000}
  fip_qos:
    limits:
      till: {router: gateway, floating_ip: 203.0.113.10, egress_kbps: 10000}
"""
ROUTERS_IN_BLOCK_STYLE = yaml.safe_dump(yaml.safe_load(ROUTERS), sort_keys=False)
NEW_PORT = (
    '  new: {network: shop, host: edge-1, mac_address: "fa:16:3e:00:00:99", fixed_ips: 198.51.100.99}\n'
)
# Each makes a sound edit or a wrong one, according to where it falls.
SWAPS = [
    ("ports:\n", "ports:\n" + NEW_PORT),
    (
        "routers:\n",
        "routers:\n  spare: {host: edge-1, external_gateway: {network: wan, fixed_ips: 203.0.113.9}}\n",
    ),
    ("security_groups:\n  web", "security_groups:\n  other: {}\n  web"),
    ("  web:\n    rules", "  web:\n    stateful: false\n    rules"),
    ("[web]", "[other]"),
    ("[web]", "[other, web]"),
    ("198.51.100.11", "198.51.100.99"),
    ("198.51.100.12", "198.51.100.11"),
    ("203.0.113.10", "203.0.113.9"),
    ("203.0.113.2", "203.0.113.3"),
    (":0b", ":99"),
    ("host: edge-1", "host: edge-2"),
    ("443", "444"),
    ("10000", "20000"),
    ("till", "new"),
    ("  web", "  'web'"),
    ("interfaces: [shop]", "interfaces: [shop, dock]"),
    ("interfaces: [shop]", "interfaces: [shop, yard]"),
    ("interfaces: [shop]", "interfaces: dock"),
    ("192.0.2.2", "192.0.2.1"),
    ("192.0.2.2", "'2001:db8::2'"),
    ("hosts:\n", "hosts:\n  edge-3: {tunnel_ip: 192.0.2.3}\n"),
    ("- ", "  "),
    ("stateful: true", "stateful: false"),
    ("  ids", "  " + "i" * 65),
    ("  qos", "  absent"),
    ("network: shop", "network: &n shop"),
    ("network: shop", "network: *n"),
    ("host: edge-1", "host: !!str edge-1"),
    ("host: edge-1", 'host: "edge-1'),
    ("edge-1\n", 'edge-1"\n'),
]
LINES = [
    "",
    "# a remark",
    "  # a remark",
    "---",
    "...",
    "\t",
    " x: y",
    "}",
    "\x85hosts: {}",
    "ports:",
    "  {a: 1,",
]
places = st.integers(0, 200)
EDITS = st.one_of(
    st.tuples(st.just("swap"), st.sampled_from(SWAPS), st.booleans(), places),
    st.tuples(st.just("swap"), st.sampled_from(SWAPS[:17]), st.booleans(), places),
    st.tuples(st.just("insert"), st.sampled_from(LINES), places),
    st.tuples(st.just("delete"), places, st.integers(1, 6)),
    st.tuples(st.just("copy"), places, places),
)


@pytest.fixture(autouse=True)
def find_each_extension_once(monkeypatch):
    monkeypatch.setattr(registry, "load", functools.cache(registry.load))


def edited(text, edit):
    lines = text.split("\n")
    match edit:
        case "swap", pair, forwards, place:
            old, new = pair if forwards or pair[1] not in text else pair[::-1]
            parts = text.split(old)
            at = place % max(len(parts) - 1, 1) + 1
            return new.join([old.join(parts[:at]), old.join(parts[at:])]) if len(parts) > 1 else text
        case "insert", line, place:
            lines.insert(place % len(lines), line)
        case "delete", place, count:
            del lines[place % len(lines) : place % len(lines) + count]
        case "copy", source, place:
            lines.insert(place % len(lines), lines[source % len(lines)])
    return "\n".join(lines)


def outcome(parse, *texts):
    try:
        return parse([(f"m{number}", text.encode()) for number, text in enumerate(texts)])
    except ModelError as error:
        return error.problems


def afresh(*texts):
    return outcome(model_parser(under_neutron=False), *texts)


@pytest.mark.parametrize(
    "texts",
    [[SITE, IN_BLOCK_STYLE, LISTS, LISTS_IN_BLOCK_STYLE], [ROUTERS, ROUTERS_IN_BLOCK_STYLE]],
    ids=["groups", "routers"],
)
def test_any_edits_read_as_the_whole_does(texts, request, monkeypatch):
    monkeypatch.setattr(listings, "FEWEST_LINES", 1)

    @settings(max_examples=5000 if request.config.getoption("long") else 80)
    @given(
        st.sampled_from(texts),
        st.lists(st.lists(EDITS, min_size=1, max_size=2), max_size=8),
    )
    def check(sound, rounds):
        parse = model_parser(under_neutron=False)
        outcome(parse, sound)
        for edits in rounds:
            text = sound
            for edit in edits:
                text = edited(text, edit)
            expected = afresh(text)
            assert outcome(parse, text) == expected
            if isinstance(expected, list):
                outcome(parse, sound)
            else:
                sound = text

    check()


@pytest.mark.parametrize("text", [ROUTERS, ROUTERS_IN_BLOCK_STYLE], ids=["flow", "block"])
@pytest.mark.long
def test_each_single_edit_of_a_router_or_a_section_reads_as_the_whole_does(text, monkeypatch):
    monkeypatch.setattr(listings, "FEWEST_LINES", 1)
    lines = range(text.count("\n"))
    edits = [("swap", pair, way, place) for pair in SWAPS for way in (True, False) for place in range(5)]
    edits += [("delete", place, count) for place in lines for count in (1, 2)]
    edits += [("copy", place, place + step) for place in lines for step in (0, 2)]
    edits += [("insert", line, place) for line in LINES for place in lines]
    parse, sound = model_parser(under_neutron=False), afresh(text)
    for changed in {edited(text, edit) for edit in edits}:
        assert outcome(parse, text) == sound
        assert outcome(parse, changed) == afresh(changed), changed


@pytest.mark.parametrize("text", [SITE, IN_BLOCK_STYLE, SITE.replace("\n", "\r\n"), f"---\n{SITE.strip()}"])
@pytest.mark.parametrize(("old", "new"), [SWAPS[number] for number in (0, 1, 2, 6, 8, 12, 13)])
def test_untouched_entries_are_not_read_again(text, old, new):
    changed = text.replace("\r", "").replace(old, new, 1)
    parse = model_parser(under_neutron=False)
    before, after = outcome(parse, text).model, outcome(parse, changed).model
    assert before != after == afresh(changed).model
    assert after.ports["till"] is before.ports["till"]


@pytest.mark.parametrize("dump", [lambda text: text, lambda text: yaml.safe_dump(yaml.safe_load(text))])
def test_untouched_items_of_a_long_list_are_not_read_again(dump):
    def with_rules(ports):
        rules = "".join(
            f"      - {{direction: egress, protocol: sctp, port_range_min: {each}}}\n" for each in ports
        )
        return dump(
            LISTS.replace("    rules:\n", f"    rules:\n{rules}").replace(
                "edge-2: ", f"x{len(ports)}: {{}}\n  edge-2: "
            )
        )

    parse = model_parser(under_neutron=False)
    before = outcome(parse, with_rules(range(1, 40))).model.security_groups["web"].rules
    kept = []
    # The third lists a rule twice.
    for ports in (range(1, 41), range(2, 41), [7, *range(2, 41)], range(2, 41), range(8, 41)):
        after = outcome(parse, with_rules(ports))
        assert after == afresh(with_rules(ports))
        rules = after.model.security_groups["web"].rules
        kept.append(len({*map(id, rules)} & {*map(id, before)}) > 60)
        before = rules
    assert kept == [True, True, False, False, True]


def test_an_entry_may_move_between_files_but_not_be_in_two():
    other = "ports:\n" + NEW_PORT.replace("new", "newer").replace("99", "98")
    with_port = SITE.replace(*SWAPS[0], 1)
    parse = model_parser(under_neutron=False)
    first = outcome(parse, with_port, other).model
    assert outcome(parse, SITE, other + NEW_PORT).model == first
    assert "duplicate id 'new'" in outcome(parse, with_port, other + NEW_PORT)[0].message


def test_an_entry_that_only_looks_like_one_is_not_cut_out():
    quoted = SITE.replace(
        "  gateway:\n", '  first:\n    host: edge-1\n    project_id: "a\n  second: b"\n  gateway:\n'
    )
    parse = model_parser(under_neutron=False)
    assert outcome(parse, quoted).model.routers["first"].project_id == "a second: b"
    cut_short = quoted.replace('  second: b"\n', "")
    assert outcome(parse, cut_short) == afresh(cut_short)


def test_a_bug_in_following_an_edit_costs_only_a_whole_reading(monkeypatch):
    parse, edited, logged = (
        model_parser(under_neutron=False),
        SITE.replace("segmentation_id: 1}", "segmentation_id: 2}"),
        [],
    )
    before = outcome(parse, SITE)
    monkeypatch.setattr(rereader.LOG, "exception", logged.append)
    monkeypatch.setattr(rereader.EditFinder, "edits", lambda self, files: 1 / 0)
    assert outcome(parse, edited) == afresh(edited) != before
    assert len(logged) == 1
