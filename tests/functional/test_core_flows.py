"""Meters, groups and packet-ins in the core's own flows, on a real switch with no agent."""

import asyncio

import pytest

from dpagent.model.share import Key, Kind
from dpagent.ovs.actions import output
from dpagent.ovs.bridge import Bridge
from dpagent.ovs.flow import Clone, Flow, Group, Meter, Role, Table, ToAgent
from dpagent.ovs.match import match
from tests.functional.base import Scenario, address
from tests.functional.frames import Tap, udp

TABLE = Table(Role.INTEGRATION, 0, "stage")
STAGE, CROWD = Key(Kind.BASE, "stage"), Key(Kind.BASE, "crowd")
COPIED, LIMITED, REPORTED = 1, 2, 3


def to_udp_port(number, *actions):
    return Flow(TABLE, 1, match(eth_type=0x0800, ip_proto=17, udp_dst=number), actions)


FLOWS = [
    to_udp_port(COPIED, Group(((output(2),), (output(3),)))),
    to_udp_port(LIMITED, Meter("limit", pps=1), output(2)),
    to_udp_port(REPORTED, Clone((ToAgent(Meter("reports", pps=100)),))),
]


class TestCoreFlows(Scenario):
    @pytest.fixture(autouse=True)
    def _switch(self, _lab):
        host = self.create_host()
        self.switch, self.bridges = host.switch, []
        self.switch.add_bridge("br-int", "fail_mode=secure")
        for ofport, name in enumerate("abc", 1):
            guest = self.guests[name] = host.add_guest(name, f"02:00:00:00:00:0{ofport}")
            guest.address = address(ofport)
            self.switch.vsctl(
                "add-port",
                "br-int",
                guest.tap,
                "--",
                "set",
                "Interface",
                guest.tap,
                f"ofport_request={ofport}",
            )
        with asyncio.Runner() as self.runner:
            yield
            for bridge in self.bridges:
                bridge.close()

    def start(self):
        self.bridges.append(Bridge("br-int", Role.INTEGRATION, self.switch.folder, lambda seconds: None))
        return self.bridges[-1]

    def sync_until(self, bridge, condition):
        async def run():
            async with asyncio.timeout(60):
                await bridge.sync()
                while not (bridge.is_in_step and condition()):
                    await asyncio.sleep(0.01)
                    await bridge.sync()

        self.runner.run(run())

    def install(self, bridge, key, flows):
        bridge.flows.set(key, flows)
        self.sync_until(bridge, lambda: True)

    def counts(self):
        groups, meters = (self.switch.ofctl(f"dump-{what}", "br-int") for what in ("groups", "meters"))
        return len(self.switch.flows("br-int")), groups.count("group_id="), meters.count("meter=")

    def test_they_act_on_packets_are_repaired_and_go_with_their_flows(self):
        (a, b, _), bridge, received = self.guests.values(), self.start(), []
        self.install(bridge, STAGE, FLOWS)
        bridge.receivers[TABLE.number] = received.append
        self.install(bridge, STAGE, FLOWS)
        assert self.receivers(a, udp(a, b, COPIED)) == ["b", "c"]
        with Tap(a) as sender, Tap(b) as receiver:
            for _ in range(100):
                sender.send(bytes(udp(a, b, LIMITED)))
            sender.send(frame := bytes(udp(a, b, REPORTED)))
            self.sync_until(bridge, lambda: received)
            self.drain()
            assert 0 < len(receiver.raw_frames()) < 50
        assert [(packet.in_port, packet.data) for packet in received] == [(1, frame)]

        for command in ("del-groups", "del-meters"):
            self.switch.ofctl(command, "br-int")
            assert any(self.runner.run(bridge.differences()))
            self.sync_until(bridge, lambda: self.counts() == (3, 1, 2))
        assert self.runner.run(bridge.differences()) == ({}, [])
        self.install(bridge, STAGE, FLOWS[1:2])
        assert self.counts() == (1, 0, 1)

    def test_a_restart_writes_nothing_even_where_names_hash_to_one_id(self):
        # Among so many, some of the 65,536 ids are hit twice.
        crowd = [to_udp_port(number, Meter(str(number), kbps=1000)) for number in range(10, 1010)]
        first, second = self.start(), self.start()
        for size in range(100, 1001, 100):
            self.install(first, CROWD, FLOWS + crowd[:size])
        assert self.counts() == (1003, 1, 1002)
        self.install(first, CROWD, FLOWS + crowd[200:])
        first.close()
        self.install(second, CROWD, FLOWS + crowd[200:])
        assert (second.flow_mods_sent, self.counts()) == (0, (803, 1, 802))
