"""Trunks as real os-vif plugs them, to a guest whose own kernel adds the tags."""

from tests.nova.base import MIGRATION, PLUGGED, SECONDS_TO_BOOT, UNPLUGGED, NovaScenario

TAGS = {"one": 101, "two": 102}


def contents(host):
    """All that a trunk could leave behind."""
    host.agent.converge()
    interfaces = host.switch.vsctl("--bare", "--columns=name,external_ids", "list", "Interface")
    return host.switch.all_flows(), sorted(interfaces.split())


class TrunkScenario(NovaScenario):
    def boot_trunk(self, host):
        """Each port has a network of its own, with a client and a DHCP server on another host."""
        other, self.clients, networks = self.add_host(tunnels=True), {}, {}
        for number, name in enumerate(("vm", *TAGS)):
            networks[name] = self.add_network(dhcp_on=other, cidr=f"198.18.{number}.0/24")
            self.clients[name] = self.add_server(f"to-{name}", networks[name], other)
        parent = self.ports["vm"] = self.neutron.create_port(network_id=networks["vm"].id)
        for name in TAGS:
            # A VLAN interface has its card's MAC, unless the guest is told otherwise.
            self.ports[name] = self.neutron.create_port(
                network_id=networks[name].id, mac_address=parent.mac_address
            )
        self.trunk = self.neutron.create_trunk(port_id=parent.id, sub_ports=[self.subport("one")])
        server = self.boot_on_port("vm", host)
        self.neutron.add_trunk_subports(self.trunk, [self.subport("two")])
        self.add_vlans()
        self.check_it_works_on(host)
        return server

    def subport(self, name):
        return {"port_id": self.ports[name].id, "segmentation_type": "vlan", "segmentation_id": TAGS[name]}

    def add_vlans(self):
        client, address = self.clients["vm"], self.address_of("vm")
        assert client.reaches(address, seconds=SECONDS_TO_BOOT)
        for tag in TAGS.values():
            assert client.run("busybox", "wget", "-qO-", f"http://{address}/cgi-bin/vlan?{tag}") == ""

    def restart_switch(self, host):
        host.switch.restart("ovs-vswitchd")
        host.add_address("br-underlay", f"{host.agent.options['ovs']['local_ip']}/24")
        self.resolve_underlay()

    def await_statuses(self, status, host_name):
        def seen():
            ports = (self.neutron.get_port(self.ports[name]) for name in TAGS)
            return self.neutron.get_trunk(self.trunk).status, {
                (port.status, port.binding_host_id) for port in ports
            }

        what = f"the trunk and its subports to be {status} on {host_name}"
        self.eventually(what, lambda: seen() == (status, {(status, host_name)}))

    def check_it_works_on(self, host):
        self.await_statuses("ACTIVE", host.name)
        self.check_it_carries_traffic_on(host)

    def check_it_carries_traffic_on(self, host):
        for name, client in self.clients.items():
            self.await_status(name, "ACTIVE")
            assert client.reaches(self.address_of(name), seconds=60), name
        assert f"tbr-{self.trunk.id[:10]}" in host.switch.bridges()


class TestWithNoDeviceBeforeTheGuest(TrunkScenario):
    def test_statuses_follow_each_step_of_its_life_and_nothing_is_left(self):
        first, second = self.add_compute(), self.add_compute()
        before = {host: contents(host) for host in (first, second)}
        server = self.boot_trunk(first)
        self.expect_events("vm", PLUGGED)

        server.act("reboot", type="HARD")
        self.add_vlans()
        self.check_it_works_on(first)
        self.expect_events("vm", UNPLUGGED, PLUGGED)

        for source, target in ((first, second), (second, first)):
            with self.clients["one"].pinging(self.address_of("one")) as stream:
                assert server.migrate(target)
                self.check_it_works_on(target)
            print(f"{source.name} to {target.name}: {stream.lost} of {stream.sent} pings to a subport lost")
            self.expect_events("vm", *MIGRATION)
            self.eventually("the source to be as before", lambda host=source: contents(host) == before[host])

        with self.clients["one"].pinging(self.address_of("one")) as stream:
            assert first.agent.kill_and_restart()["flow_mods_sent"] == 0
            self.await_connection(first)
        assert stream.lost == 0
        self.check_it_works_on(first)
        self.expect_events("vm")

        first.switch.restart("ovsdb-server")
        self.check_it_works_on(first)
        self.restart_switch(first)
        self.check_it_works_on(first)

        server.act("os-stop", "SHUTOFF")
        server.act("os-start")
        self.add_vlans()
        self.check_it_works_on(first)

        self.servers.pop().delete()
        self.await_statuses("DOWN", first.name)
        self.eventually("nothing to be left", lambda: contents(first) == before[first])


class TestBetweenKindsOfHost(TrunkScenario):
    creates_taps = True

    def test_it_migrates_to_neutrons_agent_and_back(self):
        ours, theirs = self.add_compute(), self.add_compute(is_stock=True)
        before = contents(ours)
        server = self.boot_trunk(ours)
        assert server.migrate(theirs)
        # Neutron's agent needs this to report the parent, and may leave the trunk DOWN all the same.
        self.neutron.update_port(self.ports["vm"].id, description="again")
        self.check_it_carries_traffic_on(theirs)
        self.eventually("nothing to be left", lambda: contents(ours) == before)
        assert server.migrate(ours)
        self.check_it_works_on(ours)
