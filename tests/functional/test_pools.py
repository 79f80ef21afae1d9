"""DHCP pools, with devices on a physnet that the model doesn't list."""

import pytest

from dpagent.lab.waiting import wait_for
from tests.functional import dhcp_clients
from tests.functional.base import address
from tests.functional.dhcp_clients import ACK, NAK, message, option
from tests.functional.frames import Tap
from tests.functional.routing import GATEWAY, WORLD, seen_as
from tests.functional.test_dhcp import SERVER, DhcpScenario


def pool(first, last):
    return {"start": address(first), "end": address(last)}


class TestPools(DhcpScenario):
    def plan(self, *pools, **servers):
        self.host = self.create_host(physnets=["lan", "wan"])
        self.network = self.create_network(
            "n1", "flat", physnet="lan", gateway_ip=address(1), dhcp_servers={"h1": SERVER, **servers}
        )
        self.subnet = self.network["subnets"]["n1-0"]
        self.subnet["dhcp_pools"] = list(pools)

    def device(self, name):
        return self.create_outsider(self.host, "br-lan", name)

    def leases(self, host=None):
        listed = self.segment_status(host or self.host, "n1")["leases"]
        return {each["address"]: each["mac_address"] for each in listed}

    def answer(self, device, request):
        with Tap(device) as tap:
            tap.send(request)
            [reply] = wait_for("a reply", lambda: dhcp_clients.replies(tap.frames()))
        return option(reply, "message-type")

    def renewal(self, device):
        assert device.reaches(SERVER)
        mac = device.run("ip", "neighbour", "show", SERVER).split()[4]
        return self.answer(
            device, message(device, "request", source=device.address, server=SERVER, server_mac=mac)
        )

    def test_devices_lease_reach_and_give_way_to_the_model(self):
        self.plan(pool(100, 101))
        self.network["dns_domain"] = "shop.test"
        self.client.create_network("wan", "flat", physnet="wan")
        self.client.create_subnet("wan", "203.0.113.0/24", gateway_ip=WORLD)
        self.client.create_router(
            "r", "h1", "n1-0", external_gateway={"network": "wan", "fixed_ips": [GATEWAY]}
        )
        self.client.create_port("web", "n1", "h1", address(11), dns_name="web")
        self.client.create_port("bare", "n1", "h1")
        web, bare = self.boot("web", "bare", configure=False)
        till, printer, late = map(self.device, ("till", "printer", "late"))
        world = self.create_outsider(self.host, "br-wan", "world", WORLD)

        # A secured port with no address could not use one.
        assert not bare.try_lease(tries=2)
        lease = till.lease("-x", "hostname:web", "-r", address(11))
        assert (lease["router"], lease["dns"], lease["domain"]) == (address(1), SERVER, "shop.test")
        printer.lease("-x", "0x0c:" + b"\x1b[2J\nwpad".hex(), "-F", "wpad")
        held = {till.address: till.mac, printer.address: printer.mac}
        assert held.keys() == {address(100), address(101)}
        assert self.leases() == held
        assert web.lease()["ip"] == address(11)
        assert till.connects(web, 80)
        assert web.reaches(printer)
        assert seen_as(till, world) == GATEWAY
        assert self.resolve(till, "web.shop.test") == self.resolve(till, "web") == [address(11)]
        assert self.resolve(till, "wpad.shop.test") == []

        assert not late.try_lease(tries=2)
        shown = self.host.agent.command("status").stdout
        assert all(word in shown for word in (till.mac, "2 of 2", "dhcp_pools of subnet n1-0 are exhausted"))
        assert "\x1b" not in shown

        # Leases outlive the agent, a reload and dnsmasq.
        servers = self.host.dnsmasq_pids()
        self.host.agent.kill_and_restart()
        self.client.delete("ports", "bare")
        self.apply()
        assert (self.host.dnsmasq_pids(), self.leases()) == (servers, held)
        self.host.run("kill", "-KILL", *servers["n1"])
        wait_for("a new dnsmasq", lambda: self.host.dnsmasq_pids() not in ({}, servers))
        self.converge()
        assert self.leases() == held
        assert self.renewal(till) == ACK

        # The model takes the till's address for a port.
        taken, kept = till.address, int(printer.address.rpartition(".")[2])
        self.subnet["dhcp_pools"] = [pool(kept, kept), pool(110, 110)]
        self.client.create_port("new", "n1", "h1", taken)
        [new] = self.boot("new", configure=False)
        assert self.leases() == {printer.address: printer.mac}
        [warning] = self.host.agent.kill_and_restart()["warnings"]
        assert f"{taken} is now a port's, but device {till.mac} may use it until" in warning
        assert (self.renewal(till), self.renewal(printer)) == (NAK, ACK)
        assert new.lease()["ip"] == taken
        assert till.lease()["ip"] == address(110)
        assert "may use it" not in str(self.host.agent.status()["warnings"])

        self.subnet["dhcp_pools"] = []
        assert self.apply()["warnings"] == []
        assert self.leases() == {}
        assert not late.try_lease(tries=2)

    @pytest.mark.long
    def test_two_servers_share_a_pool_and_skip_an_address_in_use(self):
        self.plan(pool(100, 104), h2=address(3))
        other = self.create_host("h2", physnets=["lan"])
        self.apply()
        self.create_outsider(self.host, "br-lan", "by-hand", address(100))
        devices = [self.device(f"till-{number}") for number in range(4)]
        for device in devices:
            assert device.try_lease(tries=20)
        assert sorted(device.address for device in devices) == list(map(address, range(101, 105)))
        assert self.leases().keys() == {address(101)}
        assert self.leases() | self.leases(other) == {device.address: device.mac for device in devices}
        assert all(self.segment_status(host, "n1")["dhcp"] for host in (self.host, other))
