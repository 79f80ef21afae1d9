"""The flows between networks and VPNs.

A route's flows name only its VNI. So the few flows of `attachment` alone tie a VPN to a local VLAN, and
cut it off at once, however many routes are still to be removed.
"""

from collections.abc import Iterable, Iterator
from enum import IntEnum
from ipaddress import ip_address
from typing import Any

from dpagent.extensions.api import (
    CONTINUE,
    REPLY,
    Action,
    Copy,
    Flow,
    Forward,
    Goto,
    Hook,
    L2AgentApi,
    Move,
    Output,
    OwnPort,
    SetField,
)

# One flow holds the whole list.
MOST_FLOOD_VTEPS = 512

_GROUP_MAC = (1 << 40, 1 << 40)
_ARP = {"eth_type": 0x0806}
_ARP_REQUEST = _ARP | {"eth_dst": "ff:ff:ff:ff:ff:ff", "arp_op": 1}
_ARP_REPLY = 2
# No register is wide enough for a MAC, and every tunnel port sets this field anew.
_OWNER_MAC = "tunnel_id"


class _Priority(IntEnum):
    USUAL = 1
    ROUTE = 2
    ARP = 3
    PROBE = 4


class Forwarding:
    def __init__(self, api: L2AgentApi) -> None:
        bridge = self.bridge = api.request_int_br()
        self._udp_port = api.conf.udp_port
        self._networks = bridge.request_table("networks", Hook.FROM_PORT)
        self._macs, self._flood, self._owners, self._answers = (
            bridge.request_subtable(name, self._networks)
            for name in ("macs", "flood", "arp-owners", "arp-answers")
        )
        self._vteps = bridge.request_table("vteps", Hook.OWN_PORT)
        self._arrivals = bridge.request_subtable("arrivals", self._vteps)
        self._vni = api.request_register("vni", 24)
        self._address = api.request_register("arp-address", 32)
        self._seeks_target = api.request_register("seeks-target", 1)
        self._tunnels: dict[int, OwnPort] = {}

    def _tunnel(self, vni: int) -> OwnPort:
        if vni not in self._tunnels:
            self._tunnels[vni] = self.bridge.request_tunnel_port(
                f"vni{vni}", key=vni, udp_port=self._udp_port
            )
        return self._tunnels[vni]

    def _send(self, vni: int, vtep: str) -> list[Action]:
        address = ip_address(vtep)
        return [SetField(f"tun_ipv{address.version}_dst", address), Output(self._tunnel(vni))]

    def common(self) -> Iterator[Flow]:
        """An ARP request's sender is looked up before its target, so that a gratuitous one gets no answer."""
        flood = [Goto(self._flood)]
        yield Flow(self._macs, _Priority.USUAL, {"eth_dst": _GROUP_MAC}, flood)
        yield Flow(self._macs, _Priority.PROBE, _ARP_REQUEST | {"arp_spa": 0}, flood)
        yield Flow(
            self._macs, _Priority.ARP, _ARP_REQUEST, [Move("arp_spa", self._address), Goto(self._owners)]
        )
        for_sender: dict[Any, Any] = {**_ARP, self._seeks_target: 0}
        for_target: dict[Any, Any] = {**_ARP, self._seeks_target: 1}
        seek_target: list[Action] = [
            SetField(self._seeks_target, 1),
            Move("arp_tpa", self._address),
            Goto(self._owners),
        ]
        yield Flow(self._owners, _Priority.USUAL, for_sender, seek_target)
        yield Flow(self._owners, _Priority.USUAL, for_target, flood)
        yield Flow(self._answers, _Priority.USUAL, for_sender, flood)
        answer: list[Action] = [
            Move("eth_src", "eth_dst"),
            Move(_OWNER_MAC, "eth_src"),
            SetField("arp_op", _ARP_REPLY),
            Move("arp_sha", "arp_tha"),
            Move("arp_spa", "arp_tpa"),
            Move(_OWNER_MAC, "arp_sha"),
            Move(self._address, "arp_spa"),
            REPLY,
        ]
        yield Flow(self._answers, _Priority.USUAL, for_target, answer)

    def attachment(self, vni: int, local_vlan: int) -> Iterator[Flow]:
        yield Flow(
            self._networks,
            match={"local_vlan": local_vlan},
            actions=[SetField(self._vni, vni), Goto(self._macs)],
        )
        # Each host has its own routes, so what the fabric sends here is for this host alone.
        arrival = {"in_port": self._tunnel(vni), "vlan": 0}
        yield Flow(self._arrivals, match=arrival, actions=[Forward(local_vlan, local_only=True)])

    def mac(self, vni: int, mac: str, vtep: str) -> Flow:
        return Flow(self._macs, _Priority.ROUTE, {self._vni: vni, "eth_dst": mac}, self._send(vni, vtep))

    def address(self, vni: int, address: str, mac: str) -> Flow:
        actions: list[Action] = [SetField(_OWNER_MAC, int(mac.replace(":", ""), 16)), Goto(self._answers)]
        return Flow(self._owners, _Priority.ROUTE, {self._vni: vni, self._address: address}, actions)

    def flood(self, vni: int, vteps: Iterable[str]) -> Flow:
        copies = Copy([action for vtep in vteps for action in self._send(vni, vtep)])
        return Flow(self._flood, match={self._vni: vni}, actions=[copies, CONTINUE])

    def sender(self, vni: int, vtep: str) -> Flow:
        match = {"in_port": self._tunnel(vni), f"tun_ipv{ip_address(vtep).version}_src": vtep}
        return Flow(self._vteps, match=match, actions=[Goto(self._arrivals)])
