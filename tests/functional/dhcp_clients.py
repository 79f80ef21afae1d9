"""DHCP exchanges that udhcpc can't make: single messages, and DHCPv6 through ISC's client."""

import itertools
import random
import re

from scapy.layers.dhcp import BOOTP, DHCP
from scapy.layers.dhcp6 import DUID_LL, DHCP6OptClientId, DHCP6OptIA_NA, DHCP6OptIAAddress, DHCP6OptServerId
from scapy.layers.inet import IP, UDP
from scapy.layers.inet6 import IPv6
from scapy.layers.l2 import Ether
from scapy.utils6 import in6_mactoifaceid

from dpagent.lab.waiting import wait_for
from tests.functional.frames import BROADCAST, Tap

OFFER, ACK, NAK = 2, 5, 6


def message(guest, kind, *options, source="0.0.0.0", server=None, server_mac=BROADCAST, about=None, **header):
    body = BOOTP(
        chaddr=bytes.fromhex((about or guest).mac.replace(":", "")),
        xid=random.getrandbits(32),
        ciaddr=source,
        **header,
    )
    carrier = Ether(src=guest.mac, dst=server_mac) / IP(src=source, dst=server or "255.255.255.255")
    return carrier / UDP(sport=68, dport=67) / body / DHCP(options=[("message-type", kind), *options, "end"])


def replies(frames):
    return [frame for frame in frames if DHCP in frame and frame[BOOTP].op == 2]


def option(reply, name):
    return next((each[1] for each in reply[DHCP].options if each[0] == name), None)


def dhcpv6(guest, *flags):
    """Run one exchange. Returns the address leased, if any, and the options given."""
    folder = guest.host.folder
    script, settings = folder / "dhclient-script", folder / "dhclient.conf"
    script.write_text("#!/bin/sh\nenv | grep '^new_'\necho reason=$reason\n")
    script.chmod(0o755)
    settings.write_text("option dhcp6.bootfile-url code 59 = text;\nalso request dhcp6.bootfile-url;\n")
    files = ["-cf", settings, "-sf", script, "-lf", "/dev/null", "--no-pid"]
    client = guest.spawn("timeout", 20, "dhclient", "-6", "-d", "-1", *flags, *files, "eth0")
    output = "".join(
        itertools.takewhile(lambda line: not re.match("reason=(BOUND|RENEW)", line), client.stdout)
    )
    client.terminate()
    client.wait()
    values = dict(re.findall(r"^new_(\w+)=(.*)$", output, re.MULTILINE))
    assert values, output
    return values.get("ip6_address"), values


def raw_options(reply):
    """Each option's bytes, by its code."""
    data, found = bytes(reply[BOOTP])[240:], {}
    while data and data[0] != 255:
        if data[0]:
            found[data[0]] = data[2 : 2 + data[1]]
        data = data[2 + data[1] :] if data[0] else data[1:]
    return found


def link_local(guest):
    return f"fe80::{in6_mactoifaceid(guest.mac)}".lower()


def message6(guest, body):
    carrier = Ether(src=guest.mac, dst="33:33:00:01:00:02") / IPv6(src=link_local(guest), dst="ff02::1:2")
    return carrier / UDP(sport=546, dport=547) / body


def client6(kind, name, *, address=None, server=None):
    """A message from the client whose DUID ends with the byte `name`."""
    held = [DHCP6OptIAAddress(addr=address)] if address else []
    body = kind(trid=random.getrandbits(24)) / DHCP6OptClientId(duid=DUID_LL(lladdr=f"02:00:00:00:00:{name}"))
    body /= DHCP6OptIA_NA(iaid=7, ianaopts=held)
    return body / DHCP6OptServerId(duid=server) if server else body


def ask6(guest, body):
    """The first answer. The message is repeated, as a client would."""
    with Tap(guest) as tap:

        def answer():
            found = next((each for each in tap.frames() if getattr(each, "trid", None) == body.trid), None)
            return found or tap.send(message6(guest, body))

        return wait_for("a DHCPv6 answer", answer, pause=0.25)


def address_in(reply):
    return reply[DHCP6OptIAAddress].addr if DHCP6OptIAAddress in reply else None
