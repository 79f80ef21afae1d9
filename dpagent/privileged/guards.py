"""Fixed nftables rules that keep one guest from using up what a namespace shares. For use inside verbs.

docs/limits.md explains the bounds. Whoever passes one stays in a set for a minute, for `status` to name.
"""

import hashlib
import socket
from string import Template
from typing import Any

from oslo_config import cfg

from dpagent.privileged import ha, nft

DHCP_PER_SECOND, DNS_PER_SECOND = 10, 2000
# The sets of offenders. The last holds devices, and the others MACs.
TOO_FAST, FORGING, CROWDED = "too_fast", "forging", "crowded"
# dnsmasq must not see a DHCPv6 release or decline, in which it trusts any client's identity.
DIVERTED_PORT = 1547

_FAMILIES = "ip", "ip6", "arp"
# A namespace has up to three meters of neighbours for each of the kernel's tables.
_SHARE_OF_NEIGHBOURS = 4
# The kernel reserves memory for a meter's whole size.
_MOST_NEIGHBOURS = 2048
_DEFINITIONS = {
    "table": nft.CORE_TABLE,
    "remembered": "flags dynamic, timeout; timeout 60s; gc-interval 60s; size 256",
    "momentary": "flags dynamic, timeout; timeout 100ms; gc-interval 10s",
    # The kernel evicts no neighbour that was used in the last 5 s, so those are the ones to count.
    "lately": "timeout 5s counter",
    "dhcp_limit": f"timeout 10s limit rate over {DHCP_PER_SECOND}/second burst 50 packets",
    "dns_limit": f"timeout 10s limit rate over {DNS_PER_SECOND}/second burst {DNS_PER_SECOND} packets",
    "diverted": DIVERTED_PORT,
    "ha_ports": f"{{ {ha.ASKING_PORT}, {ha.SYNC_PORT} }}",
}

# A meter that is full takes no new key, and then its rule does not match. Unlike a set, it is not listed
# with its members, so the ruleset reads the same whatever the traffic.
_NEIGHBOURS = """
table $ip $table {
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
        meter hops size $neighbours { rt $ip nexthop $lately } accept
        goto refuse_neighbour
    }
    # While the agent is away, a guest's request for metadata waits instead of being refused.
    chain metadata {
        type filter hook output priority 0
        $ip saddr $metadata tcp sport 80 tcp flags & rst != 0 tcp sequence 0 drop
    }
}
"""
_ASKERS = """
table ip6 $table {
    chain solicitors {
        meter solicitors size $neighbours { ip6 saddr $lately } accept
        update @crowded { iif }
        drop
    }
    chain solicitations {
        type filter hook input priority 0
        icmpv6 type { nd-neighbor-solicit, nd-router-solicit } goto solicitors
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

FOR_ROUTERS = """
table $ip $table {
    chain strangers {
        meter strangers size $neighbours { rt $ip nexthop $lately } accept
        goto refuse_neighbour
    }
    chain special {
        # New connections from outside are counted apart, so that a scan from there shuts out nothing else.
        iifname "qg-*" ct state != established goto strangers
        # A standby has no address, and its multicast reports would draw the router's MAC to it.
        $ip saddr $unspecified drop
    }
    # Only an HA router's own hosts use its HA network, and only there may they be heard.
    chain around_ha {
        type filter hook forward priority -20
        iifname "ha-*" drop
        oifname "ha-*" drop
    }
    chain into_ha {
        type filter hook input priority -20
        iifname != "ha-*" iif != lo udp dport $ha_ports drop
    }
}
"""

# nftables can't compare two fields. So `own` gets the sender's MAC twice, and is then asked for the
# sender's MAC with the one that the message is about.
FOR_DHCP = """
table $ip $table {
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
        iif lo accept
        fib saddr type local $ip saddr != $unspecified accept
        meta l4proto { tcp, udp } th dport 53 meter dns size 1024 { ether saddr $dns_limit } goto refuse_fast
        udp dport { 67, 547 } goto dhcp
    }
    chain dhcp {
        meter dhcp size 1024 { ether saddr $dhcp_limit } goto refuse_fast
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


def _text(rules: str, neighbours: int) -> tuple[str, str]:
    """All the tables, and the name of a set that only these have."""
    conf = cfg.CONF
    families = (
        {"ip": "ip", "unspecified": "0.0.0.0", "metadata": conf.metadata_address},
        {"ip": "ip6", "unspecified": "::", "metadata": conf.metadata_address_v6},
    )
    anew = "".join(f"{verb} table {family} $table\n" for family in _FAMILIES for verb in ("add", "delete"))
    text = anew + "".join(Template(_NEIGHBOURS + rules).safe_substitute(each) for each in families) + _ASKERS
    text = Template(text).safe_substitute(_DEFINITIONS, neighbours=neighbours)
    version = "version_" + hashlib.blake2s(text.encode(), digest_size=6).hexdigest()
    return Template(text).substitute(version=version), version


def is_in_place(rules: str, neighbours: int) -> bool:
    version = _text(rules, neighbours)[1]
    marks = ("ip", version), ("ip6", version), ("arp", CROWDED)
    return all(nft.elements(family, nft.CORE_TABLE, name) is not None for family, name in marks)


def install(rules: str, neighbours: int) -> None:
    nft.load(_text(rules, neighbours)[0])


def offenders() -> list[tuple[str, str]]:
    """Each set's name with a member."""
    found = (
        (name, "" if name == CROWDED else key.hex(":"))
        for family in _FAMILIES
        for name in (TOO_FAST, FORGING, CROWDED)
        for key in nft.elements(family, nft.CORE_TABLE, name) or ()
    )
    return sorted(set(found))
