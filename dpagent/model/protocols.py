"""IP protocol numbers, and the names that Neutron's rules give them."""

from dpagent.common.text import suggestion
from dpagent.model import values

ANY = 0
ICMP = 1
IGMP = 2
TCP = 6
UDP = 17
ICMPV6 = 58
SCTP = 132

WITH_PORTS = frozenset({TCP, UDP, SCTP})
ICMP_OF_VERSION = {4: ICMP, 6: ICMPV6}
IPV6_ONLY = frozenset({43, 44, ICMPV6, 59, 60})

BY_NAME = {
    "ah": 51,
    "dccp": 33,
    "egp": 8,
    "esp": 50,
    "gre": 47,
    "icmp": ICMP,
    "icmpv6": ICMPV6,
    "igmp": 2,
    "ipip": 4,
    "ipv6-encap": 41,
    "ipv6-frag": 44,
    "ipv6-icmp": ICMPV6,
    "ipv6-nonxt": 59,
    "ipv6-opts": 60,
    "ipv6-route": 43,
    "ospf": 89,
    "pgm": 113,
    "rsvp": 46,
    "sctp": SCTP,
    "tcp": TCP,
    "udp": UDP,
    "udplite": 136,
    "vrrp": 112,
}


def parse(text: str) -> int:
    name = text.strip().lower()
    if name in ("any", "ip"):
        return ANY
    if name in BY_NAME:
        return BY_NAME[name]
    try:
        return values.number(0, 255)(name)
    except ValueError:
        hint = suggestion(name, BY_NAME, "use a name such as tcp, or a number from 0 to 255")
        raise ValueError(f"is not a protocol; {hint}") from None
