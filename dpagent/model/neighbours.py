"""What the ports of one network, on all hosts, mean for each other."""

from collections import defaultdict
from collections.abc import Iterable

from dpagent.model.resources import Address, Port, Prefix


class Neighbours:
    def __init__(self, ports: Iterable[Port]) -> None:
        self._hosts_by_segment: defaultdict[str | None, set[str]] = defaultdict(set)
        self._pair_prefixes: set[Prefix] = set()
        self.roaming_macs: set[str] = set()
        for port in ports:
            self._hosts_by_segment[port.segment].update((port.host, *port.other_hosts))
            if port.other_hosts:
                self.roaming_macs.add(port.mac_address)
            for pair in port.allowed_address_pairs:
                self._pair_prefixes.add(pair.ip_address)
                if pair.mac_address != port.mac_address:
                    self.roaming_macs.add(pair.mac_address)

    def hosts_on(self, segment_id: str) -> set[str]:
        return self._hosts_by_segment.get(segment_id, set()) | self._hosts_by_segment.get(None, set())

    def is_in_a_pair(self, address: Address) -> bool:
        return any(address in prefix for prefix in self._pair_prefixes)
