"""The settings of routers, apart from the code that a host without routers never imports."""

from typing import NamedTuple

from dpagent.model.resources import Address
from dpagent.model.routers import RouterInfo


class HaIntervals(NamedTuple):
    """In seconds. That of advertisements holds under Neutron only."""

    checks: int = 1
    adverts: int = 2


class RouterSettings(NamedTuple):
    random_ports: bool = True
    metadata_address: Address | None = None
    ipv6_gateway: Address | None = None
    # The fewest and the most seconds between router advertisements.
    advert_intervals: tuple[int, int] = (30, 100)
    metadata_address_v6: Address | None = None
    ha_intervals: HaIntervals = HaIntervals()

    def for_part(self, router: RouterInfo) -> "RouterSettings":
        if router._is_snat_part:
            return self._replace(metadata_address=None, metadata_address_v6=None)
        return self._replace(ipv6_gateway=None) if router._is_routing_part else self
