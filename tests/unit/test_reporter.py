"""What the agent tells its source of the host is kept up, and equals a fresh look."""

from types import SimpleNamespace

from hypothesis import given, settings
from hypothesis import strategies as st

from dpagent.agent.agent import Agent
from dpagent.agent.dhcp_clients import DhcpClients
from dpagent.agent.loop import Phase
from dpagent.agent.reporter import HostReporter
from dpagent.model.resources import Network, Port
from dpagent.model.share import ACTIVE, BEING_WIRED, DhcpSegment, PortState, Verdict, is_dhcp_client

NAMES = st.sampled_from("abc")
DOWN = Verdict(PortState.DOWN, "it is disabled")
HOSTS = st.tuples(
    st.dictionaries(NAMES, st.sampled_from([ACTIVE, BEING_WIRED, DOWN])),
    st.dictionaries(NAMES, st.just(DOWN), max_size=1),
    st.sets(NAMES),
    st.sets(NAMES, max_size=1),
    st.sampled_from([True, True, False]),
    st.sampled_from([None, None, None, "the switch is away"]),
)


class Host:
    verdicts = Agent.verdicts

    def __init__(self):
        self.loop = SimpleNamespace(version=0, phase=Phase.WIRED)

    def become(self, verdicts, held, wired, pending, is_idle, outage):
        self.loop.version += 1
        self.view, self.namespaces = SimpleNamespace(verdicts=verdicts), SimpleNamespace(is_idle=is_idle)
        self.ports = SimpleNamespace(committed=dict.fromkeys(wired, "flows"), pending=pending)
        self.held_ports, self.outage, self._verdict = held, outage, (verdicts | held).get


@settings(max_examples=100)
@given(st.lists(HOSTS, max_size=5))
def test_the_ports_states_are_a_new_object_only_when_one_changes(versions):
    reporter, earlier = HostReporter(host := Host()), None
    for version in versions:
        host.become(*version)
        states = reporter.port_states()
        assert dict(states) == dict(HostReporter(host).port_states())
        assert (states is earlier) == (states == earlier)
        earlier = states


def port(name, owner):
    return Port(name, "n", "h", "fa:16:3e:00:00:01", device_owner=owner)


PORTS = st.dictionaries(NAMES, st.sampled_from(["", "", "network:dhcp"]))


@settings(max_examples=100)
@given(st.lists(st.dictionaries(st.sampled_from(["s1", "s2"]), PORTS), max_size=5))
def test_a_port_is_a_client_while_any_of_its_networks_servers_has_it(versions):
    clients = DhcpClients()
    for version in versions:
        served = {
            name: DhcpSegment(name, Network("n", ()), None, {each: port(each, ports[each]) for each in ports})
            for name, ports in version.items()
        }
        everyone = (each for segment in served.values() for each in segment.ports.values())
        assert dict(clients.of(served)) == {each.id: each for each in everyone if is_dhcp_client(each, None)}
