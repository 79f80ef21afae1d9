"""The model's digest. test_rereading.py checks that following changes gives that of the whole."""

import copy
import json
import random

import pytest
import yaml

from dpagent.extensions.registry import model_parser
from dpagent.model.format import digest
from dpagent.model.format.canonical import canonical
from tests.unit.models import ROOT, SMALL, edited, read_model

EVERY_KEY = (ROOT / "tests/unit/every-key.yaml").read_text()
ORDERED = {"dns_nameservers", "hosts", "hops"}


def reading(*texts, parse=None):
    parse = parse or model_parser(under_neutron=False)
    return parse([(f"m{number}", text.encode()) for number, text in enumerate(texts)])


def digest_of(*texts, parse=None):
    return str(reading(*texts, parse=parse).digest)


def shuffled(data, chance, key=None):
    if isinstance(data, dict):
        return {name: shuffled(data[name], chance, name) for name in chance.sample(list(data), len(data))}
    if isinstance(data, list):
        items = [shuffled(item, chance) for item in data]
        return items if key in ORDERED else chance.sample(items, len(items))
    return data


def test_hosts_with_different_releases_must_agree():
    assert (digest_of(SMALL), digest_of(EVERY_KEY)) == (
        "ec64de596ad476a176fe1c84df14afa6",
        "ca0a2005c6dc1ac03764605f148e4790",
    )


@pytest.mark.parametrize("seed", range(5))
def test_order_layout_comments_and_the_split_into_files_do_not_count(seed):
    data = shuffled(yaml.safe_load(EVERY_KEY), random.Random(seed))
    as_folder = [json.dumps({section: entries}) for section, entries in data.items()]
    commented = yaml.safe_dump(data, sort_keys=False).replace("\n", "  # a remark\r\n")
    assert digest_of(*as_folder) == digest_of(commented) == digest_of(EVERY_KEY)


def test_spellings_and_written_defaults_do_not_count():
    assert digest_of(json.dumps(canonical(reading(SMALL).model))) == digest_of(SMALL)
    assert digest_of(edited("52:54:00:12:34:56", "5254.0012.3456")) == digest_of(SMALL)
    lone = EVERY_KEY.replace("ports: [a]", "dscp_mark: null, ports: a")
    assert digest_of(lone) == digest_of(EVERY_KEY)


def test_a_host_that_lacks_an_extension_agrees():
    without = reading(EVERY_KEY, parse=read_model)
    assert len(without.warnings) == 2
    assert str(without.digest) == digest_of(EVERY_KEY)


def test_every_change_of_meaning_counts():
    swaps = [
        ("192.0.2.2", "192.0.2.3"),
        ("mtu: 1400", "mtu: 1300"),
        ("[198.51.100.2, 198.51.100.3]", "[198.51.100.3, 198.51.100.2]"),
        ("203.0.113.199", "203.0.113.198"),
        ("2001:db8:1::", "2001:db8:2::"),
        ("max: 81", "max: 82"),
        ("  other: {}", "  other: {}\n  third: {}"),
        ("b: {network: inside,", "b: {security_groups: [], network: inside,"),
        ("dns_name: a", "dns_name: b"),
        ("segmentation_id: 5", "segmentation_id: 6"),
        ("[203.0.113.2]", "[203.0.113.4]"),
        ("enable_snat: true", "enable_snat: false"),
        ("00:00:03", "00:00:04"),
        ("egress_kbps: 1000", "egress_kbps: 1001"),
        ("extensions:", "extensions:\n  mirror:"),
    ]
    texts = [EVERY_KEY, *(EVERY_KEY.replace(old, new) for old, new in swaps)]
    assert len(set(map(digest_of, texts))) == len(texts)


@pytest.mark.parametrize("is_routed", [False, True])
def test_the_order_of_segments_counts_only_where_it_picks_a_ports_segment(is_routed):
    data = yaml.load(SMALL, yaml.BaseLoader)
    data["networks"]["n1"]["segments"]["s2"] = {"network_type": "local"}
    data["networks"]["n1"]["subnets"]["v4"]["segment"] = "s1" if is_routed else None
    turned = copy.deepcopy(data)
    turned["networks"]["n1"]["segments"] = dict(reversed(data["networks"]["n1"]["segments"].items()))
    assert (digest_of(json.dumps(data)) == digest_of(json.dumps(turned))) == is_routed


def test_a_small_change_hashes_only_its_own_entry(monkeypatch):
    parse, changed = model_parser(under_neutron=False), EVERY_KEY.replace("dns_name: a", "dns_name: b")
    expected, hashed, encode = digest_of(changed), [], digest._encode
    reading(EVERY_KEY, parse=parse)
    monkeypatch.setattr(digest, "_encode", lambda entry: hashed.append(entry[:2]) or encode(entry))
    assert digest_of(changed, parse=parse) == expected
    assert hashed == [["ports", "a"]] * 2
