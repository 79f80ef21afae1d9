"""Calls through oslo.messaging's own in-process driver."""

import logging
import threading
from types import SimpleNamespace

import oslo_messaging
import pytest

from dpagent.sources.neutron.rpc import Rpc, TimedOut


def connect(tmp_path, on_outage=print, longest=600):
    settings = SimpleNamespace(
        messaging="[DEFAULT]\ntransport_url = fake://\n", first_timeout=0.05, longest_timeout=longest
    )
    return Rpc(settings, "here", tmp_path, on_outage)


def test_each_time_out_doubles_the_next_of_its_method_up_to_the_longest(tmp_path, monkeypatch):
    rpc, timeouts, get_client = connect(tmp_path, longest=0.15), [], oslo_messaging.get_rpc_client

    def note(*arguments, **options):
        timeouts.append(options["timeout"])
        return get_client(*arguments, **options)

    monkeypatch.setattr(oslo_messaging, "get_rpc_client", note)
    for method in ["slow"] * 4 + ["other"]:
        with pytest.raises(TimedOut):
            rpc.plugin(method, "1.0")
    assert timeouts == [0.05, 0.1, 0.15, 0.15, 0.05]


def test_the_librarys_errors_reach_our_log_without_the_password(tmp_path, caplog):
    is_offline = threading.Event()
    connect(tmp_path, lambda cause: is_offline.set())
    logging.getLogger("oslo.messaging._drivers.impl_rabbit").error("amqp://user:s3cret@broker is unreachable")
    assert is_offline.is_set()
    assert "oslo.messaging: amqp://user:...@broker is unreachable" in caplog.text
    assert "s3cret" not in "".join(each.getMessage() for each in caplog.records if "dpagent" in each.name)
