"""Moving a host from Neutron's agents to dpagent and back, and refusing to where that would do harm."""

import select
import socket

import pytest

from dpagent.lab.cloud import TRANSPORT_URL
from tests.functional.neutron.base import CloudScenario
from tests.functional.test_safe_start import obstacles, untouched
from tests.functional.test_security_groups import FirewallScenario, assert_talks

PING_SECONDS = 0.01


def listening(guest, port):
    listener = guest.open_socket(socket.AF_INET, socket.SOCK_DGRAM)
    listener.bind(("", port))
    return listener


class TestTakeover(CloudScenario):
    session = FirewallScenario.session

    @pytest.mark.parametrize("use_veth", [False, pytest.param(True, marks=pytest.mark.long)])
    def test_live_host_is_adopted_under_a_ping_and_an_open_connection(self, use_veth):
        peer = self.add_host(tunnels=True, physnets=["p1"], dhcp=False)
        host = self.add_stock_host(tunnels=True, physnets=["p1"], use_veth=use_veth)
        overlay, vlan = self.add_network(dhcp_on=host), self.add_network("p1", 101)
        a, r = (self.add_server(name, overlay, on) for name, on in (("a", host), ("r", peer)))
        c, s = (self.add_server(name, vlan, on) for name, on in (("c", host), ("s", peer)))
        server = a.try_lease(tries=40)["serverid"]
        assert a.reaches(r, seconds=30)
        assert c.reaches(s, seconds=30)
        arguments = ("--takeover", "--config-file", self.stock[0].config_file)
        before = untouched(host)
        for flags in (arguments, arguments[1:]):
            assert host.agent.start(*flags).wait(60) == 1
            assert "stop neutron-openvswitch-agent" in host.agent.log().splitlines()[-1]
        assert list(obstacles(host, *arguments)) == ["neutron-dhcp-agent", "neutron-openvswitch-agent"]
        assert "doctor --takeover" in obstacles(host, *arguments[1:])["agent"]
        # Neutron's agent is still at work on its flows.
        rows, layout, flows, namespaces = untouched(host)
        assert (rows, layout, namespaces) == (*before[:2], before[3])
        assert flows["br-int"]
        assert "cookie=0xda01" not in str(flows)
        assert "dpagent" not in host.switch.vsctl("list", "Interface").replace("dpagent-lab", "")

        with self.session(r, a, 22) as ends, a.pinging(r) as over_vxlan, c.pinging(s) as over_vlan:
            assert_talks(*ends)
            self.stock[0].stop()
            assert obstacles(host, *arguments) == {}
            assert host.agent.start(*arguments[1:]).wait(60) == 1
            assert "--takeover" in host.agent.log().splitlines()[-1]
            host.agent.start(*arguments)
            self.await_connection(host)
            self.eventually(
                "the stock namespace to go", lambda: f"qdhcp-{overlay.id}" not in host.namespaces()
            )
            assert host.agent.converge()["warnings"] == []
            assert_talks(*ends)
        print(f"pings lost: {over_vxlan.lost} over VXLAN, {over_vlan.lost} over the VLAN")
        assert max(over_vxlan.lost, over_vlan.lost) < 1 / PING_SECONDS

        assert a.lease()["serverid"] == server
        assert len(host.namespaces()) == 1
        assert str(overlay.id) not in host.run("ps", "-eo", "args", "-ww")
        assert sorted(host.switch.vsctl("list-ports", "br-tun").split()) == ["patch-int", "tunnel-vxlan"]
        assert len(host.switch.flows("br-p1")) == 1
        assert host.agent.kill_and_restart()["flow_mods_sent"] == 0

        # The way back.
        host.agent.stop()
        assert host.agent.command("cleanup").returncode == 0
        self.stock[0].start("openvswitch", "dhcp")
        assert a.reaches(r, seconds=120)
        assert c.reaches(s, seconds=60)
        assert a.try_lease(tries=60)["serverid"] == server

    @pytest.mark.long
    def test_hybrid_host_keeps_its_connections_and_is_never_unfiltered_either_way(self):
        peer = self.add_host(physnets=["p1"], dhcp=False)
        host = self.add_stock_host(physnets=["p1"], firewall="iptables_hybrid")
        network, group = self.add_network("p1", 101), self.neutron.create_security_group(name="guarded")

        def allow(protocol, port=None):
            ports = {"port_range_min": port, "port_range_max": port}
            return self.neutron.create_security_group_rule(
                security_group_id=group.id, direction="ingress", protocol=protocol, **ports
            )

        def has_stock_rules():
            return a.tap[3:13] in host.run("iptables-save") + host.run("ip6tables-save")

        allow("icmp"), allow("tcp", 22)
        a = self.add_server("a", network, host, security_group_ids=[group.id])
        r = self.add_server("r", network, peer, is_port_security_enabled=False)
        assert a.tap.startswith("qvo")
        assert r.reaches(a, seconds=30)
        assert has_stock_rules()
        forbidden = f"for _ in $(seq 30000); do echo forbidden >/dev/udp/{a.address}/9; sleep 0.01; done"
        r.ip(f"neighbour replace {a.address} lladdr {a.mac} dev eth0")
        prober = r.spawn("bash", "-c", forbidden)

        with listening(a, 9) as leaks:
            with self.session(r, a, 22) as ends, r.pinging(a) as stream:
                assert_talks(*ends)
                self.take_over_from(self.stock[0], host)
                assert host.agent.converge()["warnings"] == []
                assert not has_stock_rules()
                assert_talks(*ends)
                assert not select.select([leaks], [], [], 0)[0]
            assert stream.lost < 1 / PING_SECONDS

        # The old rules would still have refused this.
        allow("tcp", 80)
        self.eventually("the new rule", lambda: r.connects(a, 80, seconds=1))
        b = self.add_server("b", network, host, security_group_ids=[group.id])
        assert b.tap.startswith("qvo")
        assert (r.connects(b, 80), r.connects(b, 81, seconds=1)) == (True, False)
        # Octavia's o-hm0 is plugged like this.
        direct = self.add_port("direct", network, host, security_group_ids=[group.id])
        guest = host.add_guest("direct", direct.mac_address)
        guest.configure(f"{direct.fixed_ips[0]['ip_address']}/24")
        host.plug(guest.tap, direct.id, guest.mac)
        assert r.reaches(guest)

        with listening(a, 9) as leaks:
            host.agent.stop()
            assert host.agent.command("cleanup").returncode == 0
            self.stock[0].start("openvswitch")
            self.eventually("Neutron's rules", has_stock_rules)
            assert r.reaches(a, seconds=120)
            assert not select.select([leaks], [], [], 0)[0]
            allow("udp", 9)
            assert select.select([leaks], [], [], 60)[0]
        prober.kill()
        assert (r.connects(b, 80), r.connects(b, 81, seconds=1)) == (True, False)

    def test_preflight_names_each_obstacle_and_a_takeover_refuses_them(self):
        host = self.add_host(physnets=["p1"], dhcp=False)
        self.add_server("a", self.add_network("p1", 101), host)
        host.agent.stop()
        host.switch.vsctl("set-controller", "br-int", "tcp:127.0.0.1:6633")
        host.agent.options["ovs"]["bridge_mappings"] = ""
        host.agent.options["agent"] |= {"extensions": "sfc", "baremetal_smartnic": True}
        host.agent.write_config()
        before = untouched(host)

        found = obstacles(host, "--takeover")
        assert set(found) == {"configuration", "extensions", f"port {self.ports['a'].id}"}
        assert "networking-sfc" in found["extensions"]
        assert "bridge_mappings" in found[f"port {self.ports['a'].id}"]

        del host.agent.options["agent"]["baremetal_smartnic"]
        assert host.agent.start("--takeover").wait(60) == 1
        assert "networking-sfc" in host.agent.log()
        assert untouched(host) == before

    def test_doctor_tries_the_broker_and_the_agent_logs_why_it_is_refused(self):
        host = self.add_host(start=False, dhcp=False)
        host.agent.write_config()
        assert obstacles(host) == {}
        host.agent.options["DEFAULT"]["transport_url"] = TRANSPORT_URL.replace(":guest@", ":s3cret@")
        host.agent.start()
        self.eventually("the library's words", lambda: "ACCESS_REFUSED" in host.agent.log())
        complaint = obstacles(host)["broker"]
        assert "ACCESS_REFUSED" in complaint
        assert "s3cret" not in complaint + host.agent.log()
