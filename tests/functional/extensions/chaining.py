"""Guests that forward, for service chains."""

import contextlib

from tests.functional.base import address
from tests.functional.frames import Tap


class Chaining:
    """A mix-in."""

    def plan_wire(self, name, host, network="n"):
        for end in ("in", "out"):
            self.client.create_port(f"{name}-{end}", network, host, port_security_enabled=False)
        return {"ingress": f"{name}-in", "egress": f"{name}-out"}

    def boot_wire(self, name, ports=None):
        """A guest with a Linux bridge between its two ports."""
        ingress, egress = ports or (f"{name}-in", f"{name}-out")
        guest = self.create_guest(ingress)
        guest.egress_tap = f"{guest.tap}e"
        guest.host.cable(guest.egress_tap, guest, "eth1")
        guest.host.make_silent(guest.egress_tap)
        guest.ip(
            "link add wire up type bridge",
            f"link set eth1 address {self.client.port(egress)['mac_address']} master wire up",
            "link set eth0 master wire",
        )
        guest.host.plug(guest.egress_tap, egress)
        self.guests[name] = self.guests.pop(ingress)
        return guest

    def plan_router(self, name, host, number):
        self.client.create_port(name, "n", host, address(number), port_security_enabled=False)
        return {"ingress": name, "egress": name, "routed": True}

    def boot_router(self, name):
        """A guest that routes back out of its one port."""
        guest = self.create_guest(name)
        guest.sysctl("ipv4/ip_forward", 1)
        for device in ("all", "eth0"):
            guest.sysctl(f"ipv4/conf/{device}/send_redirects", 0)
        return guest

    @contextlib.contextmanager
    def watching(self, *names, device="eth0"):
        """Yields a function that returns the frames with a layer that each guest has got since the last call."""
        with contextlib.ExitStack() as stack:
            taps = {name: stack.enter_context(Tap(self.guests[name], device)) for name in names}
            yield lambda layer: {
                name: [frame for frame in tap.frames() if layer in frame] for name, tap in taps.items()
            }
