from dataclasses import replace

from hypothesis import given
from hypothesis import strategies as st

from dpagent.server.dhcp.plan import Agent, Network, Pair, Segment, adopt, schedule

NAMES = "abcde"


def agents(*items):
    return {agent.id: agent for agent in items}


def agent(name, **fields):
    return Agent(name, f"host-{name}", **fields)


def network(*reach, is_routed=True, **fields):
    segments = tuple(Segment(f"s{number}", frozenset(names)) for number, names in enumerate(reach))
    return Network("n", segments, is_routed, **fields)


def serving(before, known, wanted=1):
    after = schedule([adopt(before)], known, wanted)["n"]
    return [
        "".join(sorted(pair.agent for pair in after.hosted() if pair.segment == each.id))
        for each in after.segments
    ]


def test_zones_come_before_load():
    known = agents(agent("a", zone="x"), agent("b", zone="x", load=1), agent("c", zone="y", load=9))
    assert serving(network("abc"), known, 2) == ["ac"]


def test_reported_load_counts_when_it_is_higher():
    assert serving(network("ab"), agents(agent("a", reported_load=50), agent("b", load=3))) == ["b"]


def test_segment_with_a_choice_makes_way_for_one_without():
    assert serving(network("ab", "a"), agents(agent("a"), agent("b"))) == ["b", "a"]


def test_hints_bind_unless_a_routed_segment_lies_outside_them():
    known, zones = agents(agent("a", zone="x"), agent("b", zone="y")), frozenset("y")
    assert serving(network("ab", "a", zones=zones), known, 2) == ["b", "a"]
    assert serving(network("a", zones=zones, is_routed=False), known) == [""]


def test_plain_network_of_two_segments_gets_one_agent():
    assert serving(network("a", "b", is_routed=False), agents(agent("a"), agent("b"))) == ["a", ""]


def test_lost_agent_stays_until_it_is_replaced():
    lost, bound = agent("a", is_available=False, is_lost=True), network("ab", agents=frozenset("a"))
    assert serving(bound, agents(lost, agent("b", is_available=False))) == ["a"]
    assert serving(bound, agents(lost, agent("b")), 2) == ["ab"]
    assert serving(bound, agents(lost, agent("b"))) == ["b"]


def test_removal_from_a_plain_network_covers_it_whole():
    known, pair = agents(agent("a")), {Pair("s0", "a")}
    removed = network("a", "a", is_routed=False, agents=frozenset("a")).removed_by_hand(pair)
    assert serving(removed, known) == ["", ""]
    assert removed.added_by_hand(pair).removed == frozenset()


some_names = st.frozensets(st.sampled_from(NAMES))
pairs = st.frozensets(st.builds(Pair, st.sampled_from(["s0", "s1", "s2", "gone"]), st.sampled_from(NAMES)))
states = st.sampled_from([{}, {"is_available": False}, {"is_available": False, "is_lost": True}])


@st.composite
def clouds(draw):
    known = agents(*(agent(name, zone=draw(st.sampled_from("xy")), **draw(states)) for name in NAMES))
    bound = draw(pairs)
    before = network(
        *draw(st.lists(some_names, min_size=1, max_size=3)),
        agents=draw(some_names),
        bound=bound,
        removed=draw(pairs) - bound,
    )
    return adopt(before), known, draw(st.integers(1, 3))


@given(clouds())
def test_every_segment_gets_what_can_be_had_and_nothing_else_moves(cloud):
    before, known, wanted = cloud
    after = schedule([before], known, wanted)["n"]
    assert after.removed == before.removed
    assert after.bound.isdisjoint(after.removed)
    assert after.agents == {pair.agent for pair in after.bound}
    for segment in after.segments:
        old, new = (
            {pair.agent for pair in each.bound if pair.segment == segment.id} for each in (before, after)
        )
        sound = {name for name in old & segment.reached_by if not known[name].is_lost}
        free = {name for name in segment.reached_by - old if known[name].is_available}
        free -= {pair.agent for pair in before.removed if pair.segment == segment.id}
        assert sound <= new <= segment.reached_by
        assert new - old <= free
        assert len(new - old) == min(max(wanted - len(sound), 0), len(free))
        assert len(new) <= max(wanted, len(sound))


@given(clouds(), st.booleans())
def test_a_second_pass_changes_nothing(cloud, is_routed):
    before, known, wanted = cloud
    after = schedule([adopt(replace(before, is_routed=is_routed))], known, wanted)["n"]
    assert schedule([adopt(after)], known, wanted)["n"] == after
