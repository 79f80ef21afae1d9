import pytest
from dpagent_blocklist import Blocklist

from dpagent.extensions.api import CONTINUE, Hook
from dpagent.extensions.testing import L2Harness, SectionError


def test_only_the_listed_port_is_blocked():
    host = L2Harness(Blocklist, section={"tcp_ports": [25]})
    tcp = {"port": host.add_port("web").ofport, "eth_type": 0x0800, "ip_proto": 6}
    assert host.actions_at(Hook.FROM_PORT, **tcp, tcp_dst=25) == []
    assert host.actions_at(Hook.FROM_PORT, **tcp, tcp_dst=443) == [CONTINUE]


def test_a_port_that_leaves_takes_its_flows_along():
    host = L2Harness(Blocklist, section={"tcp_ports": [25]})
    host.add_port("web")
    host.delete_port("web")
    assert host.flows() == []


def test_a_wrong_number_refuses_the_model():
    with pytest.raises(SectionError, match="tcp_ports 'smtp' is not a whole number"):
        L2Harness(Blocklist, section={"tcp_ports": ["smtp"]})
