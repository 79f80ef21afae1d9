"""Extensions beside each other and the core: what they own, and what their faults can't do."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from dpagent.lab.waiting import wait_for
from tests.functional.base import address
from tests.functional.extensions.base import ExtensionScenario
from tests.functional.frames import broadcast, udp

EXAMPLE = Path(__file__).parents[3] / "examples/blocklist-extension"

NO_TELNET = """
class It(L2Extension):
    def consume_api(self, api):
        self.bridge = api.request_int_br()
        self.table = self.bridge.request_table("no-telnet", Hook.FROM_PORT)

    def handle_port(self, port):
        match = {"in_port": port.ofport, "eth_type": 0x0800, "ip_proto": 6, "tcp_dst": 23}
        self.bridge.set_flows(port.id, [Flow(self.table, priority=10, match=match, actions=[])])

    def delete_port(self, port):
        self.bridge.set_flows(port.id, [])
"""

# Each instance has the same names, keys and matches, and one of everything.
GREEDY = """
class It(L2Extension):
    def consume_api(self, api):
        self.api, self.bridge = api, api.request_int_br()
        self.table = self.bridge.request_table("table", Hook.FROM_PORT)
        self.own = api.request_own_br(f"br-{api.name}")
        self.near, self.far = self.bridge.request_patch_ports("patch", self.own)

    def initialize(self):
        pause_while(f"{self.api.name}-is-slow")
        if (HERE / f"{self.api.name}-is-broken").exists():
            raise RuntimeError("it is broken")
        self.own.set_flows("key", [Flow(self.own.request_table("table", Hook.OWN_PORT), 1, {"in_port": self.far})])

    def handle_port(self, port):
        actions = [
            Meter("meter", pps=10000),
            Track(self.api.request_zone("zone"), commit=True),
            SetField(self.api.request_register("bits", 4), 1),
            SetField(%r, %r),
            Group([[Output(self.near)], [CONTINUE]]),
        ]
        self.bridge.set_flows(port.id, [Flow(self.table, 10, {"in_port": port.ofport, **UDP}, actions)])

    def handle_section(self, section):
        if section:
            for port in self.api.view.ports:
                self.bridge.set_flows(port, [])

    @classmethod
    def read_section(cls, section):
        return section.get("delete_everything", section.boolean)
"""

TROUBLED = """
class It(L2Extension):
    fail_closed = %r

    def consume_api(self, api):
        self.bridge = api.request_int_br()
        self.table = self.bridge.request_table("table", Hook.FROM_PORT)

    def initialize(self):
        pause_while("hang-on-start")

    def handle_port(self, port):
        self.bridge.set_flows(port.id, [Flow(self.table, 1, {"port": port.ofport, **UDP, "udp_src": 666})])
        pause_while(f"hang-on-{port.id}")
        if (HERE / f"raise-on-{port.id}").exists():
            raise SystemExit("no such luck")
