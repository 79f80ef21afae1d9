"""Fixed nftables rules that keep one guest from using up what a namespace shares. For use inside verbs.

docs/limits.md explains the bounds. Whoever passes one stays in a set for a minute, for `status` to name.
"""

import hashlib
import socket
from collections.abc import Iterator
from string import Template
from typing import Any

from oslo_config import cfg

from dpagent.privileged import nft

DHCP_PER_SECOND, DNS_PER_SECOND = 10, 2000
# The sets of offenders. The last holds devices, and the others MACs.
TOO_FAST, FORGING, CROWDED = "too_fast", "forging", "crowded"
# dnsmasq must not see a DHCPv6 release or decline, in which it trusts any client's identity.
DIVERTED_PORT = 1547

_TABLE = "dpagent_guard"
# A namespace has up to three meters of neighbours for each of the kernel's tables.
_SHARE_OF_NEIGHBOURS = 4
# The kernel reserves memory for a meter's whole size.
_MOST_NEIGHBOURS = 2048
_DEFINITIONS = {
    "table": _TABLE,
    "remembered": "flags dynamic, timeout; timeout 60s; gc-interval 60s; size 256",
    "momentary": "flags dynamic, timeout; timeout 100ms; gc-interval 10s",
    # The kernel evicts no neighbour that was used in the last 5 s, so those are the ones to count.
    "lately": "timeout 5s counter",
    "dhcp_limit": f"timeout 10s limit rate over {DHCP_PER_SECOND}/second burst 50 packets",
    "dns_limit": f"timeout 10s limit rate over {DNS_PER_SECOND}/second burst {DNS_PER_SECOND} packets",
    "diverted": DIVERTED_PORT,
}

# A meter that is full takes no new key, and then its rule does not match. Unlike a set, it is not listed
# with its members, so the ruleset reads the same whatever the traffic.
_NEIGHBOURS = """
table inet $table {
    set $version { type mark; }
    set crowded { type iface_index; $remembered; }
    chain refuse_neighbour {
        update @crowded { oif }
        drop
    }
    chain special {}
    chain next_hops {
        type filter hook postrouting priority 0
        oif lo accept
        jump special
        meta nfproto ipv4 meter hops4 size $neighbours { rt ip nexthop $lately } accept
        meta nfproto ipv6 meter hops6 size $neighbours { rt ip6 nexthop $lately } accept
        goto refuse_neighbour
    }
    chain solicitations {
        type filter hook input priority 0
        icmpv6 type { nd-neighbor-solicit, nd-router-solicit } goto solicitors
    }
    chain solicitors {
        meter solicitors size $neighbours { ip6 saddr $lately } accept
        update @crowded { iif }
        drop
    }
}
table arp $table {
    set crowded { type iface_index; $remembered; }
    set slowed { type iface_index; $momentary; }
    # Only an answer shows that a request was for us, and made an entry.
    chain answers {
        type filter hook output priority 0
        arp operation request accept
        meter answered size $neighbours { arp daddr ip $lately } accept
        update @slowed { oif } update @crowded { oif }
    }
    chain askers {
        type filter hook input priority 0
        iif @slowed arp operation request drop
    }
}
"""

# New connections from outside are counted apart, so that a scan from there shuts out nothing else.
FOR_ROUTERS = """
table inet $table {
    chain strangers {
        meta nfproto ipv4 meter strangers4 size $neighbours { rt ip nexthop $lately } accept
        meta nfproto ipv6 meter strangers6 size $neighbours { rt ip6 nexthop $lately } accept
        goto refuse_neighbour
    }
    chain special {
        iifname "qg-*" ct state != established goto strangers
    }
}
"""

# nftables can't compare two fields. So `own` gets the sender's MAC twice, and is then asked for the
# sender's MAC with the one that the message is about.
FOR_DHCP = """
table inet $table {
    set too_fast { type ether_addr; $remembered; }
    set forging { type ether_addr; $remembered; }
    set own { typeof @ll,48,48 . @th,288,48; $momentary; }
    chain special {
        udp sport { 67, 547 } accept
    }
    chain refuse_fast {
        update @too_fast { ether saddr }
        drop
    }
    chain refuse_forged {
        update @forging { ether saddr }
        drop
    }
    chain requests {
        type filter hook input priority -1
        meta nfproto ipv6 fib saddr type local accept
        iif lo accept
        meta l4proto { tcp, udp } th dport 53 meter dns size 1024 { ether saddr $dns_limit } goto refuse_fast
        udp dport { 67, 547 } goto dhcp
    }
    chain dhcp {
        meter dhcp size 2048 { ether saddr $dhcp_limit } goto refuse_fast
        limit rate over 500/second burst 2000 packets goto refuse_fast
        udp dport 67 update @own { @ll,48,48 . @ll,48,48 }
        udp dport 67 @ll,48,48 . @th,288,48 != @own goto refuse_forged
        # A relay's word for its client's MAC would be taken on trust.
        udp dport 547 @th,64,8 12 goto refuse_forged
        udp dport 547 @th,64,8 { 8, 9 } udp dport set $diverted
    }
}
"""


def most_neighbours(ip: Any) -> int:
    """The kernel's tables serve all namespaces, and only netlink tells their size inside one."""
    sizes = (table.get_attr("NDTA_THRESH3") for table in ip.get_ntables(family=socket.AF_INET))
    share = min(max(filter(None, sizes)) // _SHARE_OF_NEIGHBOURS, _MOST_NEIGHBOURS)
    return int(cfg.CONF.max_neighbours_per_namespace or share)


def _version(rules: str, neighbours: int) -> str:
    content = repr((_NEIGHBOURS, rules, _DEFINITIONS, neighbours))
    return "version_" + hashlib.blake2s(content.encode(), digest_size=6).hexdigest()


def is_in_place(rules: str, neighbours: int) -> bool:
    in_inet = nft.elements("inet", _TABLE, _version(rules, neighbours))
    return in_inet is not None and nft.elements("arp", _TABLE, CROWDED) is not None


def install(rules: str, neighbours: int) -> None:
    anew = "".join(
        f"{verb} table {family} $table\n" for family in ("inet", "arp") for verb in ("add", "delete")
    )
    text = Template(anew + _NEIGHBOURS + rules)
    nft.load(text.substitute(_DEFINITIONS, neighbours=neighbours, version=_version(rules, neighbours)))


def offenders() -> Iterator[tuple[str, str]]:
    """Each set's name with a member."""
    for name in (TOO_FAST, FORGING):
        yield from ((name, key.hex(":")) for key in nft.elements("inet", _TABLE, name) or ())
    if any(nft.elements(family, _TABLE, CROWDED) for family in ("inet", "arp")):
        yield CROWDED, ""
