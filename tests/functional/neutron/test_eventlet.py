"""`dpagent run --eventlet` under Neutron."""

from tests.functional.base import borrowing
from tests.functional.neutron import test_ports as ports
from tests.functional.test_eventlet import OnEventlet


class TestPorts(
    OnEventlet,
    borrowing(
        ports.TestPorts,
        "test_port_is_active_only_once_it_has_traffic_and_a_lease_and_deletions_leave_nothing",
    ),
):
    pass
