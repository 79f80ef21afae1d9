"""The firewall's and port security's own scenarios, with every decision watched."""

import pytest

from dpagent.lab.waiting import wait_for
from tests.functional import test_port_security, test_security_groups
from tests.functional.extensions.base import WithExtensions

pytestmark = pytest.mark.long


class Logged(WithExtensions):
    def create_host(self, *arguments, **options):
        host = super().create_host(*arguments, **options)
        self.switch_on(host, "log")
        self.client.model["extensions"] = {"log": {"logs": {"all": {}}}}
        return host

    def check_logs(self):
        wait_for("a line", lambda: any("action=" in host.agent.log() for host in self.lab.hosts.values()))
        super().check_logs()


class TestState(Logged, test_security_groups.TestState):
    pass


class TestAntiSpoofing(Logged, test_port_security.TestAntiSpoofing):
    pass
