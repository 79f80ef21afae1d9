"""DHCP exchanges that udhcpc can't make: single messages, and DHCPv6 through ISC's client."""

import itertools
import random
import re

from scapy.layers.dhcp import BOOTP, DHCP
from scapy.layers.inet import IP, UDP
from scapy.layers.l2 import Ether

from tests.functional.frames import BROADCAST

OFFER, ACK, NAK = 2, 5, 6


def message(guest, kind, *options, source="0.0.0.0", server=None, server_mac=BROADCAST, **header):
    body = BOOTP(
        chaddr=bytes.fromhex(guest.mac.replace(":", "")), xid=random.getrandbits(32), ciaddr=source, **header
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
