from hypothesis import given
from hypothesis import strategies as st

from dpagent.agent.components.busy_zones import BUSY, NO_LIMIT, limit_for

COUNTS = st.integers(0, 100_000)


@given(COUNTS, COUNTS, st.integers(1, 100_000), st.booleans())
def test_a_limit_leaves_a_busy_zone_just_the_room_that_it_has(connections, counted, most, is_trusted):
    counted = min(counted, connections)
    limit = limit_for(connections, counted, most, is_trusted=is_trusted)
    if limit == NO_LIMIT:
        assert is_trusted
        assert BUSY <= connections < most
    elif BUSY <= connections < most:
        assert limit - counted == most - connections
    elif connections >= max(BUSY, most):
        assert 1 <= limit <= max(1, counted)
    else:
        assert limit == most
