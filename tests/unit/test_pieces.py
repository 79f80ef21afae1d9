"""Cutting a router's long chains into pieces."""

from ipaddress import IPv4Address

from hypothesis import given, settings
from hypothesis import strategies as st

from dpagent.l3 import nftables, pieces
from dpagent.l3.rules import Chain, Rule, Stage, Verdict

RULES = [Rule(Verdict.DROP, source=IPv4Address("198.18.0.0") + number) for number in range(600)]
COMPILER = nftables.Compiler()


def compiled(rules, compiler=COMPILER):
    return compiler.table([Chain("long", rules, Stage.FORWARD)], {}).chains


def flattened(units, rules):
    for rule in rules:
        if target := rule[-1].get("jump", {}).get("target"):
            yield from flattened(units, units[f"t/{target}"].chains[0]["rules"])
        else:
            yield rule


@settings(max_examples=10)
@given(st.integers(0, 599), st.integers(0, 599), st.integers(0, 300))
def test_pieces_keep_every_rule_in_order_and_a_change_touches_few(removed, start, repeats):
    rules = RULES + RULES[start : start + repeats]
    table = compiled(rules)
    before = pieces.Cutter().units({"t": table})
    assert list(flattened(before, before["t"].chains[0]["rules"])) == table[0]["rules"]

    before, fewer = pieces.Cutter().units({"t": compiled(RULES)}), RULES[:removed] + RULES[removed + 1 :]
    after = pieces.Cutter().units({"t": compiled(fewer)})
    assert after == pieces.Cutter().units({"t": compiled(fewer, nftables.Compiler())})
    changed = {name for name in before | after if before.get(name) != after.get(name)}
    assert 1 <= len(changed) <= 3 < len(before)
    assert "t" not in changed


def test_a_chain_that_returns_stays_whole():
    table = compiled([Rule(Verdict.RETURN, protocol="tcp"), *RULES])
    assert {name: unit.chains for name, unit in pieces.Cutter().units({"t": table}).items()} == {"t": table}
