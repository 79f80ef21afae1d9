from hypothesis import given
from hypothesis import strategies as st

from dpagent.common.layered import differing, edited
from dpagent.common.sequences import shared_ends

KEYS = range(150)
EDITS = st.dictionaries(st.sampled_from(KEYS), st.none() | st.integers(0, 2), max_size=5) | st.builds(
    dict.fromkeys, st.builds(range, st.integers(0, 150)), st.none() | st.integers(0, 2)
)


@given(st.lists(EDITS, max_size=6))
def test_every_version_behaves_as_a_dict_with_the_same_edits(series):
    first = dict.fromkeys(range(20), 0)
    versions = [(first, first)]
    for edits in series:
        layered, plain = versions[-1]
        kept = {key: value for key, value in (plain | edits).items() if value is not None}
        versions.append((edited(layered, edits), kept))
    for layered, plain in versions:
        assert (len(layered), dict(layered), dict(layered.items())) == (len(plain), plain, plain)
        assert all((key in layered, layered.get(key)) == (key in plain, plain.get(key)) for key in KEYS)
        for other, expected in versions:
            assert sorted(differing(layered, other)) == [k for k in KEYS if plain.get(k) != expected.get(k)]
            assert layered.keys() - other.keys() == plain.keys() - expected.keys()
            assert (layered == other) == (plain == expected)
            assert (layered.keys() == other.keys()) == (plain.keys() == expected.keys())


def test_a_plain_mapping_may_hold_none():
    old, new = {"kept": None, "gone": None, "set": None}, {"kept": None, "come": None, "set": 1}
    assert differing(old, new) == ["come", "set", "gone"]


@given(st.sampled_from([0, 1, 65_536, 140_000]), st.sampled_from([0, 65_537]), st.text("ab"), st.text("ab"))
def test_shared_ends_are_the_longest_that_do_not_overlap(before, after, one, other):
    old, new = ("a" * before + middle + "b" * after for middle in (one, other))
    head, tail = shared_ends(old, new)
    assert (old[:head], old[len(old) - tail :]) == (new[:head], new[len(new) - tail :])
    if head + tail != min(len(old), len(new)):
        assert head + tail < min(len(old), len(new))
        assert old[head] != new[head]
        assert old[-1 - tail] != new[-1 - tail]
