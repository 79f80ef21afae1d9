"""The main scenarios on the libraries that OpenStack's upper constraints allow."""

import sys
from pathlib import Path

import pytest

from tests.functional import test_dhcp as dhcp
from tests.functional import test_forwarding as forwarding
from tests.functional import test_routers as routers
from tests.functional import test_security_groups as groups
from tests.functional.base import borrowing
from tests.functional.test_eventlet import OnEventlet

# CI has the oldest.
_OLDEST, *_NEWER = sorted(path.stem for path in (Path(__file__).parents[1] / "constraints").glob("*.txt"))


class OnPinnedLibraries:
    @pytest.fixture(
        autouse=True, params=[_OLDEST, *(pytest.param(name, marks=pytest.mark.long) for name in _NEWER)]
    )
    def _pinned(self, request):
        self.program = [f"{sys.prefix}-{request.param}/bin/dpagent"]


class TestForwarding(
    OnPinnedLibraries,
    borrowing(
        forwarding.TestEverySegmentType,
        "test_guests_lease_and_ping_across_hosts_and_overlapping_networks_stay_apart",
    ),
):
    pytestmark = pytest.mark.long


class TestGroups(
    OnPinnedLibraries,
    borrowing(
        groups.TestState, "test_session_outlives_unrelated_changes_restarts_and_the_rule_that_let_it_in"
    ),
):
    pass


class TestRouters(
    OnPinnedLibraries,
    borrowing(routers.TestRouters, "test_a_restart_loses_no_packet_or_session_and_writes_nothing"),
):
    pass


class TestDhcpOnEventlet(
    OnPinnedLibraries, OnEventlet, borrowing(dhcp.TestServers, "test_server_or_device_that_goes_is_replaced")
):
    pass
