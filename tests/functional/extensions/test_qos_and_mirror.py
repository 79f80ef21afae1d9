"""The built-in L2 extensions, from the model file."""

import time

import pytest

from tests.functional.base import address
from tests.functional.client import egress, ingress
from tests.functional.extensions.base import ExtensionScenario
from tests.functional.frames import Tap, broadcast, udp


class TestQos(ExtensionScenario):
    def limit(self, **policy):
        self.set_section("qos", {"policies": {"bronze": {"ports": ["a"], **policy}}})

    def test_iperf3_stays_near_the_limit_in_each_direction(self):
        self.limit(egress_kbps=4000, ingress_kbps=8000)
        a, _, c = self.three_guests("qos")
        self.client.model["security_groups"]["g"]["rules"] += [egress("tcp")]
        self.apply()
        assert self.throughput(a, c) == pytest.approx(4000, rel=0.2)
        assert self.throughput(a, c, "--reverse") == pytest.approx(8000, rel=0.2)
        assert not c.connects(a, 80, seconds=0.5)

    @pytest.mark.parametrize("direction", ["egress", "ingress"])
    def test_packets_above_the_rate_are_dropped(self, direction):
        self.limit(**{f"{direction}_kpps": 1})
        a, b, _ = self.three_guests("qos")

        def share_passed(sender, receiver):
            frame, got = bytes(udp(sender, receiver)), 0
            with Tap(sender) as out, Tap(receiver) as into:
                began = time.monotonic()
                for _ in range(60):
                    for _ in range(100):
                        out.send(frame)
                    self.drain()
                    got += into.raw_frames().count(frame)
            return got, time.monotonic() - began

        limited, free = (a, b) if direction == "egress" else (b, a)
        got, seconds = share_passed(limited, free)
        assert 250 <= got <= 250 + 1000 * seconds + 10
        assert share_passed(free, limited)[0] == 6000

    def guarantee(self):
        """`a` is guaranteed 3 of the uplink's 4 Mbit/s, and competes with `b`."""
        self.host = self.create_host(physnets=["p1"])
        self.switch_on(self.host, "qos")
        self.create_network("n", "flat", physnet="p1")
        for name, last in (("a", 11), ("b", 12)):
            self.client.create_port(name, "n", "h1", address(last))
        policies = {"gold": {"ports": ["a"], "egress_min_kbps": 3000}}
        self.set_section("qos", {"policies": policies, "uplinks": {"p1": {"egress_kbps": 4000}}})
        world = self.create_outsider(self.host, "br-p1", "world", address(200))
        return *self.boot("a", "b"), world, policies

    def test_a_guaranteed_rate_gets_a_queue_that_a_restart_keeps_and_that_goes_with_it(self):
        a, _, world, policies = self.guarantee()
        assert a.reaches(world)
        assert "rate 3Mbit ceil 4Mbit" in self.host.run("tc", "class", "show", "dev", world.tap)
        rows = self.host.switch.vsctl("list", "QoS")
        status = self.host.agent.kill_and_restart()
        assert (status["flow_mods_sent"], self.host.switch.vsctl("list", "QoS")) == (0, rows)
        assert ["only the kernel's datapath" in each for each in status["warnings"]] == [True]
        policies.clear()
        assert self.apply()["warnings"] == []
        assert self.host.switch.vsctl("list", "QoS") + self.host.switch.vsctl("list", "Queue") == ""

    def test_a_ports_policy_beats_its_networks_and_marks_go_with_the_policy(self):
        policies = {"all": {"networks": "n", "dscp_mark": 10}, "special": {"ports": "b", "dscp_mark": 46}}
        self.set_section("qos", {"policies": policies})
        a, b, c = self.three_guests("qos")

        def marks():
            return [self.copies(each, udp(each, c))["c"][0][15] >> 2 for each in (a, b)]

        assert marks() == [10, 46]
        assert self.receivers(a, udp(a, b, 10)) == []
        self.check_restarts(self.host)
        self.host.agent.stop()
        policies.clear()
        self.lab.write_model(self.client.text())
        self.host.agent.start()
        self.converge()
        assert marks() == [0, 0]


class TestMirror(ExtensionScenario):
    def tap(self, **fields):
        self.set_section("mirror", {"taps": {"audit": {"ports": ["a"], "to": "ids", **fields}}})

    def boot_ids(self, host, **fields):
        self.create_network("watch")
        self.client.create_port("ids", "watch", host, **(fields or {"port_security_enabled": False}))
        return self.boot("ids")[0]

    @pytest.mark.parametrize("ids_host", ["h1", "h2"])
    def test_it_sees_each_direction_once_and_the_groups_hold(self, ids_host):
        h1, h2 = (self.create_host(name, tunnels=True) for name in ("h1", "h2"))
        self.switch_on(h2, "mirror")
        a, b, c = self.three_guests("mirror", host=h1)
        self.tap(direction="both")
        self.boot_ids(ids_host)
        copies = self.copies(a, udp(a, b))
        assert copies == {"b": copies["b"][:1], "ids": copies["b"]}
        assert self.receivers(b, udp(b, a)) == ["a", "ids"]
        assert self.receivers(b, udp(b, c)) == ["c"]
        assert self.receivers(a, broadcast(a)) == ["b", "c", "ids"]
        assert self.receivers(b, broadcast(b)) == ["a", "c", "ids"]
        assert self.receivers(c, udp(c, a, 10)) == []
        assert self.receivers(a, udp(a, c, 7)) == []
        self.check_restarts(self.lab.hosts[ids_host])

        for direction, seen in (("egress", [True, False]), ("ingress", [False, True])):
            self.tap(direction=direction)
            self.apply()
            self.resolve_underlay()
            assert ["ids" in self.receivers(x, udp(x, y)) for x, y in ((a, b), (b, a))] == seen

    def test_the_targets_own_rules_filter_the_copies(self):
        a, _, c = self.three_guests("mirror")
        self.client.create_security_group("picky", ingress("udp", 53))
        self.tap()
        self.boot_ids("h1", security_groups=["picky"], fixed_ips=[address(99)])
        assert self.receivers(a, udp(a, c, 53)) == ["c", "ids"]
        assert self.receivers(a, udp(a, c, 54)) == ["c"]

    def test_taps_in_a_ring_copy_no_copy(self):
        self.set_section("mirror", {"taps": {"x": {"ports": "a", "to": "b"}, "y": {"ports": "b", "to": "a"}}})
        a, _, c = self.three_guests("mirror")
        assert self.receivers(c, udp(c, a)) == ["a", "b"]

    def test_a_missing_target_is_reported_and_traffic_goes_on(self):
        self.client.create_port("ids", "n", "h1", address(99))
        self.tap()
        a, b, _ = self.three_guests("mirror")
        assert self.extension_status(self.host, "mirror")["reason"] == "tap audit: port ids is not active"
        assert self.receivers(a, udp(a, b)) == ["b"]
