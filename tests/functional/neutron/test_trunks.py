"""Trunks under Neutron, plugged as os-vif plugs them."""

import sys

import pytest

from tests.functional.neutron.base import CloudScenario
from tests.functional.routing import Session
from tests.functional.vlans import WithVlans

IMPATIENT = """\
from dpagent.agent.components import trunk_bridges
from dpagent.cli.main import main
trunk_bridges.SECONDS_EMPTY = 3
raise SystemExit(main())
"""


class TestTrunks(WithVlans, CloudScenario):
    def build(self, host, peer):
        """`one` and `two` are subports on a second network, where `far` is on the peer."""
        self.home, self.tagged = self.add_network(), self.add_network(dhcp_on=peer, cidr="198.18.1.0/24")
        port = self.ports["parent"] = self.neutron.create_port(network_id=self.home.id)
        self.trunk = self.neutron.create_trunk(port_id=port.id)
        self.parent = self.add_trunk_guest(host, "parent", port.mac_address)
        self.parent.configure(f"{port.fixed_ips[0]['ip_address']}/24")
        subports = self.add_subport("one", 101), self.add_subport("two", 102)
        port = self.neutron.update_port(port, binding_host_id=host.name, device_owner="compute:nova")
        self.bridge = port.binding_vif_details["bridge_name"]
        self.plug_trunk(host)
        self.await_trunk("ACTIVE")
        far = self.add_server("far", self.tagged, peer)
        for guest in subports:
            guest.try_lease(tries=30)
            assert guest.reaches(far, seconds=30)
        return *subports, far

    def plug_trunk(self, host):
        host.switch.add_bridge(self.bridge)
        ids = {"iface-id": self.ports["parent"].id, "attached-mac": self.parent.mac, "iface-status": "active"}
        marks = (f'external_ids:{key}="{value}"' for key, value in ids.items())
        host.switch.vsctl(
            "add-port", self.bridge, self.parent.tap, "--", "set", "Interface", self.parent.tap, *marks
        )

    def add_subport(self, name, tag, **fields):
        port = self.ports[name] = self.neutron.create_port(network_id=self.tagged.id, **fields)
        self.neutron.add_trunk_subports(
            self.trunk, [{"port_id": port.id, "segmentation_type": "vlan", "segmentation_id": tag}]
        )
        return self.add_vlan(self.parent, name, port.mac_address, tag)

    def subport(self, name, network, tag):
        port = self.ports[name] = self.neutron.create_port(network_id=network.id)
        return {"port_id": port.id, "segmentation_type": "vlan", "segmentation_id": tag}

    def await_trunk(self, status):
        self.eventually(
            f"the trunk to be {status}", lambda: self.neutron.get_trunk(self.trunk).status == status
        )

    def test_subports_come_and_go_and_the_statuses_follow(self):
        host, peer = self.add_host(tunnels=True, dhcp=False), self.add_host(tunnels=True)
        ports_before = host.switch.vsctl("list-ports", "br-int")
        one, two, far = self.build(host, peer)
        assert one.reaches(two)
        assert self.parent.reaches(self.add_server("neighbour", self.home, peer))
        with Session(far, one) as session:
            three = self.add_subport("three", 103, security_group_ids=[])
            self.await_status("three", "ACTIVE")
            self.await_trunk("ACTIVE")
            three.lease()
            assert not three.reaches(far, seconds=1)
            self.neutron.delete_trunk_subports(self.trunk, [{"port_id": self.ports["two"].id}])
            self.await_status("two", "DOWN")
            self.await_trunk("ACTIVE")
            assert not two.reaches(far, seconds=1)
            assert host.agent.kill_and_restart()["flow_mods_sent"] == 0
            assert session.carries(back_first=True)

        host.switch.vsctl("del-br", self.bridge)
        self.await_trunk("DOWN")
        self.await_status("one", "DOWN")
        assert host.switch.vsctl("list-ports", "br-int") == ports_before
        self.plug_trunk(host)
        self.await_trunk("ACTIVE")
        self.await_status("one", "ACTIVE")
        host.switch.restart("ovs-vswitchd")
        host.add_address("br-underlay", "192.0.2.1/24")
        assert one.reaches(far, seconds=30)
        assert self.neutron.get_trunk(self.trunk).status == "ACTIVE"

    def test_a_subport_that_cannot_be_bound_fails_alone_and_a_bridge_goes_after_its_guest(self):
        host = self.add_host(tunnels=True, dhcp=False, start=False)
        host.agent.program = [sys.executable, "-c", IMPATIENT]
        for bridge in ("tbr-never-used", "tbr-in-use", "br-empty"):
            host.switch.add_bridge(bridge)
        host.switch.vsctl("add-port", "tbr-in-use", host.add_guest("stranger", "02:00:00:00:00:01").tap)
        host.agent.start()
        self.await_connection(host)
        before = set(host.switch.bridges()) - {"tbr-never-used"}, host.switch.vsctl("list-ports", "br-int")

        network, unreachable = self.add_network(), self.add_network("p2", 101)
        self.neutron.update_network(unreachable, mtu=network.mtu)
        port = self.ports["parent"] = self.neutron.create_port(network_id=network.id)
        networks = {"first": network, "stray": unreachable, "last": network}
        subports = [self.subport(name, networks[name], tag) for tag, name in enumerate(networks, 101)]
        self.trunk = self.neutron.create_trunk(port_id=port.id, sub_ports=subports)
        port = self.neutron.update_port(port, binding_host_id=host.name, device_owner="compute:nova")
        self.parent, self.bridge = (
            host.add_guest("parent", port.mac_address),
            port.binding_vif_details["bridge_name"],
        )
        self.plug_trunk(host)
        for name in ("parent", "first", "last"):
            self.await_status(name, "ACTIVE")
        self.await_trunk("ERROR")
        self.neutron.delete_trunk_subports(self.trunk, [{"port_id": self.ports["stray"].id}])
        self.await_trunk("ACTIVE")

        host.unplug(self.parent.tap)
        self.eventually(
            "the empty bridges to go",
            lambda: (set(host.switch.bridges()), host.switch.vsctl("list-ports", "br-int")) == before,
        )
        self.await_trunk("DOWN")

    @pytest.mark.long
    def test_a_trunk_is_taken_over_with_its_connections_and_given_back(self):
        host, peer = self.add_stock_host(tunnels=True), self.add_host(tunnels=True)
        one, two, far = self.build(host, peer)
        with Session(far, one) as session, two.pinging(far) as stream:
            self.take_over_from(self.stock[0], host)
            assert host.agent.converge()["warnings"] == []
            assert session.carries()
        print(f"{stream.lost} pings lost")
        assert stream.lost < 100
        assert len(host.switch.vsctl("list-ports", self.bridge).split()) == 2
        self.await_trunk("ACTIVE")

        host.agent.stop()
        assert host.agent.command("cleanup").returncode == 0
        self.stock[0].start("openvswitch")
        assert one.reaches(far, seconds=120)
