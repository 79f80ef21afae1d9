"""Ways to damage a sound input."""

import copy

from hypothesis import strategies as st

WORDS = [
    "",
    "0",
    "-1",
    "65536",
    "::",
    "0.0.0.0/0",
    "fe80::1",
    "198.51.100.1",
    "203.0.113.0/24",
    "web",
    "wan",
    "shop-v4",
    "tcp",
    "\n",
]
anything = st.recursive(
    st.none() | st.booleans() | st.integers() | st.sampled_from(WORDS) | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(WORDS), inner, max_size=3),
    max_leaves=4,
)


def places(value):
    keys = value.keys() if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    for key in keys:
        yield value, key
        yield from places(value[key])


@st.composite
def mutated(draw, original):
    value = copy.deepcopy(original)
    for _ in range(draw(st.integers(1, 3))):
        if not (choices := list(places(value))):
            break
        holder, key = choices[draw(st.integers(0, len(choices) - 1))]
        if draw(st.integers(0, 3)):
            holder[key] = draw(anything)
        else:
            del holder[key]
    return value


@st.composite
def spliced(draw, original):
    start = draw(st.integers(0, len(original)))
    noise = draw(st.binary(max_size=8) | st.text("\n :-,#$&*[]{}'\"0a", max_size=4).map(str.encode))
    return original[:start] + noise + original[start + draw(st.integers(0, 8)) :]


def with_each_value_odd(original):
    """Every input that differs from the original in one place, by one of these values."""
    for number, _ in enumerate(places(original)):
        for odd in (None, True, -1, 300, 2**70, 1.5, "", "x", "\n", "fe80::1", "\ud800", [], ["x"], {}):
            value = copy.deepcopy(original)
            holder, key = list(places(value))[number]
            holder[key] = odd
            yield value
