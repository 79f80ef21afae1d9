"""The main scenarios on the libraries that OpenStack's upper constraints allow."""

import pytest

from tests.functional.base import borrowing
from tests.functional.neutron import test_ports as ports
from tests.functional.neutron import test_routers as routers
from tests.functional.test_constraints import OnPinnedLibraries


class TestPorts(
    OnPinnedLibraries,
    borrowing(
        ports.TestPorts,
        "test_port_is_active_only_once_it_has_traffic_and_a_lease_and_deletions_leave_nothing",
    ),
):
    pass


@pytest.mark.long
class TestRouters(
    OnPinnedLibraries,
    borrowing(routers.TestRouters, "test_routing_nat_and_slaac_work_and_return_without_the_server"),
):
    pass
