"""What an extension fetches after a push is not lost when the call fails."""

from types import SimpleNamespace

import pytest

from dpagent.common.errors import Failure
from dpagent.extensions.api import NeutronError
from dpagent.extensions.builtin.qos import Qos
from dpagent.extensions.neutron import Neutron
from dpagent.extensions.runner import START, Call, Runner
from dpagent.extensions.testing import FakeNeutron, L2Harness
from tests.unit.neutron import push


class Refusing(list):
    def __iter__(self):
        raise Failure("no")


def policy(mark):
    rule = {"object_name": "QosDscpMarkingRule", "dscp_mark": mark}
    return {"object_name": "QosPolicy", "id": "gold", "rules": [rule]}


def test_a_qos_policy_that_could_not_be_pulled_is_pulled_again(tmp_path):
    server = FakeNeutron()
    server.objects = [policy(10)]
    harness = L2Harness(Qos, neutron=server, state_path=tmp_path)
    harness.add_port("a", qos_policy_id="gold")
    server.objects = Refusing()
    with pytest.raises(NeutronError):
        harness.push("updated", policy(20))
    server.objects = [policy(20)]
    harness.advance(60)
    assert {flow.actions[0].value for flow in harness.flows()} == {20}


def test_any_extension_whose_call_fails_in_a_push_is_resynced():
    handlers, resyncs, runner = [], [], Runner(lambda: None)
    connection = SimpleNamespace(
        is_connected=True,
        call=lambda *_, **__: list(Refusing()),
        listen=lambda topic, name, handler: handlers.append(handler),
        pin=lambda *_: None,
        resync=lambda: resyncs.append(True),
    )
    neutron = Neutron("it", connection, runner)
    neutron.subscribe("Log", "1.0", lambda event, item: neutron.pull("Log", "1.0", id=[item["id"]]))
    runner.submit(Call(START, "start", lambda: None))
    handlers[0](*push({"id": "one"}, kind="Log"))
    while call := runner.next_call():
        runner.make(call)
    assert resyncs == [True]
