"""Guests' VLAN interfaces. The test machines' kernel has none, so a switch of the lab's own adds the tags."""


class WithVlans:
    """A mix-in for a scenario."""

    def add_trunk_guest(self, host, name, mac):
        """Returns the guest behind the untagged VLAN. Its `tap` carries all its VLANs."""
        bridge, cable = f"in-{name}", f"v{len(self.guests)}-{name}"
        host.switch.add_bridge(bridge)
        host.cable(f"{cable}i", host, f"{cable}o")
        for end in "io":
            host.make_silent(cable + end)
        host.switch.vsctl("add-port", bridge, f"{cable}i")
        guest = self._behind(host, bridge, name, mac, 0)
        guest.tap, guest.bridge = f"{cable}o", bridge
        return guest

    def add_vlan(self, parent, name, mac, tag):
        return self._behind(parent.host, parent.bridge, name, mac, tag)

    def _behind(self, host, bridge, name, mac, tag):
        guest = self.guests[name] = host.add_guest(name, mac)
        host.switch.vsctl("add-port", bridge, guest.tap, f"tag={tag}")
        return guest
