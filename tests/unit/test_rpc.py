"""Calls through oslo.messaging's own in-process driver."""

import logging
import socket
import subprocess
import sys
import threading
from types import SimpleNamespace

import oslo_messaging
import pytest

from dpagent.common.errors import BadInput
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


LISTENER = """
import logging, os, sys, threading, types
from dpagent.sources.neutron.rpc import Rpc

logging.basicConfig(stream=sys.stdout, format="%(name)s %(message)s")
settings = types.SimpleNamespace(messaging=f"[DEFAULT]\\ntransport_url = {sys.argv[1]}\\n")
outage = threading.Event()
rpc = Rpc(settings, "here", None, lambda cause: outage.set())
threading.Thread(target=rpc.listen, args=[None], kwargs={"for_dhcp": False}, daemon=True).start()
print("outage" if outage.wait(60) else "silence", flush=True)
os._exit(0)
"""


def test_the_real_driver_still_shows_an_outage_in_its_log():
    """It retries for ever, and so gets a process of its own."""
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"rabbit://user:s3cret@127.0.0.1:{closed.getsockname()[1]}/"
        output = subprocess.check_output([sys.executable, "-c", LISTENER, url], text=True, timeout=200)
    assert "outage" in output.splitlines()
    assert "dpagent.sources.neutron.broker_log oslo.messaging: " in output
    assert "s3cret" not in output


def test_a_url_that_is_not_usable_is_refused_without_its_password(tmp_path):
    settings = SimpleNamespace(messaging="[DEFAULT]\ntransport_url = ://user:s3 cret@192.0.2.1\n")
    with pytest.raises(BadInput, match="transport_url") as refusal:
        Rpc(settings, "here", tmp_path, print)
    assert "cret" not in str(refusal.value)


def test_the_librarys_errors_reach_our_log_without_the_password(tmp_path, caplog):
    is_offline = threading.Event()
    connect(tmp_path, lambda cause: is_offline.set())
    logging.getLogger("oslo.messaging._drivers.impl_rabbit").error("amqp://user:s3cret@broker is unreachable")
    assert is_offline.is_set()
    assert "oslo.messaging: amqp://user:...@broker is unreachable" in caplog.text
    assert "s3cret" not in "".join(each.getMessage() for each in caplog.records if "dpagent" in each.name)
