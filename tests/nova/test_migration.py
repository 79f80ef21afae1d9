"""Live migration. A failed one leaves the server ACTIVE, so each test looks at where it is."""

import itertools
import signal

from tests.nova.base import MIGRATION, PLUGGED, SECONDS_TO_BOOT, UNPLUGGED, NovaScenario


class MigrationScenario(NovaScenario):
    def boot_beside_a_client(self, host):
        """The client, which serves DHCP too, is on a host of its own."""
        other = self.add_host(tunnels=True)
        self.network = self.add_network(dhcp_on=other)
        self.client_guest = self.add_server("client", self.network, other)
        server = self.boot("vm", self.network, host)
        assert self.client_guest.reaches(self.address_of("vm"), seconds=SECONDS_TO_BOOT)
        return server

    def migrate(self, server, target):
        source = server.host_name
        with self.client_guest.pinging(self.address_of("vm")) as stream:
            assert server.migrate(target), f"from {source} to {target.name}"
            if not target.agent.is_running:
                # Neutron 29's agent takes the source's old binding for a new migration, and leaves the port
                # down until it is told of the port again.
                self.neutron.update_port(self.ports["vm"].id, description=f"from {source}")
            assert self.client_guest.reaches(self.address_of("vm"), seconds=60)
        print(f"{source} to {target.name}: {stream.lost} of {stream.sent} pings lost")


class TestWithNoDeviceBeforeTheGuest(MigrationScenario):
    def test_there_and_back_again_and_again(self):
        first, second = self.add_compute(), self.add_compute()
        server = self.boot_beside_a_client(first)
        # With it, the first host goes on hearing of the port while that is away.
        self.add_server("neighbour", self.network, first)
        self.expect_events("vm", PLUGGED)
        for target in (second, first) * 4:
            self.migrate(server, target)
            self.expect_events("vm", *MIGRATION)
        self.await_status("vm", "ACTIVE")
        self.expect_events("vm")

    def test_guest_stays_while_the_targets_agent_is_frozen(self):
        first, second = self.add_compute(), self.add_compute()
        server = self.boot("vm", self.add_network(), first)
        self.expect_events("vm", PLUGGED)
        second.agent.send_signal(signal.SIGSTOP)
        assert not server.migrate(second)
        # Nova's rollback binds the port to its source again.
        self.expect_events("vm", UNPLUGGED, PLUGGED)
        self.await_status("vm", "ACTIVE")
        second.agent.send_signal(signal.SIGCONT)
        self.eventually("the target to forget it", lambda: not second.agent.converge()["ports"])
        assert server.migrate(second)
        self.expect_events("vm", *MIGRATION)


class TestBetweenKindsOfHost(MigrationScenario):
    creates_taps = True

    def test_from_each_kind_to_each_other(self):
        ours, theirs = (
            [self.add_compute(firewall, is_stock=is_stock) for firewall in ("openvswitch", "iptables_hybrid")]
            for is_stock in (False, True)
        )
        server = self.boot_beside_a_client(ours[0])
        self.expect_events("vm", PLUGGED)
        for home, away in [ours, *itertools.product(ours, theirs)]:
            for target in (home, away, home):
                if server.host_name != target.name:
                    self.migrate(server, target)
            self.await_status("vm", "ACTIVE")
