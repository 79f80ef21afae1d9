"""Turning an ARP request into its reply."""

from dpagent.ovs.actions import load, move, set_field, whole
from dpagent.ovs.pipeline.headers import ARP_REPLY_OP, ETH_DST, ETH_SRC
from dpagent.ovs.pipeline.layout import CARRIED_MAC, REMOTE

SENDER_IP, TARGET_IP = whole("arp_spa_nxm"), whole("arp_tpa_nxm")
SENDER_MAC, TARGET_MAC = whole("arp_sha_nxm"), whole("arp_tha_nxm")

# It needs the address in `REMOTE`, and the MAC from `carry`.
REPLY = (
    move(ETH_SRC, ETH_DST),
    move(CARRIED_MAC, ETH_SRC),
    set_field("arp_op", ARP_REPLY_OP),
    move(SENDER_MAC, TARGET_MAC),
    move(SENDER_IP, TARGET_IP),
    move(CARRIED_MAC, SENDER_MAC),
    move(REMOTE, SENDER_IP),
)


def carry(mac: str) -> bytes:
    return load(CARRIED_MAC.holds(int(mac.replace(":", ""), 16)))


def sent_by(mac: str) -> list[bytes]:
    return [set_field("eth_src", mac), set_field("arp_sha", mac)]


def probe_from(mac: str) -> list[bytes]:
    """A request with no sender's address changes nobody's cache, and its reply comes back to `mac`."""
    return [*sent_by(mac), set_field("arp_spa", "0.0.0.0")]
