"""What the ports of one network, on all hosts, mean for each other."""

from collections import defaultdict
from collections.abc import Iterable

from dpagent.model.resources import Address, Port


class Neighbours:
    def __init__(self, ports: Iterable[Port]) -> None:
        self._hosts_by_segment: defaultdict[str | None, set[str]] = defaultdict(set)
        # The pairs' prefixes as numbers, by IP version and host bits: one lookup for each length in use.
        self._pair_prefixes: defaultdict[tuple[int, int], set[int]] = defaultdict(set)
        self.roaming_macs: set[str] = set()
        # The guests that may use any address, so that only they can say whether they have it.
        self.open_ports: list[Port] = []
        for port in ports:
            if port.host and not port.port_security_enabled and not port.device_owner:
                self.open_ports.append(port)
            self._hosts_by_segment[port.segment].update((port.host, *port.other_hosts))
            if port.other_hosts:
                self.roaming_macs.add(port.mac_address)
            for pair in port.allowed_address_pairs:
                prefix = pair.ip_address
                host_bits = prefix.max_prefixlen - prefix.prefixlen
                self._pair_prefixes[prefix.version, host_bits].add(int(prefix.network_address) >> host_bits)
                if pair.mac_address != port.mac_address:
                    self.roaming_macs.add(pair.mac_address)

    def hosts_on(self, segment_id: str) -> set[str]:
        return self._hosts_by_segment.get(segment_id, set()) | self._hosts_by_segment.get(None, set())

    @property
    def trusting_macs(self) -> tuple[str, ...] | None:
        """Who may be told that an address is where the model has it. None means everyone."""
        if not self.open_ports:
            return None
        return (self.open_ports[0].mac_address,) if len(self.open_ports) == 1 else ()

    def is_in_a_pair(self, address: Address) -> bool:
        return any(
            version == address.version and int(address) >> host_bits in prefixes
            for (version, host_bits), prefixes in self._pair_prefixes.items()
        )