"""


class TestIsolation(ExtensionScenario):
    def two_greedy(self):
        self.install("one", GREEDY % ("ip_dscp", 10))
        self.install("two", GREEDY % ("udp_src", 5000))
        return self.three_guests("one", "two")

    def acted(self, a, b):
        [frame] = self.copies(a, udp(a, b))["b"]
        return {"one": frame[15] >> 2 == 10, "two": int.from_bytes(frame[34:36]) == 5000}

    def test_the_example_installs_with_pip_and_works(self, tmp_path):
        source = shutil.copytree(EXAMPLE, tmp_path / "source")
        subprocess.run(
            [sys.executable, "-m", "pip", "install", "--quiet", "--target", self.site, source], check=True
        )
        self.set_section("blocklist", {"tcp_ports": [25]})
        self.switch_on(host := self.create_host(), "blocklist")
        self.create_network("n")
        for number, name in enumerate("ab", 11):
            self.client.create_port(name, "n", "h1", address(number))
        a, b = self.boot("a", "b")
        assert a.connects(b, 26)
        assert not a.connects(b, 25, seconds=0.5)
        assert self.extension_status(host, "blocklist")["details"] == ["1 TCP ports are blocked"]
        host.run(sys.executable, "-m", "pytest", "-p", "no:cacheprovider", source / "tests")

    def test_a_port_is_never_installed_before_its_extensions_flows(self):
        self.install("notelnet", NO_TELNET)
        *_, c = self.three_guests("notelnet")
        self.client.create_port("d", "n", "h1", address(14))
        self.apply()
        d = self.create_guest("d")
        wait_for("the mark", lambda: self.is_installed(d))
        assert sum("tp_dst=23" in flow for flow in self.host.switch.flows("br-int")) == 4
        assert d.connects(c, 22)
        assert not d.connects(c, 23, seconds=0.5)

    def test_loaded_and_unused_extensions_cost_no_flow(self):
        self.three_guests()
        before = self.host.switch.all_flows()
        assert self.switch_on(self.host, "qos", "mirror")["flow_mods_sent"] == 0
        assert self.host.switch.all_flows() == before

    def test_equal_names_and_matches_both_act_and_delete_only_their_own(self):
        a, b, _ = self.two_greedy()
        assert self.acted(a, b) == {"one": True, "two": True}
        state = self.switch_state(self.host)["br-int"]
        assert (len(state["groups"]), len(state["meters"])) == (2, 2)
        assert len({flow.partition("zone=")[2][:5] for flow in state["flows"] if "meter:" in flow}) == 2
        assert self.receivers(a, udp(a, b, 10)) == []

        self.client.port("b")["port_security_enabled"] = False
        del self.client.port("b")["security_groups"]
        self.apply()
        assert self.acted(a, b) == {"one": True, "two": True}
        self.set_section("one", {"delete_everything": True})
        self.apply()
        assert self.acted(a, b) == {"one": False, "two": True}
        state = self.switch_state(self.host)["br-int"]
        assert (len(state["groups"]), len(state["meters"])) == (1, 1)

    def test_restarts_lose_nothing_and_switching_off_removes_all_of_one(self):
        self.install("one", GREEDY % ("ip_dscp", 10))
        self.install("two", GREEDY % ("udp_src", 5000))
        a, b, _ = self.three_guests()
        self.host.switch.ofctl("add-group", "br-int", "group_id=7,type=all")
        self.host.switch.ofctl("add-meter", "br-int", "meter=7,pktps,band=type=drop,rate=1")
        bare = self.switch_state(self.host)
        self.switch_on(self.host, "two")
        with_two = self.switch_state(self.host)
        self.switch_on(self.host, "one", "two")
        assert self.acted(a, b) == {"one": True, "two": True}
        self.switch_on(self.host, "two")
        assert self.switch_state(self.host) == with_two
        self.switch_on(self.host)
        assert self.switch_state(self.host) == bare
        assert "dpagent-id" not in self.host.switch.vsctl("get", "Bridge", "br-int", "external_ids")

        self.host.switch.ofctl("del-groups", "br-int")
        self.host.switch.ofctl("del-meters", "br-int")
        self.switch_on(self.host, "one", "two")
        self.check_restarts(self.host)
        assert self.acted(a, b) == {"one": True, "two": True}

    def test_deleted_groups_and_meters_are_repaired(self):
        self.two_greedy()
        before = self.switch_state(self.host)
        for command in ("del-groups", "del-meters"):
            self.host.switch.ofctl(command, "br-int")
            wait_for("the repair", lambda: self.switch_state(self.host) == before)

    @pytest.mark.parametrize(("trouble", "state"), [("slow", "starting"), ("broken", "error")])
    def test_what_an_extension_had_stays_until_it_is_ready(self, trouble, state):
        a, b, _ = self.two_greedy()
        before = self.switch_state(self.host)
        (flag := self.site / f"one-is-{trouble}").touch()
        self.host.agent.options["agent"]["extension_deadline"] = 3
        self.host.agent.stop()
        self.host.agent.start()
        self.await_extension(self.host, "two", "active")
        wait_for("the first commit", lambda: self.port_status(self.host, "a")["state"] == "active")
        assert self.extension_status(self.host, "one")["state"] == state
        assert (self.switch_state(self.host), self.host.agent.status()["flow_mods_sent"]) == (before, 0)

        self.host.switch.restart("ovs-vswitchd")
        wait_for("the replay", lambda: self.switch_state(self.host) == before)
        assert self.acted(a, b) == {"one": True, "two": True}
        flag.unlink()
        self.await_extension(self.host, "one", "active")
        self.converge()
        assert self.switch_state(self.host) == before

    @pytest.mark.parametrize(("trouble", "reason"), [("raise", "no such luck"), ("hang", "hung")])
    def test_one_that_raises_or_hangs_harms_nobody(self, trouble, reason):
        self.install("troubled", TROUBLED % False)
        self.install("notelnet", NO_TELNET)
        a, b, c = self.three_guests("troubled", "notelnet", extension_deadline=0.2)
        (flag := self.site / f"{trouble}-on-d").touch()
        self.client.create_port("d", "n", "h1", address(14))
        [d] = self.boot("d")
        status = self.extension_status(self.host, "troubled")
        assert (status["state"], reason in status["reason"]) == ("error", True)
        assert self.extension_status(self.host, "notelnet")["state"] == "active"
        assert d.connects(c, 22)
        assert not d.connects(c, 23, seconds=0.5)
        assert self.receivers(a, udp(a, b, sport=666)) == []
        assert self.receivers(d, udp(d, b, sport=666)) == ["b"]

        flag.unlink()
        self.await_extension(self.host, "troubled", "active")
        self.converge()
        assert self.receivers(d, udp(d, b, sport=666)) == []

    @pytest.mark.parametrize("trouble", ["raise", "hang"])
    def test_a_fail_closed_one_holds_only_its_port_down(self, trouble):
        self.install("troubled", TROUBLED % True)
        a, b, _ = self.three_guests("troubled", extension_deadline=0.2)
        (flag := self.site / f"{trouble}-on-d").touch()
        self.client.create_port("d", "n", "h1", address(14))
        [d] = self.boot("d")
        status = self.port_status(self.host, "d")
        assert (status["state"], "extension troubled" in status["reason"]) == ("error", True)
        assert not self.is_installed(d)
        assert self.receivers(d, udp(d, b)) == []
        assert self.receivers(a, broadcast(a)) == ["b", "c"]

        flag.unlink()
        wait_for("the port", lambda: self.is_installed(d), 60)
        self.converge()
        assert self.receivers(d, udp(d, b)) == ["b"]
        assert self.receivers(a, broadcast(a)) == ["b", "c", "d"]

    def test_a_fail_closed_one_whose_start_hangs_spares_ports_only_while_its_flows_last(self):
        self.install("troubled", TROUBLED % True)
        a, b, _ = self.three_guests("troubled", extension_deadline=0.2)
        (flag := self.site / "hang-on-start").touch()
        assert self.host.agent.kill_and_restart()["flow_mods_sent"] == 0
        assert "hung" in self.await_extension(self.host, "troubled", "error")["reason"]
        assert [self.receivers(a, udp(a, b, sport=port)) for port in (665, 666)] == [["b"], []]

        self.host.agent.stop()
        self.host.switch.restart("ovs-vswitchd")
        # The ports must be held from the first commit, and not only once it counts as hung.
        self.host.agent.options["agent"]["extension_deadline"] = 2
        self.host.agent.start()
        wait_for("the first commit", lambda: self.host.switch.flows("br-int"))
        assert self.receivers(a, udp(a, b, sport=666)) == []
        assert "extension troubled" in self.port_status(self.host, "a")["reason"]

        flag.unlink()
        self.await_extension(self.host, "troubled", "active")
        self.converge()
        assert [self.receivers(a, udp(a, b, sport=port)) for port in (665, 666)] == [["b"], []]

    def test_flows_that_clash_are_taken_back_and_the_rest_goes_on(self):
        self.install(
            "clashing",
            """
            class It(L2Extension):
                def consume_api(self, api):
                    self.bridge = api.request_int_br()
                    self.table = self.bridge.request_table("table", Hook.FROM_PORT)

                def handle_port(self, port):
                    actions = [CONTINUE] if port.id == "d" else []
                    self.bridge.set_flows(port.id, [Flow(self.table, 1, {**UDP, "udp_src": 666}, actions)])
            """,
        )
        a, b, _ = self.three_guests("clashing")
        self.client.create_port("d", "n", "h1", address(14))
        [d] = self.boot("d")
        assert "under 'd' is refused" in self.extension_status(self.host, "clashing")["reason"]
        assert self.receivers(d, udp(d, b)) == ["b"]
        assert self.receivers(a, udp(a, b, sport=666)) == []

    @pytest.mark.parametrize(
        ("name", "source", "cause"),
        [
            ("qoss", None, "is not installed (did you mean 'qos'?)"),
            ("bad", "import no_such_module", "No module named 'no_such_module'"),
            ("bad", "class It: pass", "not a subclass of L2Extension"),
            ("bad", "class It(L2Extension): api_version = (1, 99)", "needs API version 1.99"),
        ],
    )
    def test_one_that_cannot_be_loaded_stops_the_start_and_removes_nothing(self, name, source, cause):
        self.set_section("qos", {"policies": {"p": {"ports": ["a"], "egress_kbps": 1000}}})
        self.three_guests("qos")
        before = self.switch_state(self.host)
        self.host.agent.stop()
        if source:
            self.install(name, source)
        self.switch_on(self.host, name)
        assert self.host.agent.start().wait(60) == 2
        assert cause in self.host.agent.log()
        assert self.switch_state(self.host) == before

    def test_cleanup_removes_what_extensions_made(self):
        self.two_greedy()
        self.host.switch.vsctl("remove", "Bridge", "br-int", "external_ids", "dpagent-made")
        self.host.agent.stop()
        assert self.host.agent.command("cleanup").returncode == 0
        taps = sorted(guest.tap for guest in self.guests.values())
        assert self.switch_state(self.host) == {
            "br-int": {"flows": [], "groups": [], "meters": [], "ports": taps}
        }
