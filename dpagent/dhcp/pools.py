"""Leasing addresses to devices that the model doesn't list. Pure."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from ipaddress import IPv4Address, IPv4Network
from typing import Any, NamedTuple

from dpagent.dhcp.leases import Lease
from dpagent.model.resources import Pool, Subnet

_CLASS_C = IPv4Network("192.0.0.0/3")
_CONFLICTS_NAMED = 5


class Share(NamedTuple):
    """The part of a pool that one server leases."""

    subnet: Subnet
    pool: Pool

    @property
    def size(self) -> int:
        """dnsmasq leases no address of the old class C that ends in 0 or 255."""
        first, last = map(int, self.pool)
        if self.pool.start not in _CLASS_C:
            return self.pool.size
        return self.pool.size - sum((last - end) // 256 - (first - 1 - end) // 256 for end in (0, 255))


class Pooling(NamedTuple):
    shares: tuple[Share, ...] = ()
    # The MACs that get nothing from a pool.
    barred: frozenset[str] = frozenset()

    def allows(self, lease: Lease) -> bool:
        if not self.shares or lease.is_ipv6 or lease.holder in self.barred:
            return False
        address = IPv4Address(lease.address)
        return any(share.pool.holds(address) for share in self.shares)


class Usage(NamedTuple):
    """For `status`."""

    pools: Sequence[dict[str, Any]] = ()
    leases: Sequence[dict[str, Any]] = ()
    problems: Sequence[str] = ()


def shares_of(subnet: Subnet, host: str) -> Iterator[Share]:
    """Servers don't talk to each other, so each takes a slice of every pool, in the order of the hosts."""
    hosts = [name for name, _ in subnet.dhcp_servers]
    for pool in subnet.dhcp_pools:
        first, stop = (pool.size * (hosts.index(host) + end) // len(hosts) for end in (0, 1))
        if first < stop:
            yield Share(subnet, Pool(pool.start + first, pool.start + (stop - 1)))


def usage(
    pooling: Pooling, held: Iterable[Lease], withdrawn: Iterable[Lease], owners: Mapping[str, str], now: float
) -> Usage:
    """`withdrawn` are leases that the server has dropped, which their devices can't be told."""
    live = [each for each in held if not (each.is_ipv6 or each.has_ended(now))]
    pooled = sorted((IPv4Address(each.address), each) for each in live if each.address not in owners)
    pools, leases, free = [], [], dict.fromkeys((share.subnet.id for share in pooling.shares), 0)
    for share in pooling.shares:
        subnet, (start, end) = share.subnet.id, share.pool
        own = [lease for address, lease in pooled if start <= address <= end]
        free[subnet] += share.size - len(own)
        pools.append(
            {"subnet": subnet, "start": str(start), "end": str(end), "size": share.size, "leased": len(own)}
        )
        leases += [{"address": each.address, "mac_address": each.holder, "expires": each.end} for each in own]
    problems = [
        f"the dhcp_pools of subnet {subnet} are exhausted on this host, so new devices get no address from it"
        for subnet, count in free.items()
        if count <= 0
    ]
    moved = {each["mac_address"] for each in leases}
    conflicts = [
        f"{each.address} is now a port's, but device {each.holder} may use it until {each.end}; "
        "restart that device"
        for each in withdrawn
        if owners.get(each.address, each.holder) != each.holder
        if not (each.has_ended(now) or each.holder in moved)
    ]
    return Usage(pools, leases, problems + conflicts[:_CONFLICTS_NAMED])
