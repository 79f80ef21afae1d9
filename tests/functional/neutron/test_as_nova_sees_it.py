"""The faults that real Nova showed, each without Nova. Every change of a port's status is an event for it."""

import signal

from tests.functional.frames import udp
from tests.functional.neutron.base import CloudScenario

LISTENER = "tcp:127.0.0.1:6640"


class TestAsNovaSeesIt(CloudScenario):
    def revision(self, name):
        return self.neutron.get_port(self.ports[name]).revision_number

    def await_reports(self, host, network):
        """Reports are sent as they fall due, so a new port's shows that none is owed."""
        self.add_server(f"marker{len(self.ports)}", network, host)

    def test_ovsdb_listens_where_os_vif_connects_and_nowhere_else(self):
        for connection in ({}, {"ovsdb_connection": LISTENER}):
            host = self.add_host(dhcp=False, start=False)
            host.agent.options["ovs"] |= connection
            host.agent.start()
            self.await_connection(host)
            assert host.agent.converge()["warnings"] == []
            assert host.switch.vsctl(f"--db={LISTENER}", "list-br") == "br-int"
            assert host.run("ss", "--listening", "--tcp", "--numeric", "-H").split()[3::5] == [LISTENER[4:]]
            host.agent.stop()
            assert host.agent.command("cleanup").returncode == 0
            assert host.switch.vsctl("get-manager") == ""

    def test_unplugged_port_on_a_network_with_dhcp_goes_down_once(self):
        here, there = self.add_host(physnets=["p1"]), self.add_host(physnets=["p1"], dhcp=False)
        network = self.add_network("p1", 101, dhcp_on=here)
        for name, host in (("a", here), ("b", there)):
            host.unplug(self.add_server(name, network, host, lease=True).tap)
            self.await_status(name, "DOWN")
        revisions = self.revision("a"), self.revision("b")
        here.agent.kill_and_restart()
        for host in (here, there):
            self.await_reports(host, network)
        assert (self.revision("a"), self.revision("b")) == revisions

    def test_only_a_wired_target_lets_a_migration_go_on_and_needs_no_device(self):
        source, target = (self.add_host(physnets=["p1"], dhcp=False) for _ in range(2))
        network, group = self.add_network("p1", 101), self.neutron.create_security_group(name="one port")
        self.neutron.create_security_group_rule(
            security_group_id=group.id,
            direction="ingress",
            protocol="udp",
            port_range_min=7,
            port_range_max=7,
        )
        self.add_server("a", network, source, security_group_ids=[group.id])
        b, port = self.add_server("b", network, target), self.ports["a"]

        target.agent.send_signal(signal.SIGSTOP)
        self.cloud.api("POST", f"/ports/{port.id}/bindings", {"binding": {"host": target.name}})
        self.neutron.update_port(port.id, binding_profile={"migrating_to": target.name})
        target.plug(future_tap := "tap3", port.id, port.mac_address)
        self.await_reports(source, network)
        # The server has set it DOWN, and the source's word would make it ACTIVE.
        assert self.neutron.get_port(port).status == "DOWN"

        target.agent.send_signal(signal.SIGCONT)
        self.eventually("the target's flows", lambda: self.local_state(target, "a") == "active")
        # The agent must not be needed when the guest arrives.
        target.agent.send_signal(signal.SIGSTOP)
        moved = self.guests["moved"] = target.add_guest("moved", port.mac_address)
        assert moved.tap == future_tap
        moved.configure(f"{self.guests.pop('a').address}/24")
        self.eventually("an allowed frame", lambda: self.receivers(b, udp(b, moved, 7)) == ["moved"])
        assert self.receivers(b, udp(b, moved, 9)) == []
        target.agent.send_signal(signal.SIGCONT)

    def test_network_that_is_administratively_down_loses_only_dhcp(self):
        host = self.add_host(tunnels=True)
        network = self.add_network(dhcp_on=host)
        a, b = (self.add_server(name, network, host, lease=True) for name in "ab")
        with a.pinging(b) as stream:
            self.neutron.update_network(network, is_admin_state_up=False)
            self.eventually("DHCP to stop", lambda: not host.dnsmasq_pids())
        assert (stream.lost, self.neutron.get_port(self.ports["a"]).status) == (0, "ACTIVE")

        host.agent.stop()
        endpoints = f"select count(*) from ml2_vxlan_endpoints where host = '{host.name}'"
        assert int(self.cloud.sql(endpoints)) == 1
        self.neutron.delete_agent(self.agent_of(host, "Open vSwitch agent"))
        assert int(self.cloud.sql(endpoints)) == 0
