"""The second boot. The model file is gone, and systemd has started the agent by itself."""

import json

from dpagent.lab.guest import Guest
from tests.functional.routing import FLOATING_A, WORLD, seen_as
from tests.vm.machine import MachineLab, service_property
from tests.vm.test_service import SITE


def test_the_site_returns_with_no_source():
    assert (service_property("ActiveState"), service_property("NRestarts")) == ("active", "0")
    with MachineLab() as lab:
        lab.keeps_machine = True
        host = lab.add_host("h1")
        # The guests start again, on the interfaces that the switch remembers.
        a, b, world = (
            Guest(host._sandbox, name, host, tap, mac, host.folder)
            for name, (tap, mac) in json.loads(SITE.read_text()).items()
        )
        world.configure(f"{WORLD}/24")
        for guest in (a, b):
            assert guest.try_lease(tries=60)["router"] == "198.18.1.1"
            guest.ip("route replace default via 198.18.1.1")
        assert world.reaches("203.0.113.2")
        assert (seen_as(world, a, FLOATING_A), seen_as(b, a, port=80, seconds=2)) == (WORLD, TimeoutError)
        assert "can't read the model" in host.agent.status()["source"]["error"]
