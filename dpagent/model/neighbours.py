"""What the ports of one network, on all hosts, mean for each other. It is kept up port by port."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Set
from typing import TypeVar

from dpagent.model.resources import Address, Port

_T = TypeVar("_T")


def tally(counter: Counter[_T], items: Iterable[_T], step: int) -> None:
    for item in items:
        counter[item] += step
        if not counter[item]:
            del counter[item]


class Neighbours:
    def __init__(self, ports: Iterable[Port]) -> None:
        self._hosts_by_segment: defaultdict[str | None, Counter[str]] = defaultdict(Counter)
        # The pairs' prefixes as numbers, by IP version and host bits: one lookup for each length in use.
        self._pair_prefixes: defaultdict[tuple[int, int], Counter[int]] = defaultdict(Counter)
        self._roaming_macs: Counter[str] = Counter()
        # The guests that may use any address, so that only they can say whether they have it.
        self._open_macs: Counter[str] = Counter()
        self._service_ports: Counter[str] = Counter()
        # The ids of the ports that have each MAC and fixed IP. Most networks never need it.
        self._holders: dict[str | Address, tuple[str, ...]] | None = None
        for port in ports:
            self.add(port)

    def add(self, port: Port) -> None:
        self._note(port, 1)

    def remove(self, port: Port) -> None:
        self._note(port, -1)

    def _note_holder(self, port: Port, step: int) -> None:
        if (holders := self._holders) is not None:
            for thing in {*port.macs, *port.fixed_ips}:
                others = tuple(name for name in holders.pop(thing, ()) if name != port.id)
                if now := (*others, port.id) if step > 0 else others:
                    holders[thing] = now

    def _note(self, port: Port, step: int) -> None:
        self._note_holder(port, step)
        if port.device_owner:
            tally(self._service_ports, [port.id], step)
        elif port.host and not port.port_security_enabled:
            tally(self._open_macs, [port.mac_address], step)
        tally(self._hosts_by_segment[port.segment], (port.host, *port.other_hosts), step)
        if port.other_hosts and not port.is_distributed:
            tally(self._roaming_macs, [port.mac_address], step)
        tally(self._roaming_macs, port.macs - {port.mac_address}, step)
        for prefix, _ in port.allowed_address_pairs:
            host_bits = prefix.max_prefixlen - prefix.prefixlen
            tally(
                self._pair_prefixes[prefix.version, host_bits],
                [int(prefix.network_address) >> host_bits],
                step,
            )

    @property
    def roaming_macs(self) -> Set[str]:
        return self._roaming_macs.keys()

    @property
    def service_ports(self) -> Set[str]:
        """The ids of the ports of DHCP servers and routers."""
        return self._service_ports.keys()

    def hosts_on(self, segment_id: str) -> set[str]:
        return {*self._hosts_by_segment.get(segment_id, ()), *self._hosts_by_segment.get(None, ())}

    @property
    def trusting_macs(self) -> tuple[str, ...] | None:
        """Who may be told that an address is where the model has it. None means everyone."""
        if not self._open_macs:
            return None
        return tuple(self._open_macs) if len(self._open_macs) == 1 else ()

    def sharing_with(self, port: Port, ports: Mapping[str, Port]) -> Iterable[str]:
        """The ids of those whose MACs or fixed IPs the port may use too. `ports` are all of the network."""
        prefixes = [prefix for prefix, _ in port.allowed_address_pairs]
        if sum(prefix.num_addresses for prefix in prefixes) > len(ports):
            return ports.keys()
        if self._holders is None:
            self._holders = {}
            for each in ports.values():
                self._note_holder(each, 1)
        things: Iterable[str | Address] = itertools.chain(port.macs, *prefixes)
        return [name for thing in things for name in self._holders.get(thing, ())]

    def is_in_a_pair(self, address: Address) -> bool:
        return any(
            version == address.version and int(address) >> host_bits in prefixes
            for (version, host_bits), prefixes in self._pair_prefixes.items()
        )

    def is_virtual(self, address: Address) -> bool:
        """Whether an address pair names just this address."""
        return int(address) in self._pair_prefixes.get((address.version, 0), ())
