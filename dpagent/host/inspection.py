"""Comparing a namespace with what it should hold."""

from collections.abc import Iterator, Mapping, Sequence

from dpagent.privileged import inspection as verbs


def namespace_differences(
    name: str,
    links: Mapping[str, tuple[str, int]],
    addresses: Mapping[str, Sequence[str]],
    routes: Mapping[str, Sequence[tuple[str | None, str]]],
    *,
    forwards: bool,
) -> Iterator[str]:
    """Blocks. `links` has each device's MAC and MTU."""
    found = verbs.describe_namespace(name)
    if found is None:
        yield "its namespace is missing"
        return
    if found["forwards"] != forwards:
        yield f"forwarding is {'off' if forwards else 'on'}"
    for device, (mac, mtu) in links.items():
        if device not in found["links"]:
            yield f"device {device} is missing"
        elif (actual := tuple(found["links"][device])) != (mac, mtu, True):
            yield (
                f"device {device} is {'up' if actual[2] else 'down'} with {actual[0]} "
                f"and MTU {actual[1]}, not up with {mac} and {mtu}"
            )
    have = {
        f"address {each} on {device}" for device in addresses for each in found["addresses"].get(device, ())
    }
    want = {f"address {each} on {device}" for device, own in addresses.items() for each in own}
    for side, table in ((have, found["routes"]), (want, routes)):
        side.update(f"route to {to} by {via or device}" for to, hops in table.items() for via, device in hops)
    yield from (f"{thing} is missing" for thing in sorted(want - have))
    yield from (f"{thing} is not wanted" for thing in sorted(have - want))
