"""Following a MAC that several hosts hold, such as an HA router's, to the one that uses it."""

from collections.abc import Callable, Iterator, Sequence

from dpagent.model.share import ReplicatedPort
from dpagent.ovs.actions import goto, load
from dpagent.ovs.flow import Flow, Table
from dpagent.ovs.match import Bits, match
from dpagent.ovs.pipeline import classify, tunnels
from dpagent.ovs.pipeline.headers import ANY_NEIGHBOUR_ADVERT, ARP, GROUP_MAC, IP, Fields
from dpagent.ovs.pipeline.layout import (
    BEYOND_UPLINK,
    CLASSIFY,
    FORWARD,
    FOUND,
    KNOWN_MACS,
    LEARN,
    LEARNT_MACS,
    PORT,
    SEGMENT,
    TUN_FROM_TUNNEL,
    TUN_LEARNT_MACS,
    Priority,
)
from dpagent.ovs.pipeline.learning import Place, learn_announcer, learn_sender


def follow(port: ReplicatedPort, underlay_version: int) -> Iterator[Flow]:
    def learning(
        table: Table,
        arrival: tuple[Sequence[Bits], Fields],
        learnt: tuple[Table, Place],
        around: Callable[[list[bytes]], list[bytes]],
    ) -> Iterator[Flow]:
        # With a scope of its own, it is learnt even when others have filled the table.
        scope = port.local_vlan, port.mac_address, table.name, port.number
        sending, announcing = learn_sender(*learnt, scope), learn_announcer(*learnt, scope)
        bits, sender = arrival[0], arrival[1] | {"eth_src": port.mac_address}
        for kind in (ARP, ANY_NEIGHBOUR_ADVERT):
            announcement = match(*bits, **sender, eth_dst=GROUP_MAC, **kind)
            yield Flow(table, Priority.ANNOUNCEMENT, announcement, around([sending, announcing]))
        # A standby's kernel may report its multicast groups when a link comes up.
        yield Flow(table, Priority.OVERRIDE, match(*bits, **sender, eth_dst=GROUP_MAC, **IP[6]), around([]))
        yield Flow(table, Priority.EXCEPTION, match(*bits, **sender), around([sending]))

    if port.number is not None:
        here = PORT.holds(port.number)
        to_our_probes = match(SEGMENT.holds(port.local_vlan), eth_dst=port.probing_mac)
        yield Flow(KNOWN_MACS, Priority.RESOURCE, to_our_probes, [load(FOUND), load(here)])
        yield from learning(
            LEARN, ([here], {}), (LEARNT_MACS, [FOUND, here]), lambda learn: [*learn, goto(FORWARD)]
        )
        if port.uplink.ofport is not None:
            yield from learning(
                CLASSIFY,
                ([], classify.from_uplink(port)),
                (LEARNT_MACS, [BEYOND_UPLINK]),
                lambda learn: classify.enter_from_uplink(port, learn),
            )
    if path := port.uplink.tunnel:
        yield from learning(
            TUN_FROM_TUNNEL,
            ([], tunnels.from_tunnel(port, path)),
            (TUN_LEARNT_MACS, tunnels.at_the_sending_peer(underlay_version)),
            lambda learn: tunnels.enter_from_tunnel(port, path, learn),
        )
