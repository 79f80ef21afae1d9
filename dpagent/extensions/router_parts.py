"""Handing what L3 extensions state to the routers, so that it is committed with the core's own."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from dpagent.extensions.hosted import Hosted
from dpagent.extensions.l3_api import FLUSH, PART, WAITER
from dpagent.l3.extension_input import ExtensionInput, Parts
from dpagent.l3.nftables import Json
from dpagent.l3.service import RouterService
from dpagent.model.routers import RouterInfo


class RouterParts:
    def __init__(self, service: RouterService) -> None:
        self._service = service
        self._stated: dict[str, dict[str, Parts]] = {}
        self._flushes: defaultdict[str, list[Json]] = defaultdict(list)
        self._waiters: defaultdict[str, list[Callable[[], None]]] = defaultdict(list)

    def record(self, extension: str, key: tuple[Any, ...], value: Any) -> None:
        kind, router_id = key[0], key[-1]
        if kind == PART:
            # Replaced and not changed, since a router keeps the old one to compare with.
            stated = self._stated.get(router_id, {})
            self._stated[router_id] = stated | {extension: {**stated.get(extension, {}), key[1]: value}}
        elif kind == FLUSH:
            self._flushes[router_id].append(value)
        elif kind == WAITER:
            self._waiters[router_id].append(value)

    def hand_over(self, extensions: Sequence[Hosted], routers: Mapping[str, RouterInfo]) -> None:
        """`routers` are those that the extensions have been told of."""
        for held in (self._stated, self._flushes, self._waiters):
            for router_id in held.keys() - routers.keys():
                del held[router_id]
        fail_closed = frozenset(each.name for each in extensions if each.fail_closed)
        unready = frozenset(each.name for each in extensions if not each.is_ready)
        unsure = frozenset(each.name for each in extensions if not each.is_sure) & fail_closed & unready
        holds = {name: why for each in extensions for name, why in each.faults(routers.keys()).items()}
        awaited = {name for each in extensions for name in each.awaited(routers.keys())}
        for router_id in routers.keys() - awaited:
            given = ExtensionInput(
                self._stated.get(router_id, {}), unready, fail_closed, unsure, holds.get(router_id)
            )
            self._service.set_extension_input(
                router_id, given, self._flushes.pop(router_id, []), self._waiters.pop(router_id, [])
            )

    def problem_of(self, extension: str) -> str | None:
        for router in self._service.resources.values():
            if router.result and extension in router.result.refusals:
                return f"{router.name}: {router.result.refusals[extension]}"
        return None
